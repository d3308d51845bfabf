"""The arithmetic of MPPI and TD-MPC2 (Hansen, Su and Wang, 2024).

Axes: B rows, S sampled plans, E elites, H steps, A action entries.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfwm.core.rows import Array
from tfwm.ops.nests import leading_shape
from tfwm.ops.noise import Noise


def weigh_elites(
    scores: tf.Tensor, count: int, temperature: float, *, normalize: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """The indices of the `count` best of `scores` [B, S] and their weights, both [B, E].

    A score that is not finite weighs nothing. A row's weights sum to one, or to zero if it has no
    finite score. With `normalize`, the temperature acts on scores in units of the elites' std.
    """
    best, indices = tf.math.top_k(replace_non_finite(scores, -math.inf), count)
    finite = tf.cast(best > -math.inf, tf.float32)
    gap = replace_non_finite(best - best[:, :1], 0.0)
    if normalize:
        _, std = weighted_moments(gap, _shares(finite))
        gap /= tf.maximum(std[:, None], 1e-6)
    return indices, _shares(finite * tf.exp(temperature * gap))


def feasible_first(scores: tf.Tensor, excess: tf.Tensor) -> tf.Tensor:
    """`scores` [B, S] under which only plans with no `excess` [B, S] over a limit can be elites.

    In a row that has no such plan, the score is minus the excess.
    """
    feasible = (excess <= 0) & (tf.abs(scores) < math.inf)
    found = tf.reduce_any(feasible, -1, keepdims=True)
    return tf.where(found, tf.where(feasible, scores, -math.inf), -excess)


def correlate(normal: tf.Tensor, correlation: float) -> tf.Tensor:
    """White noise [..., H, A] as an AR(1) process along H, still of unit variance."""
    steps = np.arange(normal.shape[-2])
    mixing = np.tril(correlation ** np.abs(steps[:, None] - steps))
    mixing[:, 1:] *= math.sqrt(1 - correlation**2)
    series = tf.linalg.matrix_transpose(normal)
    mixed = tf.reshape(series, [-1, len(steps)]) @ tf.constant(mixing.T, tf.float32)
    return tf.linalg.matrix_transpose(tf.reshape(mixed, [-1, *series.shape[1:]]))


def weighted_moments(values: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and std [B, ...] of `values` [B, E, ...] under `weights` [B, E] that sum to one."""
    weights = weights[(..., *[None] * (values.shape.rank - 2))]
    mean = tf.reduce_sum(weights * values, 1)
    return mean, tf.sqrt(tf.reduce_sum(weights * tf.square(values - mean[:, None]), 1))


def replace_non_finite(values: tf.Tensor, replacement: float) -> tf.Tensor:
    return tf.where(tf.abs(values) < math.inf, values, replacement)


def every_plan(choices: Sequence[int], horizon: int) -> Array:
    """[S, H, A]: all sequences of actions that are made of one-hot groups of sizes `choices`."""
    groups = [np.eye(size, dtype=np.float32) for size in choices]
    actions = [np.concatenate(parts) for parts in itertools.product(*groups)]
    return np.array(list(itertools.product(actions, repeat=horizon)))


def hold_last(rows: tf.Tensor, horizon: int) -> tf.Tensor:
    """[B, T, ...] to [B, H, ...]: cut short, or filled up with the last row."""
    return tf.gather(rows, tf.minimum(tf.range(horizon), tf.shape(rows)[1] - 1), axis=1)


def simnorm(x: tf.Tensor, group: int = 8) -> tf.Tensor:
    """A float32 softmax within each run of `group` entries of the last axis."""
    simplices = tf.nn.softmax(tf.reshape(tf.cast(x, tf.float32), [-1, group]))
    return tf.reshape(simplices, [*leading_shape(x, -1), x.shape[-1]])


def random_pair(values: tf.Tensor, noise: Noise) -> tf.Tensor:
    """[N, members] to [N, 2]: two distinct members, drawn for each row."""
    members = values.shape[-1]
    if members == 2:
        return values
    return tf.gather(values, tf.math.top_k(noise.uniform(members), 2).indices, batch_dims=1)


def _shares(weights: tf.Tensor) -> tf.Tensor:
    """Normalises rows whose largest entry is one, and leaves rows of zeros alone."""
    return weights / tf.maximum(tf.reduce_sum(weights, -1, keepdims=True), 1.0)


def roughness(plans: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
    """[B, S]: the summed squared changes of `plans` [B, S, H, A], from `previous` [B, A] on."""
    first = tf.square(plans[:, :, 0] - previous[:, None])
    later = tf.square(plans[:, :, 1:] - plans[:, :, :-1])
    return tf.reduce_sum(first, -1) + tf.reduce_sum(later, [-2, -1])
