"""Acting on an observation that is some steps old by the time the action takes effect.

The actions already sent for those steps are the chunk's prefix. A network is given them clean, and
predicts what follows (training-time real-time chunking, as in LeRobot).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfwm.config.schema import OfflineConfig
from tfwm.contracts import Controller, Observation, Shapes
from tfwm.offline.action_chunks import ChunkCarry, chunk_controller, pick
from tfwm.ops.noise import Noise


class Prefix(NamedTuple):
    chunk: tf.Tensor  # [B, steps * A], of which only the known entries matter
    known: tf.Tensor  # [B, steps * A], one for those and zero for the rest

    @classmethod
    def of(cls, chunk: tf.Tensor, steps: tf.Tensor, action_size: int) -> "Prefix":
        """The first `steps` [B] actions of each row."""
        known = tf.range(chunk.shape[1]) < steps[:, None] * action_size
        return cls(chunk, tf.cast(known, tf.float32))

    def show(self, x: tf.Tensor) -> tf.Tensor:
        """[B, N, D] to [B, N, 2 * D]: `x` with the prefix in place, and which entries that is."""
        known = self.known[:, None] + tf.zeros_like(x)
        return tf.concat([known * self.chunk[:, None] + (1 - known) * x, known], -1)

    def mean_of_rest(self, errors: tf.Tensor) -> tf.Tensor:
        """[B, D] to [B], over the entries that are to be predicted."""
        return tf.reduce_sum((1 - self.known) * errors, 1) / tf.reduce_sum(1 - self.known, 1)


class LateCarry(NamedTuple):
    inner: ChunkCarry
    sent: tf.Tensor  # [B, latency, A], the latest actions, oldest first
    count: tf.Tensor  # [B], how many of them there are; fewer at an episode's start


def late_controller(
    predict: Callable[[Observation, Noise, Prefix], tf.Tensor],
    shapes: Shapes,
    config: OfflineConfig,
) -> Controller:
    """Like `chunk_controller`, but each chunk continues the actions that are still under way."""
    latency, execute = config.latency, config.execute

    def initial(rows: Any) -> LateCarry:
        inner = ChunkCarry.empty(rows, execute * shapes.action)
        return LateCarry(inner, tf.zeros([rows, latency, shapes.action]), tf.zeros([rows]))

    def act(
        carry: LateCarry, observation: Observation, previous_action: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, LateCarry]:
        sent = tf.concat([carry.sent[:, 1:], previous_action[:, None]], 1)
        count = tf.cast(carry.count, tf.int32)

        def continuation(observation: Observation, noise: Noise) -> tf.Tensor:
            places = tf.minimum(latency - count[:, None] + tf.range(config.chunk), latency - 1)
            start = tf.reshape(pick(sent, places), [-1, config.chunk * shapes.action])
            chunk = predict(observation, noise, Prefix.of(start, count, shapes.action))
            return pick(chunk, count[:, None] * shapes.action + tf.range(execute * shapes.action))

        inner = chunk_controller(continuation, shapes, execute)
        action, rest = inner.act(carry.inner, observation, previous_action, noise)
        return action, LateCarry(rest, sent, tf.minimum(carry.count + 1, latency))

    return Controller(initial, act, latency)
