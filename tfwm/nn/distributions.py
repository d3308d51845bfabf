"""The distributions that TFP lacks, and `draw`, which samples with per-row noise.

Everything here is float32.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

from tfwm.core.errors import UsageError
from tfwm.ops.gradients import custom_gradient
from tfwm.ops.noise import Noise
from tfwm.ops.products import fence
from tfwm.ops.transforms import softmax, straight_through, symexp, symlog

_INSIDE = 1 - 1e-6
_Tensor = tfp.util.ParameterProperties


class Head(tfd.Distribution):
    """The bookkeeping that TFP asks of a subclass, so that slicing and `copy` work.

    Args:
        parameters: The constructor's arguments.
        like: Has the shape of one draw.
    """

    def __init__(self, parameters: dict[str, Any], like: tf.Tensor, event_rank: int) -> None:
        super().__init__(tf.float32, tfd.FULLY_REPARAMETERIZED, False, True, parameters=parameters)
        self._like, self._batch_rank = like, like.shape.rank - event_rank

    def _batch_shape(self) -> tf.TensorShape:
        return self._like.shape[: self._batch_rank]

    def _batch_shape_tensor(self) -> tf.Tensor:
        return tf.shape(self._like)[: self._batch_rank]

    def _event_shape(self) -> tf.TensorShape:
        return self._like.shape[self._batch_rank :]


class StraightThroughOneHot(tfd.OneHotCategorical):
    """One-hot samples that carry the gradient of their probabilities."""

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        return straight_through(super()._sample_n(n, seed), self.probs_parameter())


def one_hot(
    logits: tf.Tensor, unimix: float = 0.0, allowed: tf.Tensor | None = None
) -> StraightThroughOneHot:
    """Over the last axis, or its `allowed` entries, mixed with a share `unimix` of the uniform."""
    floor = max(unimix / logits.shape[-1], 1e-20)
    if allowed is not None:
        logits = tf.where(allowed > 0, logits, -1e9)
        floor = unimix * allowed / tf.reduce_sum(allowed, -1, keepdims=True) + 1e-20
    probs = (1 - unimix) * softmax(logits) + floor
    return StraightThroughOneHot(probs=probs, dtype=tf.float32)


class TruncatedNormal(tfd.TruncatedNormal):
    """On [-1, 1], for a `loc` inside it.

    At least a fair share of the mass is then within the bounds, so plain `erf` is accurate. TFP's
    own formulas guard against far tails, which costs far more.
    """

    def edges(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The bounds in units of sqrt(2) standard deviations from `loc`, as `erf` takes them."""
        inverse = 1 / (self.scale * math.sqrt(2))
        return (-1 - self.loc) * inverse, (1 - self.loc) * inverse

    def _entropy(self) -> tf.Tensor:
        low, high = self.edges()
        mass = (tf.math.erf(high) - tf.math.erf(low)) / 2
        tails = (low * tf.exp(-low * low) - high * tf.exp(-high * high)) / math.sqrt(math.pi)
        return tf.math.log(math.sqrt(2 * math.pi * math.e) * self.scale * mass) + tails / (2 * mass)


class TanhNormal(Head):
    """tanh of a normal variable, elementwise. Unlike TFP's, it has a mode and an entropy."""

    def __init__(self, loc: tf.Tensor, scale: tf.Tensor) -> None:
        super().__init__({"loc": loc, "scale": scale}, loc, 0)
        self.normal = tfd.Normal(loc, scale)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"loc": _Tensor(event_ndims=0), "scale": _Tensor(event_ndims=0)}

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        return tf.tanh(self.normal.sample(n, seed))

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        before = tf.atanh(tf.clip_by_value(value, -_INSIDE, _INSIDE))
        return self.normal.log_prob(before) - _log_tanh_derivative(before)

    def _entropy(self) -> tf.Tensor:
        nodes, weights = np.polynomial.hermite_e.hermegauss(16)
        before = self.normal.loc[..., None] + self.normal.scale[..., None] * nodes
        gradients = _log_tanh_derivative(before) * (weights / weights.sum())
        return self.normal.entropy() + tf.reduce_sum(gradients, -1)

    def _mode(self) -> tf.Tensor:
        # Strictly the median. The density's own peaks run to the bounds as the scale grows.
        return tf.tanh(self.normal.loc)


class Symlog(Head):
    """A unit normal over symlog(x), elementwise. `mean` is in the units of x."""

    def __init__(self, loc: tf.Tensor) -> None:
        super().__init__({"loc": loc}, loc, 0)
        self.normal = tfd.Normal(loc, 1.0)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"loc": _Tensor(event_ndims=0)}

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        return symexp(self.normal.sample(n, seed))

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        return self.normal.log_prob(symlog(value))

    def _mean(self) -> tf.Tensor:
        return symexp(self.normal.loc)


