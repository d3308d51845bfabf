"""Between actions in a task's own units and what the networks see."""

import numpy as np
import tensorflow as tf

from tfwm.core.spaces import Spaces, bounds
from tfwm.nn.scope import Scope

_ROUNDING = 1e-5  # As a share of an entry's range.


class ActionCodec(tf.Module):
    """Raw actions [..., spaces.action_size] to continuous entries in [-1, 1] and one-hot groups.

    Attributes:
        low, high: The task's bounds [action_size], which no decoded action leaves. A disturbance
            may.
        scale: The values [continuous] that -1 and 1 stand for. They begin as the task's bounds,
            and are variables so that the weights keep their meaning wherever they are copied.
    """

    def __init__(self, spaces: Spaces, scope: Scope) -> None:
        super().__init__()
        self.low, self.high = bounds(spaces.action)
        is_choice = spaces.is_choice
        self._ranges, self._picks = np.flatnonzero(~is_choice), np.flatnonzero(is_choice)
        self.continuous = len(self._ranges)
        self.choices = spaces.choices
        self.size = self.continuous + sum(self.choices)
        self._saturates = not spaces.bounds_from_data  # A log's extremes are no actuator's limits.
        self._entries = spaces.action_size - spaces.disturbances
        beyond = np.where(np.arange(len(is_choice)) < self._entries, 0, np.inf).astype(np.float32)
        self._least, self._most = self.low - beyond, self.high + beyond
        ends = {"low": self.low, "high": self.high} if self.continuous else {}
        self.scale = [scope.variable(k, x[self._ranges], trainable=False) for k, x in ends.items()]

    def encode(self, action: tf.Tensor) -> tf.Tensor:
        parts = []
        if self.continuous:
            centre, radius = self._centre_and_radius()
            inverse = tf.where(radius > 0, 1 / radius, 0.0)  # Equal bounds give zero.
            executed = self.clip(action) if self._saturates else action
            parts.append((tf.gather(executed, self._ranges, axis=-1) - centre) * inverse)
        for column, size in zip(self._picks, self.choices, strict=True):
            index = tf.cast(tf.round(action[..., column] - self.low[column]), tf.int32)
            parts.append(tf.one_hot(index, size))
        return tf.concat(parts, -1)

    def decode(self, action: tf.Tensor, last: tf.Tensor | None = None) -> tf.Tensor:
        """Ignores any padding after `size` entries.

        Args:
            last: The encoded action before. Where that lay beyond the range of the data, which is
                no actuator's limit, this one may too.
        """
        raw = self._restore(action)
        if last is None or self._saturates:
            return self.clip(raw)
        before = self._restore(last)
        was_outside = tf.abs(before - self.clip(before)) > _ROUNDING * (self.high - self.low)
        return tf.where(was_outside, raw, self.clip(raw))

    def gains(self) -> tf.Tensor:
        """[size, E]: from a change of an encoded action to that of the E entries that we set."""
        rows, axes = [], np.eye(len(self.low), self._entries, dtype=np.float32)
        if self.continuous:
            rows.append(self._centre_and_radius()[1][:, None] * axes[self._ranges])
        for column, size in zip(self._picks, self.choices, strict=True):
            rows.append(np.arange(size, dtype=np.float32)[:, None] * axes[column])
        return tf.concat(rows, 0)

    def _restore(self, action: tf.Tensor) -> tf.Tensor:
        start, parts = self.continuous, []
        if self.continuous:
            centre, radius = self._centre_and_radius()
            parts.append(centre + radius * action[..., :start])
        for column, size in zip(self._picks, self.choices, strict=True):
            index = tf.argmax(action[..., start : start + size], -1, tf.int32)
            parts.append(tf.cast(index, tf.float32)[..., None] + self.low[column])
            start += size
        order = np.argsort(np.concatenate([self._ranges, self._picks]))
        return tf.gather(tf.concat(parts, -1), order, axis=-1)

    def _centre_and_radius(self) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = self.scale
        return low / 2 + high / 2, high / 2 - low / 2

    def clip(self, action: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(action, self._least), self._most)
