"""The losses of an energy model. Low energy is good, and the data's action comes first."""

import tensorflow as tf


def info_nce(energies: tf.Tensor) -> tf.Tensor:
    """[B, 1 + M] to [B]: the cross-entropy of telling the data from M counter-examples."""
    return energies[:, 0] + tf.reduce_logsumexp(-energies, 1)


def gradient_penalty(slopes: tf.Tensor) -> tf.Tensor:
    """[B, N, D] to [B]: how far the energy's steepest slope at each action exceeds 1, squared."""
    excess = tf.nn.relu(tf.reduce_max(tf.abs(slopes), -1) - 1)
    return tf.reduce_mean(tf.square(excess), 1)