class RelativeError(Head):
    """A normal whose std is `unit` + |mean|, as a quasi-likelihood (Wedderburn, 1974), elementwise.

    Like `Symlog` it weighs errors relative to the value. Unlike it, its optimum is the mean, which
    is `unit` times `loc`. The link is linear, since an exponential one extrapolates wildly.
    """

    def __init__(self, loc: tf.Tensor, unit: float) -> None:
        super().__init__({"loc": loc, "unit": unit}, loc, 0)
        self.loc, self._unit = loc, unit

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"loc": _Tensor(event_ndims=0)}

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        return self._unit * tfd.Normal(self.loc, 1 + tf.abs(self.loc)).sample(n, seed)

    def _mean(self) -> tf.Tensor:
        return self._unit * self.loc

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        """In units, the integral of (value - t) / (1 + |t|)^2 from `value` to the mean."""
        value, fixed = value / self._unit, tf.stop_gradient(self.loc)
        size = 1 + tf.abs(fixed)
        integral = (value * fixed + tf.abs(fixed)) / size - tf.abs(value)
        integral += tf.math.log((1 + tf.abs(value)) / size)
        return integral + (self.loc - fixed) * (value - fixed) / tf.square(size)


class TwoHot(Head):
    """A scalar as a softmax over an odd number of bins, even in symlog from -limit to limit.

    With `raw`, targets are split between bins and predictions averaged in the scalar's own units
    (DreamerV3). Otherwise both happen in symlog units (TD-MPC2).
    """

    def __init__(self, logits: tf.Tensor, limit: float, *, raw: bool = False) -> None:
        super().__init__({"logits": logits, "limit": limit, "raw": raw}, logits[..., 0], 0)
        self.logits, self._limit, self._raw = logits, limit, raw
        logits = fence(logits)
        # A softmax in parts, so that several targets share one backward pass over the bins.
        self._shifted = logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))
        self._odds = tf.exp(self._shifted)
        self._total = tf.reduce_sum(self._odds, -1)
        self._half = logits.shape[-1] // 2
        grid = np.arange(-self._half, self._half + 1) * (limit / self._half)
        self._bins = (np.sign(grid) * np.expm1(np.abs(grid)) if raw else grid).astype(np.float32)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {"logits": _Tensor(event_ndims=1)}

    def _position(self, value: tf.Tensor) -> tf.Tensor:
        """Where a value lies, counted in bins."""
        position = tf.clip_by_value(symlog(value) / self._limit + 1, 0, 2) * self._half
        if not self._raw:
            return position
        below = _bin_below(position, len(self._bins))
        low, high = tf.gather(self._bins, below), tf.gather(self._bins, below + 1)
        return tf.cast(below, tf.float32) + tf.clip_by_value((value - low) / (high - low), 0, 1)

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        position = tf.stop_gradient(self._position(value) + tf.zeros_like(self._total))
        return _interpolate(self._shifted, position) - tf.math.log(self._total)

    def _mean(self) -> tf.Tensor:
        odds, total = self._odds, self._total
        if not self._raw:
            return symexp(tf.reduce_sum(odds * self._bins, -1) / total)
        # The outer bins are huge, so mirrored terms must cancel before anything else is added.
        half = self._half
        surplus = odds[..., half + 1 :] - tf.reverse(odds[..., :half], [-1])
        return tf.reduce_sum(surplus * self._bins[half + 1 :], -1) / total

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        centres = tf.gather(self._bins, tfd.Categorical(self.logits).sample(n, seed))
        return centres if self._raw else symexp(centres)


class Joined(Head):
    """Independent vector distributions side by side: the parts of a mixed action."""

    def __init__(self, parts: Sequence[tfd.Distribution], like: tf.Tensor) -> None:
        super().__init__({"parts": parts, "like": like}, like, 1)
        self.parts = tuple(parts)

    def __getitem__(self, slices: Any) -> "Joined":
        index = (*slices, slice(None)) if isinstance(slices, tuple) else (slices, slice(None))
        return Joined([part[slices] for part in self.parts], self._like[index])

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        seeds = tfp.random.split_seed(seed, len(self.parts))
        pairs = zip(self.parts, seeds, strict=True)
        return tf.concat([part.sample(n, part_seed) for part, part_seed in pairs], -1)

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        values = tf.split(value, [part.event_shape[0] for part in self.parts], -1)
        return tf.add_n([part.log_prob(x) for part, x in zip(self.parts, values, strict=True)])

    def _entropy(self) -> tf.Tensor:
        return tf.add_n([part.entropy() for part in self.parts])

    def _mode(self) -> tf.Tensor:
        # With an unknown batch size, TFP's broadcasting forgets the action's size too.
        return tf.ensure_shape(
            tf.concat([part.mode() for part in self.parts], -1), self._like.shape
        )


