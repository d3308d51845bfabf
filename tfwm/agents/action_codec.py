"""Between actions in a task's own units and what the networks see."""

import numpy as np
import tensorflow as tf

from tfwm.core.spaces import Spaces, bounds


class ActionCodec:
    """Raw actions [..., spaces.action_size] to continuous entries in [-1, 1] and one-hot groups."""

    def __init__(self, spaces: Spaces) -> None:
        self.low, self.high = bounds(spaces.action)
        is_choice = spaces.is_choice
        self._ranges, self._picks = np.flatnonzero(~is_choice), np.flatnonzero(is_choice)
        self.continuous = len(self._ranges)
        self.choices = spaces.choices
        self.size = self.continuous + sum(self.choices)
        low, high = self.low[self._ranges], self.high[self._ranges]
        self._centre, self._radius = low / 2 + high / 2, high / 2 - low / 2

    def encode(self, action: tf.Tensor) -> tf.Tensor:
        parts = []
        if self.continuous:
            # An entry whose bounds are equal becomes zero.
            inverse = np.divide(
                1, self._radius, np.zeros_like(self._radius), where=self._radius > 0
            )
            scaled = (tf.gather(action, self._ranges, axis=-1) - self._centre) * inverse
            parts.append(tf.clip_by_value(scaled, -1, 1))
        for column, size in zip(self._picks, self.choices, strict=True):
            index = tf.cast(tf.round(action[..., column] - self.low[column]), tf.int32)
            parts.append(tf.one_hot(index, size))
        return tf.concat(parts, -1)

    def decode(self, action: tf.Tensor) -> tf.Tensor:
        """Ignores any padding after `size` entries."""
        start = self.continuous
        parts = [self._centre + self._radius * action[..., :start]] if start else []
        for column, size in zip(self._picks, self.choices, strict=True):
            index = tf.argmax(action[..., start : start + size], -1, tf.int32)
            parts.append(tf.cast(index, tf.float32)[..., None] + self.low[column])
            start += size
        order = np.argsort(np.concatenate([self._ranges, self._picks]))
        raw = tf.gather(tf.concat(parts, -1), order, axis=-1)
        return tf.minimum(tf.maximum(raw, self.low), self.high)
