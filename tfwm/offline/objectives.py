"""The offline methods' losses, as pure functions.

Low energy is good, and the data's action comes first. An advantage is Q - V.
"""

import tensorflow as tf

_LARGEST_EXPONENT = 5.0
_SMALLEST_ADVANTAGE = 1e-3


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


def quantile_loss(advantage: tf.Tensor, quantile: float) -> tf.Tensor:
    return expectile_weights(advantage, quantile) * tf.abs(advantage)


def quantile_weights(advantage: tf.Tensor, quantile: float) -> tf.Tensor:
    """As for any convex loss of the value, its slope over the advantage, both in size."""
    return expectile_weights(advantage, quantile) / _size(advantage)


def exponential_loss(advantage: tf.Tensor, sharpness: float) -> tf.Tensor:
    """Least where V is a soft maximum of Q. It goes on along its tangent before it can overflow."""
    scaled = sharpness * advantage
    capped = tf.minimum(scaled, _LARGEST_EXPONENT)
    return tf.exp(capped) * (1 + scaled - capped) - scaled


def exponential_weights(advantage: tf.Tensor, sharpness: float) -> tf.Tensor:
    """Up to a factor for each set of candidates [..., N], which keeps them from overflowing."""
    size = _size(advantage)
    scaled = sharpness * tf.where(advantage > 0, size, -size)
    shift = tf.nn.relu(tf.reduce_max(scaled, -1, keepdims=True) - _LARGEST_EXPONENT)
    return tf.abs(tf.exp(scaled - shift) - tf.exp(-shift)) / size


def bellman_target(reward: tf.Tensor, discount: tf.Tensor, next_value: tf.Tensor) -> tf.Tensor:
    """All [B]. It is a constant for the gradient."""
    return tf.stop_gradient(reward + discount * next_value)


def bellman_loss(estimates: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """The critics' `estimates` [members, B] and their `target` [B] to [B]."""
    return tf.reduce_mean(tf.square(estimates - target), 0)


def _size(advantage: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.abs(advantage), _SMALLEST_ADVANTAGE)
