"""A linear (ARX) model that is solved in closed form from running moments, with no gradient."""

import numpy as np
import tensorflow as tf

from tfwm.nn.normalizers import assign_finite
from tfwm.nn.scope import Scope

_FORGETTING = 0.998  # Per batch, so that the fit follows a replay and its normalisers.
_RIDGE, _DISTANCE_RIDGE = 1e-5, 1e-3  # On standardised regressors.
_SMALLEST_STD = 1e-3
_SOLVE_EVERY = 16
_LEAST_FEEDBACK = 0.03  # Of an action's variance, beyond what chance explains.


class RunningARX(tf.Module):
    """Predicts the readings' change from `readings` [N, (1 + L) D] and `actions` [N, (1 + K) A].

    Both have the newest first. It also knows where that newest pair has been.

    Attributes:
        change_rms: [D], of the readings' last change. It is empty if L is zero.
        residual_std: [D], of what the fit leaves.
    """

    def __init__(self, scope: Scope, readings: tuple[int, int], actions: tuple[int, int]) -> None:
        super().__init__()
        (lags, size), (action_lags, action) = readings, actions
        self.execution, self.size, self.action_size = scope.execution, size, action
        self.located = size + action
        self.past_actions, self.change_size = action_lags * action, size if lags else 0
        self.inputs = inputs = self.past_actions + lags * size + self.located

        def variable(name: str, value: object) -> tf.Variable:
            return scope.variable(name, value, trainable=False)

        self.batches, self.weight = variable("batches", 0.0), variable("weight", 0.0)
        self.mean = variable("mean", np.zeros(inputs + size))
        self.covariance = variable("covariance", np.zeros([inputs + size] * 2))
        self.kernel = variable("kernel", np.zeros([inputs, size]))
        self.change_rms = variable("change_rms", np.ones(self.change_size))
        self.residual_std = variable("residual_std", np.ones(size))
        self.whitening = variable("whitening", np.eye(self.located))
        self.feedback, self.log_reach = variable("feedback", 0.0), variable("log_reach", 0.0)

    def __call__(self, readings: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        # In float32, since large weights of opposite signs cancel here.
        centred = self._regressors(readings, actions) - self.mean[: self.inputs]
        return centred @ self.kernel + self.mean[self.inputs :]

    def distance(self, reading: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[N]: the Mahalanobis distance from the data, where 1 is a usual batch's farthest row."""
        return self._mahalanobis(reading, action) * tf.exp(-self.log_reach)

    def is_closed_loop(self, rows: tf.Tensor) -> tf.Tensor:
        """Whether readings help to predict an action in data of that many `rows` (Granger)."""
        by_chance = (self.inputs - self.past_actions - self.action_size) / rows
        return self.feedback - 2 * by_chance > _LEAST_FEEDBACK

    def update(
        self, readings: tf.Tensor, actions: tf.Tensor, reached: tf.Tensor, weights: tf.Tensor
    ) -> None:
        """Takes in moves with `weights` [N]. A batch that is not finite changes nothing."""
        average, newest = self.execution.mean, readings[:, : self.size]
        rows = tf.concat([self._regressors(readings, actions), reached - newest], -1)
        weight = average(tf.reduce_mean(weights)) + 1e-12
        shares = weights[:, None] / (weight * weights.shape[0])
        mean = average(tf.reduce_sum(shares * rows, 0))
        centred = (rows - mean) * tf.sqrt(shares)
        covariance = average(tf.matmul(centred, centred, transpose_a=True))

        total = _FORGETTING * self.weight + weight
        share, shift = weight / total, mean - self.mean
        pooled = (1 - share) * (self.covariance + share * shift[:, None] * shift)
        pooled += share * covariance
        finite = tf.math.is_finite(tf.reduce_sum(pooled))
        self.covariance.assign(tf.where(finite, pooled, self.covariance))
        self.mean.assign_add(tf.where(finite, share * shift, 0.0))
        assign_finite(self.weight, total)
        self.batches.assign_add(1.0)

        solved = self.kernel, self.change_rms, self.residual_std, self.whitening, self.feedback
        is_due = (self.batches < _SOLVE_EVERY) | (self.batches % _SOLVE_EVERY == 0)
        # While the rows are few, they are shrunk as by a prior of one row's weight.
        ridge = _RIDGE + 1 / (self.weight * weights.shape[0] * self.execution.replicas + 1)
        moments = tf.identity(self.mean), tf.identity(self.covariance)
        before = list(map(tf.identity, solved))
        values = tf.cond(is_due, lambda: self._solve(*moments, ridge), lambda: before)
        for variable, value in zip(solved, values, strict=True):
            assign_finite(variable, value)

        distances = self._mahalanobis(newest, actions[:, : self.action_size])
        distances = tf.where(weights > 0, distances, 0.0)
        step = tf.math.log(tf.reduce_max(self.execution.gather(distances))) - self.log_reach
        assign_finite(self.log_reach, self.log_reach + tf.maximum(share, 0.02) * step)

    def _regressors(self, readings: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """[N, P]: earlier actions, readings, the action. Lags are differences: less collinear."""
        size, width = self.size, self.action_size
        action, earlier = actions[:, :width], actions[:, width:]
        changes = [x[:, :-n] - x[:, n:] for x, n in ((earlier, width), (readings, size))]
        return tf.concat([earlier[:, :width], *changes, readings[:, :size], action], -1)

    def _mahalanobis(self, reading: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        centre = self.mean[self.inputs - self.located : self.inputs]
        whitened = (tf.concat([reading, action], -1) - centre) @ self.whitening
        return tf.sqrt(tf.reduce_sum(tf.square(whitened), -1) + 1e-12)

    def _solve(self, mean: tf.Tensor, covariance: tf.Tensor, ridge: tf.Tensor) -> list[tf.Tensor]:
        count, located, past = self.inputs, self.located, self.past_actions
        covariance, ridge = tf.cast(covariance, tf.float64), tf.cast(ridge, tf.float64)
        variance = tf.linalg.diag_part(covariance)
        std = tf.maximum(tf.sqrt(variance[:count]), _SMALLEST_STD)[:, None]
        correlation = covariance[:count, :count] / std / tf.transpose(std)
        cross, identity = covariance[:count, count:] / std, tf.eye(count, dtype=tf.float64)
        factor = tf.linalg.cholesky(correlation + ridge * identity)
        kernel = tf.linalg.cholesky_solve(factor, cross)
        unexplained = tf.nn.relu(variance[count:] - tf.reduce_sum(kernel * cross, 0))

        # A row of the factor splits a regressor's variance among those before it, in their order.
        beyond_past = tf.square(factor[-self.action_size :, past:])
        by_readings = tf.reduce_sum(beyond_past[:, : -self.action_size], 1)
        feedback = tf.reduce_max(by_readings / tf.reduce_sum(beyond_past, 1))

        root = tf.linalg.cholesky((correlation + _DISTANCE_RIDGE * identity)[-located:, -located:])
        inverse = tf.linalg.triangular_solve(root, identity[:located, :located])
        whitening = tf.transpose(inverse) / std[-located:]
        changes = slice(past, past + self.change_size)
        drift = tf.cast(mean[changes], tf.float64)
        stds = tf.sqrt(std[changes, 0] ** 2 + drift**2), tf.sqrt(unexplained) + _SMALLEST_STD
        return [tf.cast(x, tf.float32) for x in (kernel / std, *stds, whitening, feedback)]
