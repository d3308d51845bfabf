"""Stateless randomness with one stream per batch row.

A row's noise depends on its own key alone, not on its place in the batch. So planning a batch
equals planning each row, and two replicas draw what one device would. TensorFlow's stateless
operators take one seed per call, and LiteRT has none of them; this integer hash gives the same
bits eagerly, under XLA and in LiteRT.
"""

import math
import zlib
from typing import NamedTuple

import tensorflow as tf

# Large, odd and unrelated, so that small changes of a key, a label or a count land far apart.
_KEY_STEP, _LABEL_STEP, _COUNT_STEP = 747796405, -1403630843, -1640531527


class Noise(NamedTuple):
    """Keys, int32 of any shape [...]. Draws have that shape in front. Draw once, or `split`."""

    keys: tf.Tensor

    @classmethod
    def from_seed(cls, seed: int) -> "Noise":
        return cls(tf.constant(_signed(seed), tf.int32))

    def split(self, label: str | int | tf.Tensor) -> "Noise":
        """An independent stream for each label: a name, or integers such as a loop counter."""
        if isinstance(label, str):
            label = _signed(zlib.crc32(label.encode()))
        # Only draws scramble. A hash at every split makes chains that LLVM takes minutes over.
        return Noise(self.keys * _KEY_STEP + (tf.cast(label, tf.int32) + 1) * _LABEL_STEP)

    def expand(self, count: int) -> "Noise":
        """Independent streams along a new last axis: keys [..., count]."""
        return Noise(self.keys[..., None]).split(tf.range(count))

    def uniform(self, *shape: int) -> tf.Tensor:
        """[..., *shape] in the open interval (0, 1)."""
        keys = _scramble(self.keys)[(..., *[None] * len(shape))]
        counts = tf.reshape(tf.range(1, math.prod(shape) + 1), shape)
        bits = _shift(_scramble(keys + counts * _COUNT_STEP), 9)
        return (tf.cast(bits, tf.float32) + 0.5) * 2.0**-23

    def normal(self, *shape: int) -> tf.Tensor:
        """[..., *shape], standard normal by the Box-Muller transform."""
        radius = tf.sqrt(-2 * tf.math.log(self.uniform(*shape)))
        return radius * tf.cos(2 * math.pi * self.split("angle").uniform(*shape))

    def integers(self, limit: int, *shape: int) -> tf.Tensor:
        """[..., *shape] int32 from 0 to `limit` - 1."""
        return tf.minimum(tf.cast(self.uniform(*shape) * limit, tf.int32), limit - 1)

    def choice(self, weights: tf.Tensor) -> tf.Tensor:
        """int32 indices into the last axis of `weights` [..., *shape, K], in proportion to them."""
        waits = -tf.math.log(self.uniform(*weights.shape[self.keys.shape.rank :]))
        return tf.argmax(weights / waits, axis=-1, output_type=tf.int32)


def held(counter: tf.Tensor, longest: int) -> Noise:
    """Noise that stays the same while `counter` [B] rises by up to `longest`.

    Each power of two is the length of a hold equally often. Fresh noise at every step averages
    out, so it never tries what takes a sustained push.
    """
    octaves = longest.bit_length()
    if octaves == 1:
        return Noise(counter)
    period = Noise(tf.bitwise.right_shift(counter, octaves - 1)).split("hold")
    return Noise(
        tf.bitwise.bitwise_and(counter, tf.bitwise.left_shift(-1, period.integers(octaves)))
    )


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _shift(bits: tf.Tensor, count: int) -> tf.Tensor:
    """A logical right shift, from the few integer operators that LiteRT has."""
    copied_signs = tf.bitwise.right_shift(bits, 31) * 2 ** (32 - count)
    return tf.bitwise.bitwise_xor(tf.bitwise.right_shift(bits, count), copied_signs)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """A bijection on 32 bits with full avalanche, using Chris Wellons's lowbias32 constants."""
    bits = tf.bitwise.bitwise_xor(bits, _shift(bits, 16)) * _signed(0x7FEB352D)
    bits = tf.bitwise.bitwise_xor(bits, _shift(bits, 15)) * _signed(0x846CA68B)
    return tf.bitwise.bitwise_xor(bits, _shift(bits, 16))
