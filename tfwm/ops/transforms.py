"""Elementwise transforms and small statistics."""

import functools
import math

import tensorflow as tf

_FEW_CLASSES = 8


def symlog(x: tf.Tensor) -> tf.Tensor:
    # With tf.sign and tf.abs there would be no gradient at zero, where a plant at rest is.
    sign = tf.where(x < 0, -tf.ones_like(x), tf.ones_like(x))
    return sign * tf.math.log1p(sign * x)


def symexp(x: tf.Tensor) -> tf.Tensor:
    # Two branches, because sign(x) * expm1(|x|) has no gradient at zero, where heads start.
    return tf.where(x >= 0, tf.math.expm1(x), -tf.math.expm1(-x))


def mish(x: tf.Tensor) -> tf.Tensor:
    """x * tanh(softplus(x)), with one exponential in place of three transcendental functions."""
    power = tf.exp(tf.minimum(x, 5.0 if x.dtype == tf.float16 else 20.0))
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


def softmax(logits: tf.Tensor) -> tf.Tensor:
    """Over the last axis. A short one is written out, since XLA reduces it a row at a time."""
    if logits.shape[-1] > _FEW_CLASSES:
        return tf.nn.softmax(logits)
    top = functools.reduce(tf.maximum, tf.unstack(tf.stop_gradient(logits), axis=-1))
    odds = tf.exp(logits - top[..., None])
    return odds * (1 / functools.reduce(tf.add, tf.unstack(odds, axis=-1)))[..., None]


def straight_through(value: tf.Tensor, surrogate: tf.Tensor) -> tf.Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return tf.stop_gradient(value) + (surrogate - tf.stop_gradient(surrogate))


def orthogonalize(matrices: tf.Tensor, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """[..., M, N] with the same singular vectors, and all but tiny singular values near 1.

    Five steps of Muon's Newton-Schulz iteration, with products in `dtype`.
    """
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = tf.cast(tf.math.l2_normalize(matrices, [-2, -1], 1e-30), dtype)
    for _ in range(5):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        gain = 2.0315 * (gram @ gram) - 4.775 * gram
        x = 3.4445 * x + (x @ gain if tall else gain @ x)
    return tf.cast(x, tf.float32)


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The mean over all entries, with those outside the boolean `mask` counted as zero.

    Dividing by the mask's own count would make replicas disagree with a single device.
    """
    return tf.reduce_mean(tf.where(mask, values, 0.0))


def percentiles(values: tf.Tensor, *percents: float) -> tf.Tensor:
    """[len(percents)], linearly interpolated over all entries of `values`."""
    ordered = tf.sort(tf.reshape(values, [-1]))
    last = ordered.shape[0] - 1
    results = []
    for percent in percents:
        below, share = divmod(last * percent / 100, 1)
        low, high = ordered[int(below)], ordered[min(int(below) + 1, last)]
        results.append(low + share * (high - low))
    return tf.stack(results)


def stray(deviations: tf.Tensor, ratio: float) -> tf.Tensor:
    """Marks the few `deviations` [N, ...] that are over `ratio` times their column's usual size.

    That size is the geometric mean of those that are not zero, which a stray barely moves. Where
    more than a twentieth of a column is that large, it is how the column behaves. A size that
    float32 could not square is far from any other, even in a column that is otherwise constant.
    """
    moved = tf.cast(deviations != 0, tf.float32)
    logs = moved * tf.math.log(tf.clip_by_value(tf.abs(deviations), 1e-30, 1e38))
    usual = tf.reduce_sum(logs, 0) / tf.maximum(1.0, tf.reduce_sum(moved, 0))
    far = (moved > 0) & (logs > tf.minimum(usual + math.log(ratio), math.log(1e18)))
    return far & (tf.reduce_sum(tf.cast(far, tf.float32), 0) <= max(3, deviations.shape[0] / 20))
