"""The objectives of the Dreamer family, as pure functions. Time comes first in a rollout."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

_FINEST_ERROR = 0.002  # As a share of an entry's variance.
_LEAST_TRUST = 0.03


def dynamics_gain(returns: tf.Tensor, weights: tf.Tensor, *, from_start: bool) -> tf.Tensor:
    """What an actor maximises through the model's gradients. Both tensors are [H, N].

    Args:
        returns: Lambda returns.
        weights: The discounted chance of reaching each move.
        from_start: Whether only the first return is differentiated. A later one includes what an
            earlier action gained but not what it cost, so the actor would overpay for gains.
    """
    return tf.reduce_mean((weights * returns)[: 1 if from_start else None])


def reinforce_gain(
    returns: tf.Tensor, values: tf.Tensor, log_prob: tf.Tensor, weights: tf.Tensor
) -> tf.Tensor:
    """Likewise by REINFORCE, with `values` as the baseline. Only `log_prob` gets a gradient."""
    return tf.reduce_mean(weights * log_prob * tf.stop_gradient(returns - values))


def squared_change(action: tf.Tensor) -> tf.Tensor:
    """[H, N, A] to [H, N]: how far each action lies from the one before. Zero for the first."""
    return tf.pad(tf.reduce_sum(tf.square(action[1:] - action[:-1]), -1), [[1, 0], [0, 0]])


def balanced_kl(
    distribution: Callable[[Any], tfd.Distribution], posterior: tf.Tensor, prior: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """KL(posterior || prior) twice: once to train the prior, and once the posterior."""
    dynamics = tfd.kl_divergence(distribution(tf.stop_gradient(posterior)), distribution(prior))
    representation = tfd.kl_divergence(
        distribution(posterior), distribution(tf.stop_gradient(prior))
    )
    return dynamics, representation


def prediction_errors(
    vector: tf.Tensor, predicted: tf.Tensor, known: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The summed squared errors [2, D] of `predicted`, and of repeating the last reading.

    Args:
        vector: [B, T, D], and `predicted` likewise, from the step before.
        known: [B, T - 2], whether each of rows 2 and later counts. Also returns how many do.
    """
    weight = tf.cast(known, tf.float32)[..., None]
    guesses = tf.stack([tf.stop_gradient(predicted[:, 2:]), vector[:, 1:-1]])
    return tf.reduce_sum(weight * tf.square(guesses - vector[:, 2:]), [1, 2]), tf.reduce_sum(weight)


def precision(errors: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """[D]: the inverse of each entry's smaller `prediction_errors`.

    So weighed, every entry is worth the same number of nats to the posterior. One that is noise
    counts little, and one that can be predicted is modelled as finely as that allows.
    """
    return 1 / ((tf.reduce_min(errors, 0) + 1) / (count + 1) + _FINEST_ERROR)


def join_move(left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor) -> tf.Tensor:
    """[..., 2 * F + A]: an action between the features of the states on both sides of it."""
    return tf.concat([left, tf.cast(action, reached.dtype), reached], -1)


def window_moves(
    features: tf.Tensor, action: tf.Tensor, is_first: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `join_move` that led to each row of windows [B, T], and whether the window holds it."""
    left = tf.pad(features[:, :-1], [[0, 0], [1, 0], [0, 0]])
    return join_move(left, action, features), ~is_first & (tf.range(is_first.shape[1]) > 0)


def reward_moments(predicted: tf.Tensor, reward: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """[4]: the means of 1, the reward, its square and the squared error, where `counts` holds."""
    parts = tf.ones_like(reward), reward, tf.square(reward), tf.square(predicted - reward)
    return tf.stack([tf.reduce_mean(tf.where(counts, part, 0.0)) for part in parts])


def reward_trust(moments: tf.Tensor) -> tf.Tensor:
    """From `reward_moments`: near 1 if the rewards are predicted well, and else near 0.

    It is a power of the explained share of their variance, or each reward learned by heart would
    speed the learning of the next. The floor lets a reward that needs a memory begin to shape one.
    """
    count, total, squares, errors = tf.unstack(moments)
    variation = squares - tf.math.divide_no_nan(tf.square(total), count)
    explained = tf.where(errors < variation, 1 - errors / variation, 0.0)
    return tf.maximum(explained**4, _LEAST_TRUST)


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
