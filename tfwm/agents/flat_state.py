"""A random key and a nest of tensors as one float32 row, which any runtime can carry."""

from typing import Any

import tensorflow as tf

from tfwm.ops.nests import flatten_rows, unflatten_rows

HALF = 2**16  # A 32-bit key is kept as two halves, each exact in float32.


class FlatState:
    """Packs keys [B] and a nest [B, ...] like `example` [1, ...] into [B, size], the key first."""

    def __init__(self, example: Any) -> None:
        self._example = tf.zeros([1, 2], tf.int32), example
        self.size: int = flatten_rows(self._example).shape[1]

    def pack(self, key: tf.Tensor, nest: Any) -> tf.Tensor:
        high = tf.bitwise.right_shift(key, 16)
        halves = tf.stack([high, key - high * HALF], -1)
        return flatten_rows((halves, nest))

    def unpack(self, state: tf.Tensor) -> tuple[tf.Tensor, Any]:
        halves, nest = unflatten_rows(state, self._example)
        return halves[:, 0] * HALF + halves[:, 1], nest