@functools.singledispatch
def draw(distribution: tfd.Distribution, noise: Noise) -> tf.Tensor:
    """One differentiable sample of a TFP distribution, each row from its own stream of `noise`.

    The leading axes of its batch are those of `noise`. It must be reparameterised.
    """
    if hasattr(distribution, "bijector") and hasattr(distribution, "distribution"):
        base = distribution.distribution
        if base.batch_shape.rank == distribution.batch_shape.rank:
            return distribution.bijector.forward(draw(base, noise))
    if distribution.reparameterization_type != tfd.FULLY_REPARAMETERIZED:
        raise UsageError(
            f"draw needs a reparameterised distribution, and {type(distribution).__name__} is not. "
            "For a choice, use tfwm.one_hot(logits) or noise.choice(weights)."
        )
    rank = noise.keys.shape.rank
    if distribution.event_shape.rank == 0:
        with contextlib.suppress(NotImplementedError):
            return distribution.quantile(noise.uniform(*distribution.batch_shape[rank:]))
    if rank != 1:
        raise UsageError(f"draw takes a {type(distribution).__name__} only with one axis of rows.")

    def sample(row: tf.Tensor) -> tf.Tensor:
        return distribution[row].sample(seed=tf.stack([noise.keys[row], 0]))

    samples = tf.map_fn(
        sample, tf.range(tf.size(noise.keys)), fn_output_signature=distribution.dtype
    )
    return tf.ensure_shape(samples, distribution.batch_shape + distribution.event_shape)


@draw.register(tfd.Independent.__base__)  # What TFP returns for distributions that are not its own.
def _draw_independent(distribution: tfd.Independent, noise: Noise) -> tf.Tensor:
    return draw(distribution.distribution, noise)


@draw.register(tfd.MultivariateNormalLinearOperator)
def _draw_multivariate(distribution: tfd.MultivariateNormalDiag, noise: Noise) -> tf.Tensor:
    shape = distribution.batch_shape + distribution.event_shape
    return distribution.bijector.forward(noise.normal(*shape[noise.keys.shape.rank :]))


@draw.register(tfd.Normal)
def _draw_normal(distribution: tfd.Normal, noise: Noise) -> tf.Tensor:
    shape = distribution.batch_shape[noise.keys.shape.rank :]
    return distribution.loc + distribution.scale * noise.normal(*shape)


@draw.register(TruncatedNormal)
def _draw_truncated(distribution: TruncatedNormal, noise: Noise) -> tf.Tensor:
    loc, width = distribution.loc, distribution.scale * math.sqrt(2)
    low, high = map(tf.math.erf, distribution.edges())
    quantile = low + (high - low) * noise.uniform(*loc.shape[noise.keys.shape.rank :])
    value = loc + width * tf.math.erfinv(tf.clip_by_value(quantile, -_INSIDE, _INSIDE))
    return straight_through(tf.clip_by_value(value, -_INSIDE, _INSIDE), value)


@draw.register(TanhNormal)
def _draw_tanh(distribution: TanhNormal, noise: Noise) -> tf.Tensor:
    return tf.tanh(draw(distribution.normal, noise))


@draw.register(StraightThroughOneHot)
def _draw_one_hot(distribution: StraightThroughOneHot, noise: Noise) -> tf.Tensor:
    probs = distribution.probs_parameter()
    return straight_through(tf.one_hot(noise.choice(probs), probs.shape[-1]), probs)


@draw.register(Joined)
def _draw_joined(distribution: Joined, noise: Noise) -> tf.Tensor:
    parts = enumerate(distribution.parts)
    return tf.concat([draw(part, noise.split(index)) for index, part in parts], -1)


def _log_tanh_derivative(x: tf.Tensor) -> tf.Tensor:
    return 2 * (math.log(2) - x - tf.nn.softplus(-2 * x))


def _bin_below(position: tf.Tensor, size: int) -> tf.Tensor:
    """A valid index even for NaN, so that a broken update is skipped and does not crash."""
    return tf.clip_by_value(tf.cast(position, tf.int32), 0, size - 2)


def _tent(position: tf.Tensor, size: int) -> tf.Tensor:
    return tf.nn.relu(1 - tf.abs(position[..., None] - tf.range(size, dtype=tf.float32)))


@custom_gradient
def _interpolate(values: tf.Tensor, position: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """`values` [..., K] at a fractional `position` [...]. It reads two, and never scatters."""
    size = values.shape[-1]
    below = _bin_below(position, size)
    low, high = (tf.gather(values, below + i, batch_dims=below.shape.rank) for i in (0, 1))
    result = low + (position - tf.cast(below, tf.float32)) * (high - low)
    return result, lambda upstream: (upstream[..., None] * _tent(position, size), None)
