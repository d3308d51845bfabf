"""Running statistics. They are float32, shared by all replicas, and ignore non-finite batches."""

import numpy as np
import tensorflow as tf

from tfwm.nn.scope import Scope
from tfwm.ops.transforms import percentiles


class Moments(tf.Module):
    """The mean and spread of each of `size` columns, over everything seen so far."""

    def __init__(self, scope: Scope, size: int) -> None:
        super().__init__()
        self.execution = scope.execution
        self.batches = scope.variable("batches", 0.0, trainable=False)
        self.mean = scope.variable("mean", np.zeros(size), trainable=False)
        self.variance = scope.variable("variance", np.ones(size), trainable=False)

    @property
    def std(self) -> tf.Tensor:
        # The floor is above float32's rounding of the mean, so a constant column stays near zero.
        return tf.maximum(tf.sqrt(self.variance), 1e-5 * tf.abs(self.mean) + 1e-8)

    def update(self, values: tf.Tensor) -> None:
        """Takes in `values` [..., size]."""
        values = tf.reshape(values, [-1, values.shape[-1]])
        mean = self.execution.mean(tf.reduce_mean(values, 0))
        variance = self.execution.mean(tf.reduce_mean(tf.square(values - mean), 0))
        share = 1 / (self.batches + 1)
        shift = mean - self.mean
        pooled = (1 - share) * (self.variance + share * tf.square(shift)) + share * variance
        _assign_finite(self.variance, pooled)
        _assign_finite(self.mean, self.mean + share * shift)
        self.batches.assign_add(1.0)


class RewardScale(tf.Module):
    """The mean size of all non-zero rewards so far, so sparse and dense tasks look alike."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.execution = scope.execution
        self.weight = scope.variable("weight", 0.0, trainable=False)
        self.value = scope.variable("value", 1.0, trainable=False)

    def update(self, reward: tf.Tensor) -> None:
        size, weight = self.execution.mean(
            (tf.reduce_mean(tf.abs(reward)), tf.reduce_mean(tf.cast(reward != 0, tf.float32)))
        )
        # While every reward has been zero this is 0 / 0, which is ignored.
        _assign_finite(self.value, (self.value * self.weight + size) / (self.weight + weight))
        self.weight.assign_add(weight)


class Magnitude(tf.Module):
    """Divides by a moving average of mean |x|, without centring. Momentum 1 turns it off."""

    def __init__(self, scope: Scope, momentum: float) -> None:
        super().__init__()
        self.execution, self.momentum = scope.execution, momentum
        self.value = scope.variable("value", 1.0, trainable=False)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Takes in `x` and returns it normalised."""
        size = self.execution.mean(tf.reduce_mean(tf.abs(tf.stop_gradient(x))))
        _assign_finite(self.value, self.momentum * self.value + (1 - self.momentum) * size)
        return x / (self.value + 1e-8)


class Spread(tf.Module):
    """A moving average of the distance from the 5th to the 95th percentile.

    DreamerV3 starts it at zero and floors the average at 1; TD-MPC2 (`floor_first`) starts it at 1
    and floors each batch's distance.
    """

    def __init__(self, scope: Scope, *, floor_first: bool = False) -> None:
        super().__init__()
        self.execution, self.floor = scope.execution, float(floor_first)
        self.value = scope.variable("value", self.floor, trainable=False)

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        """Takes in `values` and returns the scalar to divide by."""
        values = self.execution.gather(tf.reshape(tf.stop_gradient(values), [-1]))
        low, high = tf.unstack(percentiles(values, 5, 95))
        _assign_finite(self.value, 0.99 * self.value + 0.01 * tf.maximum(self.floor, high - low))
        return tf.maximum(1.0, self.value)


def _assign_finite(variable: tf.Variable, value: tf.Tensor) -> None:
    variable.assign(tf.where(tf.math.is_finite(value), value, variable))
