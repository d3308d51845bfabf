"""Small quadratic programs, from matrix products alone: LiteRT and ONNX cannot factor a matrix.

Axes: B problems, N variables, M limits.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.core.rows import Array
from tfwm.execution.loops import repeat
from tfwm.ops.planning import replace_non_finite

_INVERSE_STEPS, _SIGN_STEPS = 22, 16  # The first is enough for a condition number of 1e5.
_ADMM_STEPS, _PENALTY, _RELAXATION = 50, 3.0, 1.6
_TINY = 1e-30


class Limits(NamedTuple):
    """`low <= rows @ x <= high`. A breach of b costs `weight * b**2 / 2`."""

    rows: tf.Tensor  # [B, M, N]
    low: tf.Tensor  # [B, M]
    high: tf.Tensor  # [B, M]
    weight: tf.Tensor  # [B, M], infinite for a hard limit


def probes(is_varied: Array, size: float) -> Array:
    """[(1 + N)**2, N]: the steps from a point at which `derivatives` needs a function's values."""
    count = len(is_varied)
    axes = size * np.eye(1 + count, count, -1, np.float32) * is_varied
    return (axes[:, None] - axes).reshape(-1, count)


def derivatives(values: tf.Tensor, size: float) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradient [B, N, 1] and Hessian [B, N, N], from `values` at the `probes` of that `size`.

    Both are exact for a quadratic. An entry that is not finite becomes zero.
    """
    side = math.isqrt(values.shape[1])
    values = tf.reshape(values, [-1, side, side])
    ahead, behind = values[:, 1:, :1], values[:, :1, 1:]
    gradient = (ahead - tf.linalg.matrix_transpose(behind)) / (2 * size)
    half = ((ahead - values[:, 1:, 1:]) + (behind - values[:, :1, :1])) / (2 * size**2)
    hessian = half + tf.linalg.matrix_transpose(half)
    return replace_non_finite(gradient, 0.0), replace_non_finite(hessian, 0.0)


def minimize(hessian: tf.Tensor, gradient: tf.Tensor, limits: Limits) -> tf.Tensor:
    """The x [B, N] with the least `x @ hessian @ x / 2 + gradient @ x` within `limits`.

    It makes a fixed number of ADMM steps from the free minimum, so the result is exact if no limit
    is reached, and otherwise close. `hessian` [B, N, N] must be positive definite.
    """
    free, gradient = inverse(hessian), gradient[..., None]
    # With rows of length one in the hessian's metric, one penalty suits every problem.
    squares = tf.reduce_sum(limits.rows @ free * limits.rows, -1, keepdims=True) + _TINY
    rows, low, high = (
        x / tf.sqrt(squares) for x in (limits.rows, limits.low[..., None], limits.high[..., None])
    )
    firmness = 1 / (1 + _PENALTY / (limits.weight[..., None] * squares + _TINY))
    columns = _PENALTY * tf.linalg.matrix_transpose(rows)
    system = inverse(hessian + columns @ rows)
    gain, shift = system @ columns, -system @ gradient
    to_rows, row_shift = rows @ gain, rows @ shift

    def project(values: tf.Tensor) -> tf.Tensor:
        return values + firmness * (tf.minimum(tf.maximum(values, low), high) - values)

    def step(_: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        inside = project(values)
        return values + _RELAXATION * (to_rows @ (2 * inside - values) + row_shift - inside)

    values = repeat(step, project(rows @ (-free @ gradient)), _ADMM_STEPS)
    return tf.squeeze(gain @ (2 * project(values) - values) + shift, -1)


def inverse(matrix: tf.Tensor) -> tf.Tensor:
    """Of a positive definite [B, N, N], by the Newton-Schulz iteration."""
    scaled, scale = _equilibrated(matrix)
    twice = 2 * tf.eye(matrix.shape[-1])
    return repeat(lambda _, x: x @ (twice - scaled @ x), twice - scaled, _INVERSE_STEPS) / scale


def convexified(matrix: tf.Tensor) -> tf.Tensor:
    """A symmetric [B, N, N], with any negative curvature turned positive."""
    scaled, scale = _equilibrated(matrix)
    sign = repeat(lambda _, x: 1.5 * x - 0.5 * x @ x @ x, scaled, _SIGN_STEPS)
    return scaled @ sign * scale


def _equilibrated(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A symmetric `matrix` with its eigenvalues brought within [-1, 1], and what divided it."""
    roots = tf.sqrt(tf.reduce_sum(tf.abs(matrix), -1) + _TINY)
    scale = roots[:, :, None] * roots[:, None]
    return matrix / scale, scale
