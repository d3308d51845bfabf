"""Matrix products whose gradients take XLA's fast kernels on a CPU.

XLA folds a transposition into the product beside it. If that moves the left operand's rows, as in
every weight's gradient, a bfloat16 product falls back on a slower float32 kernel. If it moves the
right operand, that one is rearranged first, which for a few rows costs more than the product.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfwm.ops.gradients import custom_gradient

FEW_ROWS, MANY_ROWS = 32, 128


def product(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`x` [N, I] or [M, N, I] times `kernel` [I, O] or [M, I, O]."""
    gains = x.dtype == tf.bfloat16 or x.shape.rank < kernel.shape.rank
    return _product(x, kernel) if gains and (x.shape[-2] or 0) >= MANY_ROWS else x @ kernel


@custom_gradient
def thin_product(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """`x` [N, I] of few rows times `kernel` [I, O]. Its gradient leaves the kernel as it lies."""

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # The two signs cancel, and keep XLA from swapping the operands back.
        to_x = tf.transpose(-tf.matmul(kernel, -upstream, transpose_b=True))
        return to_x, tf.matmul(x, upstream, transpose_a=True)

    return x @ kernel, gradient


def fence(result: tf.Tensor) -> tf.Tensor:
    """A product's `result` behind an operation that stops XLA's fusion. +inf becomes NaN.

    Fused with a reduction that follows, a product runs on one core, and slowly even there.
    """
    return tf.where(result < math.inf, result, math.nan)


def transposed(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """`x` with its axes in that order, in float32. The cast back keeps it out of a product."""
    return tf.transpose(tf.cast(x, tf.float32), axes)


def side_by_side(x: tf.Tensor) -> tf.Tensor:
    """[M, N, size] to [N, M * size]."""
    # XLA would fuse a transposition with its neighbours, into a loop that it cannot vectorise.
    return tf.concat(tf.unstack(x), -1)


@custom_gradient
def _product(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    shared = x.shape.rank < kernel.shape.rank

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Members that share their input act as one wide layer.
        wide = map(side_by_side, (upstream, kernel)) if shared else (upstream, kernel)
        flipped = fence(tf.linalg.matrix_transpose(x))
        return tf.matmul(*wide, transpose_b=True), flipped @ upstream

    return x @ kernel, gradient
