"""Adam, LaProp and Muon, with clipping, loss scaling and replica averaging in one place.

Keras's optimisers sum over replicas, clip before they reduce, and can miss an overflow on one
replica, so the few lines of arithmetic are here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import OptimizerConfig
from tfwm.contracts import Metrics
from tfwm.core.rows import Array
from tfwm.nn.scope import Scope
from tfwm.nn.variables import find_variables, is_built
from tfwm.ops.transforms import orthogonalize

_SCALE_GROWS_EVERY = 2000
_MUON_MIN_SIDE = 16
_MUON_STEP = 0.5  # The root mean square of a step, as a share of the rate.


class Optimizer(tf.Module):
    """Trains the variables of `modules`. A step that is not finite is skipped and counted.

    Args:
        scope: Its last part names the metrics, as in `model/grad_norm`.
        modules: `tf.Module`s, Keras layers or variables. Frozen ones are left alone.
        config: `config.optimizer`.
        slower: Modules among them that learn at another rate.
        decay_steps: If set, the rate falls along a cosine to a tenth over this many steps.
        muon: Whether matrices step along their orthogonalised momentum (Jordan et al., 2024), or
            the modules whose matrices do.
        decayed: One of the modules, whose kernels shrink by its `weight_decay()` times the rate.
    """

    def __init__(
        self,
        scope: Scope,
        modules: Sequence[tf.Module],
        lr: float,
        config: OptimizerConfig,
        *,
        slower: Sequence[tuple[tf.Module, float]] = (),
        decay_steps: int = 0,
        muon: bool | Sequence[tf.Module] = False,
        decayed: Any = None,
    ) -> None:
        super().__init__()
        self.label = scope.path.rsplit("/", 1)[-1]
        self.config, self.execution = config, scope.execution
        # Not stored, since it follows the budget. In a closure, no part counts as holding it.
        horizon = tf.Variable(float(decay_steps), trainable=False) if decay_steps else None
        self.decay_variable: Callable[[], Any] = lambda: horizon
        self._muon, self._scope = lambda: modules if muon is True else muon or (), scope
        self._decayed = lambda: decayed
        self._modules = lambda: (modules, slower)  # Not an attribute: their owner names them.
        self.weights: list[tf.Variable] = []
        self.sizes: list[int] = []
        home = scope / "optimizer"
        self.configured_rate = lr
        self._learning_rate = home.variable("learning_rate", lr, trainable=False)
        self.iterations = home.variable("iterations", 0, trainable=False)
        self.skipped = home.variable("skipped", 0, trainable=False)
        self.failing = home.variable("failing", 0, trainable=False)  # Skips in a row.
        self.loss_scale = home.variable("loss_scale", 2.0**15, trainable=False)
        scope.shared.setdefault("optimizers", []).append(self)
        if is_built(modules):
            self.build()

    def build(self) -> None:
        """Finds the weights and makes their moments. Keras layers delay this until a first call."""
        if hasattr(self, "mean"):
            return
        (modules, slower), scope = self._modules(), self._scope
        trained = {id(x.variable): x.variable for x in find_variables(modules) if x.trainable}
        # By name, so that the layout of the moments does not depend on the code's order.
        named = [v for _, v in sorted(scope.registry.items()) if not scope.is_foreign(v)]
        self.weights = [*(trained.pop(id(v)) for v in named if id(v) in trained), *trained.values()]
        self.sizes = [weight.shape.num_elements() for weight in self.weights]
        lr = self.configured_rate or 1
        rates = {id(x.variable): rate / lr for part, rate in slower for x in find_variables(part)}
        self.factors = [rates.get(id(weight), 1.0) for weight in self.weights]
        self._by_muon = self._among(self._muon())
        kernels = {id(x) for name, x in scope.registry.items() if name.endswith("/kernel")}
        pairs = zip(self._among(self._decayed() or ()), self.weights, strict=True)
        self._decays = [is_among and id(weight) in kernels for is_among, weight in pairs]
        # The moments of all weights are one vector, which spares XLA hundreds of tiny kernels.
        home = scope / "optimizer"
        self.mean = home.variable("mean", np.zeros(sum(self.sizes)), trainable=False)
        self.square = home.variable("square", np.zeros(sum(self.sizes)), trainable=False)

    def split_moments(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """An agent's `arrays`, with each moment's vector cut into one entry for each weight."""
        arrays = dict(arrays)
        for vector, names in self._moment_names().items():
            parts = np.split(arrays.pop(vector), np.cumsum(self.sizes)[:-1])
            for name, part, weight in zip(names, parts, self.weights, strict=True):
                arrays[name] = part.reshape(weight.shape)
        return arrays

    def join_moments(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The inverse of `split_moments`, wherever `arrays` has every part."""
        arrays = dict(arrays)
        for vector, names in self._moment_names().items():
            if arrays.keys() >= set(names):
                arrays[vector] = np.concatenate([arrays.pop(name).ravel() for name in names])
        return arrays

    def _moment_names(self) -> dict[str, list[str]]:
        names = {id(variable): name for name, variable in self._scope.registry.items()}
        vectors = [names[id(moment)] for moment in (self.mean, self.square) if self.weights]
        return {x: [f"{x}/{names[id(weight)]}" for weight in self.weights] for x in vectors}

    @property
    def learning_rate(self) -> tf.Variable:
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        # Keras's callbacks set the attribute, but the compiled update reads the variable.
        self._learning_rate.assign(value)

    @property
    def decay_steps(self) -> int:
        """Zero if the rate never decays. Otherwise it can be set without tracing again."""
        return 0 if (steps := self.decay_variable()) is None else int(steps.numpy())

    @decay_steps.setter
    def decay_steps(self, value: int) -> None:
        self.decay_variable().assign(float(value))

    def step(self, tape: tf.GradientTape, loss: tf.Tensor) -> Metrics:
        """One step on the scalar `loss`, which `tape` recorded."""
        return self.step_through(tape, loss, [])[0]

    def step_through(
        self, tape: tf.GradientTape, loss: tf.Tensor, inputs: list[tf.Tensor]
    ) -> tuple[Metrics, list[tf.Tensor]]:
        """Like `step`, and also returns the gradients of watched `inputs`."""
        gradients, shared_loss, scale = self._differentiate(tape, loss, inputs)
        count, apply = len(self.weights), self.execution.subfunction(self._apply, pure=False)
        norm = apply(gradients[:count], shared_loss, scale) if count else tf.constant(0.0)
        through = [tf.convert_to_tensor(gradient) / scale for gradient in gradients[count:]]
        return self._metrics(loss, norm), through

    def _differentiate(
        self, tape: tf.GradientTape, loss: tf.Tensor, inputs: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """The scaled gradients of the weights and `inputs`, the replicas' loss, and the scale."""
        scale = tf.identity(self.loss_scale) if self._scales_loss else tf.constant(1.0)
        sources, count = [*self.weights, *inputs], len(self.weights)
        gradients = tape.gradient(loss, sources, scale, "zero") if sources else []
        averaged, shared_loss = self.execution.mean((gradients[:count], loss))
        return [*averaged, *gradients[count:]], shared_loss, scale

    def _metrics(self, loss: tf.Tensor, norm: tf.Tensor) -> Metrics:
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "skipped": tf.cast(self.skipped, tf.float32),
            "failing": tf.cast(self.failing, tf.float32),
        }
        return {f"{self.label}/{name}": value for name, value in metrics.items()}

    @property
    def _scales_loss(self) -> bool:
        return self.execution.dtype == tf.float16

    def _apply(self, gradients: list[tf.Tensor], loss: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        norm, values = self.execution.pure_subfunction(self._next_values)(gradients, loss, scale)
        self._assign(values)
        return norm

    def _assign(self, values: list[tf.Tensor]) -> None:
        counters = self.iterations, self.skipped, self.failing, self.loss_scale
        variables = *self.weights, self.mean, self.square, *counters
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def _next_values(
        self, gradients: list[tf.Tensor], loss: tf.Tensor, scale: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The gradient's norm, and what `_assign` takes."""
        config, beta1, beta2 = self.config, self.config.beta1, self.config.beta2
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        if self._scales_loss:
            gradients = [gradient * (1 / scale) for gradient in gradients]
        gradient = _flatten(gradients)
        norm = tf.norm(gradient)
        finite = tf.math.is_finite(norm + loss)
        factor = 1 / tf.maximum(1.0, norm / config.clip) if config.clip else 1.0
        if config.adaptive_clip:
            pairs = zip(gradients, self.weights, strict=True)
            gradient = _flatten([self._clip_to(weight, factor * part) for part, weight in pairs])
        else:
            gradient *= factor

        count = tf.cast(self.iterations + 1, tf.float32)
        square = beta2 * self.square + (1 - beta2) * tf.square(gradient)
        square = tf.where(finite, square, self.square)
        size = tf.sqrt(square * (1 / (1 - beta2**count))) + config.epsilon
        # LaProp normalises before the momentum, Adam after.
        before, after = (size, 1.0) if config.kind == "laprop" else (1.0, size)
        fresh = (1 - beta1) * gradient / before
        mean = tf.where(finite, beta1 * self.mean + fresh, self.mean)

        rate = tf.where(finite, self._rate(count), 0.0)
        weight_decay = config.shrink
        keep = tf.where(finite, 1 - weight_decay, 1.0) if weight_decay else 1.0
        changes = tf.split(rate / (1 - beta1**count) * mean / after, self.sizes)
        if any(self._by_muon):
            nesterov = tf.split(tf.where(finite, beta1 * mean + fresh, 0.0), self.sizes)
            for index, weight in enumerate(self.weights):
                if self._by_muon[index] and (shape := _matrix_shape(weight)):
                    step = orthogonalize(tf.reshape(nesterov[index], shape), self.execution.dtype)
                    changes[index] = rate * _MUON_STEP * math.sqrt(max(shape[-2:])) * step
        decay = self._decayed().weight_decay() if self._decayed() else 0.0
        steps = zip(self.weights, self._decays, self.factors, changes, strict=True)
        shrinks = tf.is_tensor(decay) or decay
        weights = [
            (keep - rate * decay if decays and shrinks else keep) * weight
            - factor * tf.reshape(change, weight.shape)
            for weight, decays, factor, change in steps
        ]
        return norm, [*weights, mean, square, *self._next_counters(finite)]

    def _among(self, modules: Any) -> list[bool]:
        """For each weight, whether it is one of theirs."""
        theirs = {id(found.variable) for found in find_variables(modules)}
        return [id(weight) in theirs for weight in self.weights]

    def _clip_to(self, weight: tf.Variable, gradient: tf.Tensor) -> tf.Tensor:
        """Limits a gradient to a share of its weight's own norm."""
        limit = self.config.adaptive_clip * tf.maximum(1e-3, tf.sqrt(2 * tf.nn.l2_loss(weight)))
        return gradient * (limit / tf.maximum(limit, tf.sqrt(2 * tf.nn.l2_loss(gradient))))

    def _rate(self, count: tf.Tensor) -> tf.Tensor:
        rate = tf.identity(self.learning_rate)
        if self.config.warmup:
            rate *= tf.minimum(1.0, count / self.config.warmup)
        steps = self.decay_variable()
        return rate if steps is None else rate * cosine_decay(count, tf.maximum(steps, 1.0))

    def _next_counters(self, finite: tf.Tensor) -> list[tf.Tensor]:
        iterations, failed = self.iterations + tf.cast(finite, tf.int64), tf.cast(~finite, tf.int64)
        scale = tf.identity(self.loss_scale)
        if self._scales_loss:
            growth = tf.where(iterations % _SCALE_GROWS_EVERY == 0, 2.0, 1.0)
            scale = tf.clip_by_value(scale * tf.where(finite, growth, 0.5), 2.0**-10, 2.0**24)
        return [iterations, self.skipped + failed, failed * (self.failing + 1), scale]


class Proposal(NamedTuple):
    loss: tf.Tensor
    norm: tf.Tensor
    values: list[tf.Tensor]


class TwoPhaseOptimizer(Optimizer):
    """Can work out a step while the weights are being read elsewhere, and take it afterwards."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.running = tf.Variable(1.0, trainable=False)  # Not stored: a pause ends with its run.

    def pause(self, paused: bool) -> None:
        self.running.assign(float(not paused))

    def _rate(self, count: tf.Tensor) -> tf.Tensor:
        return self.running * super()._rate(count)

    def propose(self, tape: tf.GradientTape, loss: tf.Tensor) -> Proposal:
        return Proposal(loss, *self._next_values(*self._differentiate(tape, loss, [])))

    def accept(self, proposal: Proposal) -> Metrics:
        self._assign(proposal.values)
        return self._metrics(proposal.loss, proposal.norm)


def cosine_decay(count: tf.Tensor | float, steps: tf.Tensor | int) -> tf.Tensor | float:
    """The share of the rate that is left after `count` of `steps`. With no steps, all of it."""
    if isinstance(steps, int) and not steps:
        return 1.0
    return 0.55 + 0.45 * tf.cos(math.pi * tf.minimum(1.0, count / steps))


def _matrix_shape(weight: tf.Variable) -> list[int]:
    """[..., inputs, outputs] of a kernel. Empty for a weight too thin for Muon."""
    shape = weight.shape.as_list()
    if len(shape) == 4:  # A convolution's taps are inputs too.
        shape = [math.prod(shape[:3]), shape[3]]
    return shape if len(shape) > 1 and min(shape[-2:]) >= _MUON_MIN_SIDE else []


def _flatten(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
