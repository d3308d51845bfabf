import numpy as np
import tensorflow as tf

from tfwm.nn.distributions import TwoHot


def two_hot_weights(values, bins, limit, raw):
    """What each value puts on each bin, read from the gradient, which is that less the softmax."""
    logits = tf.zeros([len(values), bins])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        likelihood = TwoHot(logits, limit, raw=raw).log_prob(values)
    weights = tape.gradient(likelihood, logits).numpy() + 1 / bins
    return np.where(weights > 1e-6, weights, 0)
