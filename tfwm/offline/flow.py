"""A flow-matching model (Lipman et al. 2023) of the data's action chunks, given the observation.

Time runs from 0, at normal noise, to 1, at a chunk.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Shapes
from tfwm.execution.loops import repeat
from tfwm.nn.scope import Scope
from tfwm.offline.actor import TIME_FEATURES, Actor, Field
from tfwm.offline.anchor import Frame
from tfwm.ops.noise import Noise

Velocity: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""Points [B, N, D] and a time that broadcasts to [B, N, 1], to velocities [B, N, D]."""

_RATES = np.geomspace(np.pi / 2, 20, TIME_FEATURES // 2, dtype=np.float32)


def flow_errors(
    network: Velocity, start: tf.Tensor, end: tf.Tensor, time: tf.Tensor, predict: str
) -> tf.Tensor:
    """The squared errors of `network` at `time`, on the straight line from `start` to `end`.

    Args:
        predict: Whether it should give the line's `velocity`, or the `action` at its end.
    """
    target = end - start if predict == "velocity" else end
    return tf.square(network((1 - time) * start + time * end, time) - target)


def heading(network: Velocity) -> Velocity:
    """The velocity that arrives at time 1 where `network` says that the line ends."""
    return lambda x, time: (network(x, time) - x) / (1 - time)


def integrate(velocity: Velocity, start: tf.Tensor, steps: int) -> tf.Tensor:
    """Euler's method, from time 0 to 1."""

    def step(index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return x + velocity(x, tf.cast(index, tf.float32) / steps) / steps

    return repeat(step, start, steps)


class FlowActor(Actor):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(scope, config, shapes, config.flow)
        self.config = config.flow

    def squared_errors(self, field: Field, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        start, time = noise.split("error").normal(1, self.size), noise.split("time").uniform(1, 1)
        return flow_errors(_in_time(field), start, chunk, time, self.config.predict)

    def generate(self, field: Field, start: tf.Tensor, noise: Noise, frame: Frame) -> tf.Tensor:
        network = _in_time(field)
        velocity = network if self.config.predict == "velocity" else heading(network)
        return integrate(velocity, start, self.config.steps)


def _in_time(field: Field) -> Velocity:
    def network(x: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        return field(x, tf.concat([tf.sin(time * _RATES), tf.cos(time * _RATES)], -1))

    return network
