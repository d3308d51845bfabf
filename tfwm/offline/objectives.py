"""The offline methods' losses, as pure functions.

Low energy is good, and the data's action comes first. An advantage is Q - V.
"""

import tensorflow as tf


def info_nce(energies: tf.Tensor) -> tf.Tensor:
    """[B, 1 + M] to [B]: the cross-entropy of telling the data from M counter-examples."""
    return energies[:, 0] + tf.reduce_logsumexp(-energies, 1)


def gradient_penalty(gradients: tf.Tensor) -> tf.Tensor:
    """[B, N, D] to [B]: how far each action's largest partial derivative exceeds 1, squared."""
    excess = tf.nn.relu(tf.reduce_max(tf.abs(gradients), -1) - 1)
    return tf.reduce_mean(tf.square(excess), 1)


def expectile_weights(advantage: tf.Tensor, expectile: float) -> tf.Tensor:
    """Weighs the loss. Resampling the data's actions by it gives the policy whose value V is."""
    return tf.where(advantage > 0, expectile, 1 - expectile)


def expectile_loss(advantage: tf.Tensor, expectile: float) -> tf.Tensor:
    return expectile_weights(advantage, expectile) * tf.square(advantage)
