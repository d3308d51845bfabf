"""Running statistics. They are float32, shared by all replicas, and ignore non-finite batches."""

import numpy as np
import tensorflow as tf

from tfwm.nn.scope import Scope
from tfwm.ops.transforms import percentiles, stray, symexp, symlog

_LINEAR_RANGE = 5.0  # Standardised values are squashed gently beyond about this many stds.
_FURTHEST = 1e6  # Stds.
_STRAY_READING, _STRAY_REWARD = 1e3, 1e6  # A rare reward may well be thousands of usual ones.
_LOPSIDED, _FINEST_UNIT = 4.0, 1 / 16


class Moments(tf.Module):
    """The mean and spread of each of `size` columns, over everything seen but stray readings."""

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

    def standardize(self, x: tf.Tensor) -> tf.Tensor:
        """`x` [..., size] in stds from the mean, with long tails squashed."""
        score = tf.clip_by_value((x - self.mean) / self.std, -_FURTHEST, _FURTHEST)
        # A column that never varied has taught the networks nothing about what a change means.
        constant = tf.sqrt(self.variance) <= 0.1 * self.std
        score = tf.where(constant & (tf.abs(score) > 0.1), 0.0, score)
        # Infinity stays an error, and does not pass for a large reading.
        return squash(score) * tf.where(tf.abs(x) < np.inf, 1.0, x)

    def restore(self, x: tf.Tensor) -> tf.Tensor:
        """The inverse of `standardize`."""
        return unsquash(x) * self.std + self.mean

    def update(self, values: tf.Tensor) -> None:
        """Takes in `values` [..., size]."""
        values = tf.reshape(values, [-1, values.shape[-1]])
        usual = _usual(values)
        values = tf.where(stray(values - usual, _STRAY_READING), usual, values)
        # From a real reading, so that the mean of a constant column is exact.
        mean = self.execution.mean(usual + tf.reduce_mean(values - usual, 0))
        variance = self.execution.mean(tf.reduce_mean(tf.square(values - mean), 0))
        share = 1 / (self.batches + 1)
        shift = mean - self.mean
        pooled = (1 - share) * (self.variance + share * tf.square(shift)) + share * variance
        finite = tf.math.is_finite(pooled)
        self.variance.assign(tf.where(finite, pooled, self.variance))
        self.mean.assign_add(tf.where(finite, share * shift, 0.0))
        self.batches.assign_add(1.0)


class RewardScale(tf.Module):
    """The mean size of all non-zero rewards so far, so sparse and dense tasks look alike."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.execution = scope.execution
        self.weight = scope.variable("weight", 0.0, trainable=False)
        self.value = scope.variable("value", 1.0, trainable=False)

    def update(self, reward: tf.Tensor) -> None:
        reward = tf.reshape(reward, [-1])
        reward = tf.where(stray_rewards(reward), 0.0, reward)
        size, weight = self.execution.mean(
            (tf.reduce_mean(tf.abs(reward)), tf.reduce_mean(tf.cast(reward != 0, tf.float32)))
        )
        # While every reward has been zero this is 0 / 0, which is ignored.
        assign_finite(self.value, (self.value * self.weight + size) / (self.weight + weight))
        self.weight.assign_add(weight)


class RewardStandard(tf.Module):
    """The median reward, and the mean distance from it of the rewards that differ from it.

    Both follow a change of units or of offset exactly, and sparse and dense tasks look alike.
    """

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.execution = scope.execution
        self.batches, self.weight, self.centre, self.deviation = (
            scope.variable(name, 0.0, trainable=False)
            for name in ("batches", "weight", "centre", "deviation")
        )
        self.gain = Mean(scope / "gain")

    @property
    def unit(self) -> tf.Tensor:
        """That distance, or less where disasters make up most of it.

        A good policy leaves them behind, and then has to tell the good rewards apart.
        """
        finer = tf.maximum(_LOPSIDED * self.gain.value, _FINEST_UNIT * self.deviation)
        return tf.where(self.gain.weight > 0, tf.minimum(finer, self.deviation), self.deviation)

    def update(self, reward: tf.Tensor, real: tf.Tensor) -> None:
        """Takes in the entries of `reward` [B, T] where `real` holds."""
        marked = tf.reshape(tf.where(real, reward, np.inf), [-1])
        ordered = tf.sort(self.execution.gather(marked))
        count = tf.reduce_sum(tf.cast(ordered < np.inf, tf.int32))
        median = tf.gather(ordered, tf.maximum(0, count - 1) // 2)
        self.batches.assign_add(tf.cast(count > 0, tf.float32))
        assign_finite(self.centre, self.centre + (median - self.centre) / self.batches)

        distance = tf.where(ordered < np.inf, tf.abs(ordered - median), 0.0)
        distance = tf.where(stray_rewards(distance), 0.0, distance)
        self.gain.update(distance, (distance > 0) & (ordered > median))
        weight = tf.reduce_mean(tf.cast(distance > 0, tf.float32))
        total = self.deviation * self.weight + tf.reduce_mean(distance)
        assign_finite(self.deviation, total / (self.weight + weight))
        self.weight.assign_add(weight)


class Mean(tf.Module):
    """The mean of every value that has counted so far. It is zero until one has."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.execution = scope.execution
        self.weight = scope.variable("weight", 0.0, trainable=False)
        self.value = scope.variable("value", 0.0, trainable=False)

    def update(self, values: tf.Tensor, counts: tf.Tensor) -> None:
        """Takes in the entries of `values` where `counts` holds."""
        parts = tf.where(counts, values - self.value, 0.0), tf.cast(counts, tf.float32)
        shift, weight = self.execution.mean(tuple(map(tf.reduce_mean, parts)))
        assign_finite(self.value, self.value + shift / (self.weight + weight))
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
        assign_finite(self.value, self.momentum * self.value + (1 - self.momentum) * size)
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
        assign_finite(self.value, 0.99 * self.value + 0.01 * tf.maximum(self.floor, high - low))
        return tf.maximum(1.0, self.value)


def squash(score: tf.Tensor) -> tf.Tensor:
    return _LINEAR_RANGE * symlog(score / _LINEAR_RANGE)


def unsquash(x: tf.Tensor) -> tf.Tensor:
    return _LINEAR_RANGE * symexp(x / _LINEAR_RANGE)


def stray_rewards(deviations: tf.Tensor) -> tf.Tensor:
    """Marks the entries, of any shape, that no statistic should take in."""
    return tf.reshape(stray(tf.reshape(deviations, [-1]), _STRAY_REWARD), deviations.shape)


def _usual(values: tf.Tensor) -> tf.Tensor:
    """[N, size] to [size]: the median of five rows that lie far apart."""
    rows = np.linspace(0, values.shape[0] - 1, 5).round().astype(np.int32)
    return tf.sort(tf.gather(values, rows), 0)[2]


def assign_finite(variable: tf.Variable, value: tf.Tensor) -> None:
    variable.assign(tf.where(tf.math.is_finite(value), value, variable))
