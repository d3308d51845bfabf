"""Searches for actions of low energy, within [-1, 1]. Each row has N candidates of D entries."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfwm.config.schema import IBCConfig
from tfwm.core.rows import Array
from tfwm.execution.loops import repeat
from tfwm.offline.action_chunks import pick
from tfwm.ops.noise import Noise

Energy: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
"""Candidates [B, N, D] to their energies [B, N]."""

_FIRST_SPREAD = 0.33
_LAST_RATE = 1e-5


def candidate_counts(config: IBCConfig, counter_examples: int, samples: int) -> tuple[int, int]:
    """Those that `config` sets, and these where it says `auto`."""
    return (
        counter_examples if config.counter_examples == "auto" else config.counter_examples,
        samples if config.samples == "auto" else config.samples,
    )


def uniform(noise: Noise, count: int, size: int) -> tf.Tensor:
    """[B, count, size]."""
    return 2 * noise.uniform(count, size) - 1


def clip(candidates: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(candidates, -1, 1)


def choose(energy: Energy, candidates: tf.Tensor, noise: Noise, *, sample: bool) -> tf.Tensor:
    """[B, D]: the candidate of lowest energy, or a draw from softmax(-energy)."""
    logits = -energy(candidates)
    index = noise.choice(tf.nn.softmax(logits)) if sample else tf.argmax(logits, 1, tf.int32)
    return pick(candidates, index)


def derivative_free(
    energy: Energy,
    candidates: tf.Tensor,
    rounds: int,
    noise: Noise,
    project: Callable[[tf.Tensor], tf.Tensor] = clip,
) -> tf.Tensor:
    """Resamples and shakes the candidates, less each time. The last round is left to `choose`."""

    def step(index: tf.Tensor, loop: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        (candidates, spread), draws = loop, noise.split(index)
        survivors = pick(candidates, resample(tf.nn.softmax(-energy(candidates)), draws))
        shake = draws.split("shake").normal(*candidates.shape[1:])
        return project(survivors + spread * shake), spread / 2

    return repeat(step, (candidates, tf.constant(_FIRST_SPREAD)), rounds - 1)[0]


def resample(probabilities: tf.Tensor, noise: Noise) -> tf.Tensor:
    """[B, N] indices, drawn with replacement by `probabilities` [B, N].

    It bisects the cumulative sum itself: `tf.searchsorted` is quadratic under XLA, and LiteRT
    lacks it.
    """
    count = probabilities.shape[1]
    below = tf.cumsum(probabilities, 1, exclusive=True)
    draws = noise.uniform(count)

    def halve(_: tf.Tensor, bounds: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = bounds
        middle = tf.bitwise.right_shift(low + high, 1)
        passed = pick(below, middle) <= draws
        return tf.where(passed, middle, low), tf.where(passed, high, middle)

    first = tf.zeros_like(draws, tf.int32)
    return repeat(halve, (first, first + count), (count - 1).bit_length())[0]


def langevin_rates(first: float, steps: int) -> Array:
    """[steps], falling along a parabola."""
    return (first - _LAST_RATE) * np.linspace(1, 0, steps) ** 2 + _LAST_RATE


def langevin(
    energy: Energy, candidates: tf.Tensor, rates: Array, noise: Noise, *, std: float, limit: float
) -> tf.Tensor:
    """Noisy gradient descent, one step at each of `rates`, moving at most `limit` per entry.

    As in the paper's code, the noise scales with the rate and not with its root, so the chains
    settle in minima instead of sampling exp(-energy).
    """

    def step(index: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        _, gradients = with_gradients(energy, candidates)
        shake = noise.split(index).normal(*candidates.shape[1:])
        move = tf.gather(tf.constant(rates, tf.float32), index) * (0.5 * gradients + std * shake)
        return clip(candidates - tf.clip_by_value(move, -limit, limit))

    return repeat(step, candidates, len(rates))


def with_gradients(energy: Energy, candidates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The energies [B, N] and their gradients [B, N, D]. An outer tape can differentiate both."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(candidates)
        energies = energy(candidates)
    return energies, tape.gradient(energies, candidates)
