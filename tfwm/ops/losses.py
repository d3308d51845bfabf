"""Objectives that are pure functions of their inputs."""

import tensorflow as tf


def squared_error(prediction: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """[N, ...] to [N], summed over everything else."""
    error = tf.square(prediction - target)
    return tf.reduce_sum(tf.reshape(error, [error.shape[0], -1]), -1)


def barlow_twins(x: tf.Tensor, y: tf.Tensor, off_diagonal: float = 5e-4) -> tf.Tensor:
    """How far the correlation of the columns of `x` and `y`, both [N, D], is from the identity."""
    rows = x.shape[0]

    def standardize(values: tf.Tensor) -> tf.Tensor:
        centred = values - tf.reduce_mean(values, 0)
        return centred * tf.math.rsqrt(tf.reduce_sum(tf.square(centred), 0) / (rows - 1) + 1e-16)

    correlation = tf.matmul(standardize(x), standardize(y), transpose_a=True) / rows
    diagonal = tf.linalg.diag_part(correlation)
    elsewhere = tf.reduce_sum(tf.square(correlation)) - tf.reduce_sum(tf.square(diagonal))
    return tf.reduce_sum(tf.square(diagonal - 1)) + off_diagonal * elsewhere


def disagreement(predictions: tf.Tensor) -> tf.Tensor:
    """[members, N, D] to [N]: the population std over members, averaged over entries."""
    deviation = predictions - tf.reduce_mean(predictions, 0)
    return tf.reduce_mean(tf.sqrt(tf.reduce_mean(tf.square(deviation), 0) + 1e-8), -1)
