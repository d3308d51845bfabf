"""Adam and LaProp, with clipping, loss scaling and replica averaging in one place.

Keras's optimisers sum over replicas, clip before they reduce, and can miss an overflow on one
replica, so the few lines of arithmetic are here.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfwm.core.config.schema import OptimizerConfig
from tfwm.nn.contracts import Metrics
from tfwm.nn.scope import Scope

_MOMENTUM, _SMOOTHING = 0.9, 0.999
_SCALE_GROWS_EVERY = 2000


class Optimizer(tf.Module):
    """Trains the variables of `modules`. A step that is not finite is skipped and counted.

    Args:
        scope: Its last part names the metrics, as in `model/grad_norm`.
        slower: Modules among them that learn at another rate.
        decay_steps: If set, the rate falls along a cosine to a tenth over this many steps.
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
    ) -> None:
        super().__init__()
        self.label = scope.path.rsplit("/", 1)[-1]
        self.config, self.execution, self.decay_steps = config, scope.execution, decay_steps
        self.weights = [weight for module in modules for weight in module.trainable_variables]
        rates = {id(w): rate / (lr or 1) for part, rate in slower for w in part.trainable_variables}
        self.factors = [rates.get(id(weight), 1.0) for weight in self.weights]

        own = scope / "optimizer"
        names = {id(variable): name for name, variable in scope.registry.items()}

        def slots(kind: str) -> list[tf.Variable]:
            return [
                own.variable(f"{kind}/{names[id(w)]}", np.zeros(w.shape), trainable=False)
                for w in self.weights
            ]

        self.means, self.squares = slots("mean"), slots("square")
        self.learning_rate = own.variable("learning_rate", lr, trainable=False)
        self.iterations = own.variable("iterations", 0, trainable=False)
        self.skipped = own.variable("skipped", 0, trainable=False)
        self.failing = own.variable("failing", 0, trainable=False)  # Skips in a row.
        self.loss_scale = own.variable("loss_scale", 2.0**15, trainable=False)

    def step(self, tape: tf.GradientTape, loss: tf.Tensor) -> Metrics:
        """One step on the scalar `loss`, which `tape` recorded."""
        return self.step_through(tape, loss, [])[0]

    def step_through(
        self, tape: tf.GradientTape, loss: tf.Tensor, inputs: list[tf.Tensor]
    ) -> tuple[Metrics, list[tf.Tensor]]:
        """Like `step`, and also returns the gradients of watched `inputs`."""
        scale = tf.identity(self.loss_scale) if self._scales_loss else tf.constant(1.0)
        gradients = tape.gradient(loss, [*self.weights, *inputs], scale, "zero")
        gradients = [tf.convert_to_tensor(gradient) / scale for gradient in gradients]
        count = len(self.weights)
        apply = self.execution.region(self._apply, pure=False)
        norm = apply(*self.execution.mean((gradients[:count], loss)))
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "skipped": tf.cast(self.skipped, tf.float32),
            "failing": tf.cast(self.failing, tf.float32),
        }
        return {f"{self.label}/{name}": value for name, value in metrics.items()}, gradients[count:]

    @property
    def _scales_loss(self) -> bool:
        return self.execution.dtype == tf.float16

    def _apply(self, gradients: list[tf.Tensor], loss: tf.Tensor) -> tf.Tensor:
        config = self.config
        norms = [tf.norm(gradient) for gradient in gradients]
        norm = tf.norm(tf.stack(norms))
        finite = tf.math.is_finite(norm + loss)
        count = tf.cast(self.iterations + 1, tf.float32)
        rate = self._rate(count) / (1 - _MOMENTUM**count)
        unbias = 1 / (1 - _SMOOTHING**count)
        clip = 1 / tf.maximum(1.0, norm / config.clip) if config.clip else 1.0
        for index, weight in enumerate(self.weights):
            gradient = gradients[index] * clip
            if config.adaptive_clip:
                limit = config.adaptive_clip * tf.maximum(1e-3, tf.norm(weight))
                gradient *= 1 / tf.maximum(1.0, norms[index] * clip / limit)
            old_mean, old_square = self.means[index], self.squares[index]
            square = _SMOOTHING * old_square + (1 - _SMOOTHING) * tf.square(gradient)
            size = tf.sqrt(square * unbias) + config.epsilon
            # LaProp normalises before the momentum, Adam after.
            before, after = (size, 1.0) if config.kind == "laprop" else (1.0, size)
            mean = _MOMENTUM * old_mean + (1 - _MOMENTUM) * gradient / before
            value = weight * (1 - config.shrink) - rate * self.factors[index] * mean / after
            for variable, new in ((weight, value), (old_mean, mean), (old_square, square)):
                variable.assign(tf.where(finite, new, variable))
        self._count(finite)
        return norm

    def _rate(self, count: tf.Tensor) -> tf.Tensor:
        rate = tf.identity(self.learning_rate)
        if self.config.warmup:
            rate *= tf.minimum(1.0, count / self.config.warmup)
        if self.decay_steps:
            rate *= 0.55 + 0.45 * tf.cos(math.pi * tf.minimum(1.0, count / self.decay_steps))
        return rate

    def _count(self, finite: tf.Tensor) -> None:
        self.iterations.assign_add(tf.cast(finite, tf.int32))
        self.skipped.assign_add(tf.cast(~finite, tf.int32))
        self.failing.assign(tf.where(finite, 0, self.failing + 1))
        if self._scales_loss:
            growth = tf.where(self.iterations % _SCALE_GROWS_EVERY == 0, 2.0, 1.0)
            scale = self.loss_scale * tf.where(finite, growth, 0.5)
            self.loss_scale.assign(tf.clip_by_value(scale, 2.0**-10, 2.0**24))
