"""A ridge regression that is solved in closed form from running moments, and needs no gradient."""

import numpy as np
import tensorflow as tf

from tfwm.nn.normalizers import assign_finite
from tfwm.nn.scope import Scope

_FORGETTING = 0.998  # Per batch, so that the fit follows a replay and its normalisers.
_RIDGE, _DISTANCE_RIDGE = 1e-5, 1e-3  # On standardised inputs.
_SMALLEST_STD = 1e-3
_SOLVE_EVERY = 16


class RunningRegression(tf.Module):
    """Inputs [N, P] to targets [N, D]. It also knows where its first `located` inputs have been.

    Attributes:
        input_std: [P].
        residual_std: [D], of what the fit leaves.
    """

    def __init__(self, scope: Scope, inputs: int, targets: int, located: int) -> None:
        super().__init__()
        self.execution, self.inputs, self.located = scope.execution, inputs, located

        def variable(name: str, value: object) -> tf.Variable:
            return scope.variable(name, value, trainable=False)

        self.batches, self.weight = variable("batches", 0.0), variable("weight", 0.0)
        self.mean = variable("mean", np.zeros(inputs + targets))
        self.covariance = variable("covariance", np.zeros([inputs + targets] * 2))
        self.kernel = variable("kernel", np.zeros([inputs, targets]))
        self.input_std = variable("input_std", np.ones(inputs))
        self.residual_std = variable("residual_std", np.ones(targets))
        self.whitening = variable("whitening", np.eye(located))
        self.log_reach = variable("log_reach", 0.0)

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        # In float32, since large weights of opposite signs cancel here.
        return (inputs - self.mean[: self.inputs]) @ self.kernel + self.mean[self.inputs :]

    def distance(self, inputs: tf.Tensor) -> tf.Tensor:
        """[N]: the Mahalanobis distance from the data, where 1 is a usual batch's farthest row."""
        return self._mahalanobis(inputs) * tf.exp(-self.log_reach)

    def update(self, inputs: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor) -> None:
        """Takes in rows with `weights` [N]. A batch that is not finite changes nothing."""
        average, rows = self.execution.mean, tf.concat([inputs, targets], -1)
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

        solved = self.kernel, self.input_std, self.residual_std, self.whitening
        is_due = (self.batches < _SOLVE_EVERY) | (self.batches % _SOLVE_EVERY == 0)
        # While the rows are few, they are shrunk as by a prior of one row's weight.
        ridge = _RIDGE + 1 / (self.weight * weights.shape[0] * self.execution.replicas + 1)
        moments, before = tf.identity(self.covariance), list(map(tf.identity, solved))
        values = tf.cond(is_due, lambda: self._solve(moments, ridge), lambda: before)
        for variable, value in zip(solved, values, strict=True):
            assign_finite(variable, value)

        distances = self.execution.gather(tf.where(weights > 0, self._mahalanobis(inputs), 0.0))
        step = tf.math.log(tf.reduce_max(distances)) - self.log_reach
        assign_finite(self.log_reach, self.log_reach + tf.maximum(share, 0.02) * step)

    def _mahalanobis(self, inputs: tf.Tensor) -> tf.Tensor:
        whitened = (inputs[:, : self.located] - self.mean[: self.located]) @ self.whitening
        return tf.sqrt(tf.reduce_sum(tf.square(whitened), -1) + 1e-12)

    def _solve(self, covariance: tf.Tensor, ridge: tf.Tensor) -> list[tf.Tensor]:
        count, located = self.inputs, self.located
        covariance, ridge = tf.cast(covariance, tf.float64), tf.cast(ridge, tf.float64)
        variance = tf.linalg.diag_part(covariance)
        std = tf.maximum(tf.sqrt(variance[:count]), _SMALLEST_STD)[:, None]
        correlation = covariance[:count, :count] / std / tf.transpose(std)
        cross, identity = covariance[:count, count:] / std, tf.eye(count, dtype=tf.float64)
        kernel = tf.linalg.cholesky_solve(tf.linalg.cholesky(correlation + ridge * identity), cross)
        unexplained = tf.nn.relu(variance[count:] - tf.reduce_sum(kernel * cross, 0))

        root = tf.linalg.cholesky((correlation + _DISTANCE_RIDGE * identity)[:located, :located])
        inverse = tf.linalg.triangular_solve(root, identity[:located, :located])
        whitening = tf.transpose(inverse) / std[:located]
        values = kernel / std, std[:, 0], tf.sqrt(unexplained) + _SMALLEST_STD, whitening
        return [tf.cast(value, tf.float32) for value in values]
