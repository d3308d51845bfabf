"""A linear (ARX) model that is solved in closed form from running moments, with no gradient."""

import numpy as np
import tensorflow as tf

from tfwm.nn.normalizers import assign_finite
from tfwm.nn.scope import Scope

_FORGETTING = 0.998  # Per batch, so that the fit follows a replay and its normalisers.
_RIDGE, _DISTANCE_RIDGE = 1e-5, 1e-3  # On standardised regressors.
_SMALLEST_STD = 1e-3
_SOLVE_EVERY = 16
_EXCESS_WEIGHT = 4.0  # A quarter of a std beyond the data's range is novel by itself.
_RESOLUTION = 0.05  # Of a change's variance. Lags seem to explain some while normalisers move.
_LEAST_FEEDBACK = 0.03  # Of an action's variance, beyond what chance explains.


class RunningARX(tf.Module):
    """Predicts the readings' change from `readings` [N, (1 + L) D] and `actions` [N, (1 + K) A].

    Both have the newest first. It also knows where that newest pair has been.

    Args:
        is_measured: bool [A], the entries of an action that hold a disturbance.

    Attributes:
        change_rms: [D], of the readings' last change. It is empty if L is zero.
        residual_std: [D], of what the fit leaves.
        lag_shares: [1 + K], how much of a reading's error would be owed to leaving out all of the
            past, and then each earlier action with all before it. It is near one in a dead time.
    """

    def __init__(
        self, scope: Scope, size: int, is_measured: np.ndarray, lags: int, action_lags: int
    ) -> None:
        super().__init__()
        action = len(is_measured)
        # A controller may go beyond the log's actions, and only pays by their distance.
        self.has_range = np.r_[np.ones(size), is_measured].astype(np.float32)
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
        self.lag_shares = variable("lag_shares", np.ones(1 + action_lags))
        self.whitening = variable("whitening", np.eye(self.located))
        self.extremes = variable("extremes", np.zeros(2 * self.located))  # Of x, and of -x.
        self.feedback, self.log_reach = variable("feedback", 0.0), variable("log_reach", 0.0)

    def __call__(self, readings: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        # In float32, since large weights of opposite signs cancel here.
        centred = self._regressors(readings, actions) - self.mean[: self.inputs]
        return centred @ self.kernel + self.mean[self.inputs :]

    def distance(self, reading: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[N]: the Mahalanobis distance from the data, where 1 is a usual batch's farthest row.

        A few transients make that yardstick long, so leaving the data's range adds to it.
        """
        beyond = (_both_signs(reading, action) - self.extremes) * np.tile(self.has_range, 2)
        excess = tf.nn.relu(tf.reduce_max(beyond, -1))
        usual = self._mahalanobis(reading, action) * tf.exp(-self.log_reach)
        return tf.sqrt(tf.square(usual) + _EXCESS_WEIGHT * excess)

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

        solved = [self.kernel, self.change_rms, self.residual_std, self.whitening]
        solved += [self.feedback, self.lag_shares]
        is_due = (self.batches < _SOLVE_EVERY) | (self.batches % _SOLVE_EVERY == 0)
        # While the rows are few, they are shrunk as by a prior of one row's weight.
        ridge = _RIDGE + 1 / (self.weight * weights.shape[0] * self.execution.replicas + 1)
        moments = tf.identity(self.mean), tf.identity(self.covariance)
        before = list(map(tf.identity, solved))
        values = tf.cond(is_due, lambda: self._solve(*moments, ridge), lambda: before)
        for variable, value in zip(solved, values, strict=True):
            assign_finite(variable, value)

        self._update_reach(newest, actions[:, : self.action_size], weights > 0, share)

    def _update_reach(
        self, reading: tf.Tensor, action: tf.Tensor, counts: tf.Tensor, share: tf.Tensor
    ) -> None:
        sizes = tf.concat(
            [self._mahalanobis(reading, action)[:, None], _both_signs(reading, action)], 1
        )
        largest = tf.reduce_max(self.execution.gather(tf.where(counts[:, None], sizes, -np.inf)), 0)
        step = tf.math.log(largest[0]) - self.log_reach
        assign_finite(self.log_reach, self.log_reach + tf.maximum(share, 0.02) * step)
        faded = largest[1:] + _FORGETTING * tf.nn.relu(self.extremes - largest[1:])
        assign_finite(self.extremes, faded)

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

        # With the past last, each part of it explains only what nothing newer does.
        order = np.r_[count - located : count, past : count - located, :past]
        ordered = tf.gather(tf.gather(correlation + ridge * identity, order), order, axis=1)
        parts = (
            tf.linalg.triangular_solve(tf.linalg.cholesky(ordered), tf.gather(cross, order)) ** 2
        )
        by_lag = tf.reduce_sum(tf.reshape(parts[-past:], [-1, self.action_size, self.size]), 1)
        by_changes = tf.reduce_sum(parts[located:-past], 0, keepdims=True)
        owed = tf.cumsum(tf.concat([by_changes, by_lag], 0), reverse=True)
        anyway = unexplained + _RESOLUTION * variance[count:] + _SMALLEST_STD**2
        lag_shares = tf.reduce_max(owed / (owed + anyway), 1)

        root = tf.linalg.cholesky((correlation + _DISTANCE_RIDGE * identity)[-located:, -located:])
        inverse = tf.linalg.triangular_solve(root, identity[:located, :located])
        whitening = tf.transpose(inverse) / std[-located:]
        changes = slice(past, past + self.change_size)
        drift = tf.cast(mean[changes], tf.float64)
        stds = tf.sqrt(std[changes, 0] ** 2 + drift**2), tf.sqrt(unexplained) + _SMALLEST_STD
        solved = kernel / std, *stds, whitening, feedback, lag_shares
        return [tf.cast(x, tf.float32) for x in solved]


def _both_signs(reading: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    return tf.concat([reading, action, -reading, -action], -1)
