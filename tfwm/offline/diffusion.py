"""A diffusion model of the data's action chunks: DDPM (Ho et al. 2020), DDIM (Song et al. 2021).

Level 0 is clean and level K is all but pure noise. At level k, a share `signal[k]` of the variance
is the clean value's; the papers call it alpha bar.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Shapes
from tfwm.core.rows import Array
from tfwm.execution.loops import repeat
from tfwm.nn.scope import Scope
from tfwm.offline.actor import TIME_FEATURES, Actor, Field
from tfwm.offline.anchor import Frame
from tfwm.ops.noise import Noise


class Path(NamedTuple):
    """A sampler's steps [S]. Each gives `clean * estimate + noisy * x + std * fresh noise`."""

    levels: Array
    clean: Array
    noisy: Array
    std: Array


def signal_shares(schedule: Literal["cosine", "vp"], levels: int) -> Array:
    """[K + 1], in float64."""
    k = np.arange(levels + 1)
    if schedule == "cosine":
        curve = np.cos((k / levels + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
    else:
        betas = 1 - np.exp(-0.1 / levels - 0.5 * (10 - 0.1) * (2 * k[1:] - 1) / levels**2)
    return np.cumprod([1, *(1 - betas)])


def reverse_path(signal: Array, steps: int, eta: float) -> Path:
    """Evenly spaced `steps` from level K to 0. With every level and `eta` 1, DDIM is DDPM."""
    visited = np.linspace(len(signal) - 1, 0, steps + 1).round().astype(np.int32)
    here, there = signal[visited[:-1]], signal[visited[1:]]
    variance = eta**2 * (1 - there) / (1 - here) * (1 - here / there)
    noisy = np.sqrt((1 - there - variance) / (1 - here))
    return Path(visited[:-1], np.sqrt(there) - noisy * np.sqrt(here), noisy, np.sqrt(variance))


def corrupt(clean: tf.Tensor, error: tf.Tensor, signal: tf.Tensor) -> tf.Tensor:
    """Mixes in the standard normal `error`, leaving a share `signal` of the variance."""
    return tf.sqrt(signal) * clean + tf.sqrt(1 - signal) * error


def restore(noisy: tf.Tensor, error: tf.Tensor, signal: tf.Tensor) -> tf.Tensor:
    """Undoes `corrupt`."""
    return (noisy - tf.sqrt(1 - signal) * error) * tf.math.rsqrt(signal)


def denoise(
    estimate: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], x: tf.Tensor, path: Path, noise: Noise
) -> tf.Tensor:
    """Takes `x` [B, N, D] down `path`, to the last estimate.

    Args:
        estimate: `(x, level) -> clean value`, for a scalar level.
    """
    weights = tf.constant(np.stack([path.clean, path.noisy, path.std], 1), tf.float32)

    def step(index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        clean, noisy, std = tf.unstack(tf.gather(weights, index))
        guess = estimate(x, tf.gather(path.levels, index))
        return clean * guess + noisy * x + std * noise.split(index).normal(*x.shape[1:])

    return repeat(step, x, len(path.levels))


def level_features(levels: int, width: int) -> Array:
    """[K + 1, width]: waves of the level, from a quarter turn over all levels to a radian each."""
    rates = np.geomspace(np.pi / 2 / levels, 1, width // 2)
    angles = np.arange(levels + 1)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)


class DiffusionActor(Actor):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(scope, config, shapes, config.diffusion)
        self.config = config.diffusion
        self.signal = signal_shares(self.config.schedule, self.config.levels)
        self.features = level_features(self.config.levels, TIME_FEATURES)

    def squared_errors(self, field: Field, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        level = 1 + noise.split("level").integers(self.config.levels, 1)
        error = noise.split("error").normal(1, self.size)
        noisy = corrupt(chunk, error, self._signal_at(level))
        target = chunk if self.config.predict == "action" else error
        return tf.square(field(noisy, self._features_at(level)) - target)

    def generate(self, field: Field, start: tf.Tensor, noise: Noise, frame: Frame) -> tf.Tensor:
        config = self.config

        def estimate(noisy: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
            output = field(noisy, self._features_at(level))
            if config.predict == "noise":
                output = restore(noisy, output, self._signal_at(level))
            return frame.clip(output)

        steps, eta = (config.levels, 1) if config.sampler == "ddpm" else (config.ddim_steps, 0)
        path = reverse_path(self.signal, steps, eta)
        return denoise(estimate, start, path, noise)

    def _signal_at(self, level: tf.Tensor) -> tf.Tensor:
        """[...] to [..., 1]."""
        return tf.gather(tf.constant(self.signal[:, None], tf.float32), level)

    def _features_at(self, level: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self.features, tf.float32), level)
