"""Action chunks as departures from a linear function of the observed vector.

A target position is mostly the present one. The line copies that, and leaves the network the move,
which is then as large as the noise that it is drawn from.
"""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Metrics, Observation, Shapes
from tfwm.nn.normalizers import assign_finite
from tfwm.nn.scope import Scope
from tfwm.offline.examples import Decisions
from tfwm.offline.trained import Trained, warm_decay
from tfwm.ops.transforms import masked_mean

_RATE, _DECAY = 3e-3, 0.995
_LEAST_VARIANCE = 1e-4  # A linear demonstrator would leave only rounding errors to model.


class Frame(NamedTuple):
    """The origin [B, 1, D] and unit [D] in which a model sees chunks [B, N, D]."""

    origin: tf.Tensor
    unit: tf.Tensor

    def encode(self, chunks: tf.Tensor | float) -> tf.Tensor:
        return (chunks - self.origin) / self.unit

    def decode(self, x: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self.origin + self.unit * x, -1, 1)

    def clip(self, x: tf.Tensor) -> tf.Tensor:
        """To what decodes within the actions' bounds."""
        return tf.minimum(tf.maximum(x, self.encode(-1.0)), self.encode(1.0))


class Line(tf.Module):
    """An observation to a chunk [B, D], in float32. It ignores images."""

    def __init__(self, scope: Scope, inputs: int, outputs: int) -> None:
        super().__init__()
        self.bias = scope.variable("bias", np.zeros([1, outputs]))
        self.kernel = scope.variable("kernel", np.zeros([inputs, outputs]))

    def __call__(self, observation: Observation) -> tf.Tensor:
        return observation["vector"] @ self.kernel + self.bias


class Anchor(tf.Module):
    """A least-squares `Line`, and the size of its errors for each entry of a chunk."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.execution, size = scope.execution, config.offline.chunk * shapes.action
        build = functools.partial(Line, inputs=shapes.vector, outputs=size)
        rate = _RATE * min(1, 32 / shapes.vector)  # Adam's steps add up over the inputs.
        self.line = Trained(scope, build, config, lr=rate, decay=_DECAY)
        self.variance = scope.variable("variance", np.ones(size), trainable=False)

    def __call__(self, observation: Observation) -> Frame:
        unit = tf.sqrt(self.variance + _LEAST_VARIANCE)
        return Frame(self.line.ema(observation)[:, None], unit)

    def update(self, data: Decisions) -> Metrics:
        with tf.GradientTape() as tape:
            errors = tf.square(self.line.live(data.observation) - data.chunk)
            loss = masked_mean(tf.reduce_mean(errors, 1), data.valid)
        metrics = self.line.step(tape, loss)
        errors = tf.square(self.line.ema(data.observation) - data.chunk)
        parts = tf.where(data.valid[:, None], errors, 0.0), tf.cast(data.valid, tf.float32)
        total, count = self.execution.mean(tuple(tf.reduce_mean(part, 0) for part in parts))
        decay = warm_decay(self.line.optimizer.iterations, _DECAY)
        assign_finite(self.variance, decay * self.variance + (1 - decay) * total / count)
        return metrics
