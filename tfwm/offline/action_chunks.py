"""Acting in chunks: predict several actions, take the first few, and predict again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfwm.contracts import Controller, Observation, Shapes
from tfwm.nn.actions import nearest_valid
from tfwm.ops.nests import select
from tfwm.ops.noise import Noise


class ChunkCarry(NamedTuple):
    chunk: tf.Tensor  # [B, execute * A]
    position: tf.Tensor  # [B], how many of its actions are spent; zero asks for a new chunk

    @classmethod
    def empty(cls, rows: Any, size: int) -> "ChunkCarry":
        return cls(tf.zeros([rows, size]), tf.zeros([rows]))


def chunk_controller(
    predict: Callable[[Observation, Noise], tf.Tensor], shapes: Shapes, execute: int
) -> Controller:
    """Takes the first `execute` actions of each chunk [B, steps * A] that `predict` returns."""
    size = execute * shapes.action

    def act(
        carry: ChunkCarry, observation: Observation, previous_action: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, ChunkCarry]:
        due = tf.equal(carry.position, 0)

        def renew() -> tf.Tensor:
            return select(due, predict(observation, noise)[:, :size], carry.chunk)

        chunk = renew() if execute == 1 else tf.cond(tf.reduce_any(due), renew, lambda: carry.chunk)
        actions = tf.reshape(chunk, [-1, execute, shapes.action])
        action = pick(actions, tf.cast(carry.position, tf.int32))
        position = tf.where(carry.position + 1 < execute, carry.position + 1, 0.0)
        return nearest_valid(shapes, action), ChunkCarry(chunk, position)

    return Controller(lambda rows: ChunkCarry.empty(rows, size), act)


def pick(options: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Each row's own choice among `options` [B, N, ...], by `index` [B, ...]."""
    return tf.gather(options, index, batch_dims=1)


def nearest_valid_chunks(shapes: Shapes, chunks: tf.Tensor) -> tf.Tensor:
    """`nearest_valid` for every action of `chunks` [B, N, steps * A]."""
    actions = nearest_valid(shapes, tf.reshape(chunks, [-1, shapes.action]))
    return tf.reshape(actions, [-1, *chunks.shape[1:]])
