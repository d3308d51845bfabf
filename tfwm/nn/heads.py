"""Networks that end in a TFP distribution."""

import math
from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from tfwm.config.schema import ActionDistribution, ActorCriticConfig
from tfwm.config.schema import ScalarHead as ScalarKind
from tfwm.contracts import Shapes
from tfwm.nn.distributions import (
    Joined,
    RelativeError,
    Symlog,
    TanhNormal,
    TruncatedNormal,
    TwoHot,
    one_hot,
    tfd,
)
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope

_BINS = {"twohot": (63, 9.0), "raw_twohot": (255, 20.0), "mean_twohot": (63, 10.0)}
_TAIL_DECAY = 1.5  # Of the logits, per symlog unit. Above 1, the odds fall faster than bins grow.
_OVERREACH = 1.2  # Of a clipped normal's mean, so that it gets to a bound before tanh flattens.
VALUE_UNIT = 20.0  # Standardised rewards add up to tens, and a network's outputs are near 1.


class ScalarHead(tf.Module):
    """Features [..., F] to a distribution over a scalar [...]."""

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        widths: Sequence[int],
        kind: ScalarKind | Literal["bernoulli"],
        style: Style,
    ) -> None:
        super().__init__()
        self.kind = kind
        # Two-hot heads start by predicting exactly zero, so early returns are not noise.
        outputs, gain = (_BINS[kind][0], 0.0) if kind in _BINS else (1, float(kind != "mean"))
        self.network = MLP(scope, inputs, widths, outputs, style, gain=gain)

    def __call__(self, features: tf.Tensor) -> tfd.Distribution:
        output = self.network(features)
        if self.kind in _BINS:
            bins, limit = _BINS[self.kind]
            if self.kind == "mean_twohot":  # Else huge bins that nothing has reached sway the mean.
                output -= _TAIL_DECAY * tf.abs(tf.linspace(-limit, limit, bins))
            return TwoHot(output, limit, raw=self.kind != "twohot")
        output = tf.squeeze(output, -1)
        if self.kind == "bernoulli":
            return tfd.Bernoulli(logits=output, dtype=tf.float32)
        if self.kind == "mean":
            return RelativeError(output, VALUE_UNIT)
        return Symlog(output) if self.kind == "symlog" else tfd.Normal(output, 1.0)


class ActionHead(tf.Module):
    """Features [..., F] to a distribution over encoded actions [..., A].

    Args:
        auto: What a `config.distribution` of auto comes to.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        widths: Sequence[int],
        shapes: Shapes,
        config: ActorCriticConfig,
        style: Style,
        *,
        auto: ActionDistribution = "truncated_normal",
    ) -> None:
        super().__init__()
        self.shapes, self.config = shapes, config
        self.kind = auto if config.distribution == "auto" else config.distribution
        self.outputs = shapes.action + shapes.continuous
        self.network = MLP(scope, inputs, widths, self.outputs, style, gain=0.01)

    def __call__(self, features: tf.Tensor, allowed: tf.Tensor | None = None) -> Joined:
        """`allowed` is as `WorldModel.action_mask` returns it."""
        return self.distribution(self.network(features), allowed)

    def distribution(self, output: tf.Tensor, allowed: tf.Tensor | None = None) -> Joined:
        """From the network's `output`, which a loop can stack where it cannot a distribution."""
        size = self.shapes.continuous
        spread, centre, *logits = self._split(output)
        parts = [tfd.Independent(self._continuous(centre, spread), 1)] if size else []
        masks = [None] * len(logits)
        if allowed is not None and self.shapes.masked:
            masks = tf.split(allowed[..., size:], self.shapes.choices, -1)
        parts += [one_hot(x, self.config.unimix, m) for x, m in zip(logits, masks, strict=True)]
        return Joined(parts, like=output[..., size:])

    def saturation(self, output: tf.Tensor) -> tf.Tensor:
        """[...]: the squared distance by which the centres lie beyond 1, where tanh flattens."""
        return tf.reduce_sum(tf.square(tf.nn.relu(tf.abs(self.centres(output)) - 1)), -1)

    def centres(self, output: tf.Tensor) -> tf.Tensor:
        """Of the amounts, before tanh."""
        return self._split(output)[1]

    def _split(self, output: tf.Tensor) -> list[tf.Tensor]:
        """The spreads, the centres, and each choice's logits."""
        size = self.shapes.continuous
        return tf.split(output, [size, size, *self.shapes.choices], -1)

    def _continuous(self, centre: tf.Tensor, spread: tf.Tensor) -> tfd.Distribution:
        kind, floor = self.kind, self.config.min_std
        if kind == "truncated_normal":
            return TruncatedNormal(tf.tanh(centre), 2 * tf.sigmoid(spread / 2) + floor, -1.0, 1.0)
        if kind == "clipped_normal":
            std = (1 - floor) * tf.sigmoid(spread + 1) + floor
            return tfd.Normal(_OVERREACH * tf.tanh(centre), std)
        if kind == "normal":
            return tfd.Normal(tf.tanh(centre), (1 - floor) * tf.sigmoid(spread + 2) + floor)
        scale = tf.nn.softplus(spread + math.log(math.expm1(5))) + floor
        return TanhNormal(5 * tf.tanh(centre / 5), scale)
