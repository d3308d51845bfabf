"""Expectile regression, as in implicit Q-learning. An advantage is Q - V."""

import tensorflow as tf


def expectile_weights(advantage: tf.Tensor, expectile: float) -> tf.Tensor:
    """Weighs the loss. Resampling the data's actions by it gives the policy whose value V is."""
    return tf.where(advantage > 0, expectile, 1 - expectile)


def expectile_loss(advantage: tf.Tensor, expectile: float) -> tf.Tensor:
    return expectile_weights(advantage, expectile) * tf.square(advantage)
