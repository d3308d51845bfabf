"""A random key and a nest of tensors as one float32 row, which any runtime can carry."""

import math
from typing import Any

import tensorflow as tf

from tfwm.ops.nests import each

HALF = 2**16  # A 32-bit key is kept as two halves, each exact in float32.


class FlatState:
    """Packs keys [B] and a nest [B, ...] like `example` [1, ...] into [B, size], the key first."""

    def __init__(self, example: Any) -> None:
        self._example = example
        self._sizes = [2, *(math.prod(part.shape) for part in tf.nest.flatten(example))]
        self.size = sum(self._sizes)

    def pack(self, key: tf.Tensor, nest: Any) -> tf.Tensor:
        high = tf.bitwise.right_shift(key, 16)
        halves = tf.stack([high, key - high * HALF], -1)
        pairs = zip([halves, *tf.nest.flatten(nest)], self._sizes, strict=True)
        return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1, n]) for x, n in pairs], -1)

    def unpack(self, state: tf.Tensor) -> tuple[tf.Tensor, Any]:
        halves, *parts = tf.split(state, self._sizes, -1)
        halves = tf.cast(halves, tf.int32)
        nest = each(
            lambda like, x: tf.cast(tf.reshape(x, [-1, *like.shape[1:]]), like.dtype),
            self._example,
            tf.nest.pack_sequence_as(self._example, parts),
        )
        return halves[:, 0] * HALF + halves[:, 1], nest
