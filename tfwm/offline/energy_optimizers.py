"""Implicit cloning's three optimisers. Each pairs a search with the loss that suits it."""

import abc
import functools

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Shapes
from tfwm.core.errors import UsageError
from tfwm.execution.loops import repeat
from tfwm.offline import search
from tfwm.offline.action_chunks import nearest_valid_chunks
from tfwm.offline.objectives import gradient_penalty, info_nce
from tfwm.offline.search import Energy
from tfwm.ops.noise import Noise


class EnergyOptimizer(abc.ABC):
    """How to train and search an energy over chunks of `size` entries."""

    auto_counts: tuple[int, int]  # Of counter-examples, and of samples.

    def __init__(self, config: Config, shapes: Shapes) -> None:
        self.config = config.ibc
        self.shapes, self.size = shapes, config.offline.chunk * shapes.action
        self.counter_examples, self.samples = search.candidate_counts(config.ibc, *self.auto_counts)

    @property
    def inputs(self) -> int:
        """The width of what the energy is given."""
        return self.size

    @abc.abstractmethod
    def contrast(self, energy: Energy, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        """[B, 1 + M, inputs]: the data's `chunk` [B, size], then its counter-examples."""

    def losses(self, energy: Energy, contrast: tf.Tensor) -> dict[str, tf.Tensor]:
        """The terms [B] of the loss, by name."""
        return {"info_nce": info_nce(energy(contrast))}

    @abc.abstractmethod
    def minimize(self, energy: Energy, noise: Noise, *, sample: bool) -> tf.Tensor:
        """[B, size]: the best chunk found, or with `sample` a draw among the good ones."""


class DerivativeFree(EnergyOptimizer):
    """Uniform candidates, resampled. They cover only a few dimensions, but may hold choices."""

    auto_counts = 32, 256

    def contrast(self, energy: Energy, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        return tf.concat([chunk[:, None], self._uniform(noise, self.counter_examples)], 1)

    def minimize(self, energy: Energy, noise: Noise, *, sample: bool) -> tf.Tensor:
        start = self._uniform(noise.split("start"), self.samples)
        project = functools.partial(nearest_valid_chunks, self.shapes)
        found = search.derivative_free(energy, start, self.config.rounds, noise, project)
        return search.choose(energy, found, noise.split("choice"), sample=sample)

    def _uniform(self, noise: Noise, count: int) -> tf.Tensor:
        return nearest_valid_chunks(self.shapes, search.uniform(noise, count, self.size))


class Autoregressive(EnergyOptimizer):
    """One derivative-free search for each entry, given the entries already chosen.

    One network serves all entries: it is told which is in question, and sees none after it.
    """

    auto_counts = 32, 128

    @property
    def inputs(self) -> int:
        return 2 * self.size

    def contrast(self, energy: Energy, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Each example trains one entry, so an update's cost does not grow with their number."""
        entry = noise.split("entry").integers(self.size, 1)
        actual = tf.gather(chunk, entry, batch_dims=1)[..., None]
        values = tf.concat([actual, search.uniform(noise, self.counter_examples, 1)], 1)
        return self._question(chunk, entry, values)

    def minimize(self, energy: Energy, noise: Noise, *, sample: bool) -> tf.Tensor:
        def settle(entry: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
            def conditional(values: tf.Tensor) -> tf.Tensor:
                return energy(self._question(chunk, entry, values))

            entry_noise = noise.split(entry)
            start = search.uniform(entry_noise.split("start"), self.samples, 1)
            found = search.derivative_free(conditional, start, self.config.rounds, entry_noise)
            value = search.choose(conditional, found, entry_noise.split("choice"), sample=sample)
            return chunk + value * tf.one_hot(entry, self.size)

        return repeat(settle, tf.zeros([tf.shape(noise.keys)[0], self.size]), self.size)

    def _question(self, chunk: tf.Tensor, entry: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """[B, N, inputs]: `chunk` before `entry`, each of `values` [B, N, 1] there, and a marker.

        `entry` is a scalar, or [B, 1].
        """
        marker = tf.one_hot(entry, self.size)
        earlier = tf.cast(tf.range(self.size) < tf.expand_dims(entry, -1), tf.float32)
        prefix = earlier * chunk[:, None] + marker * values
        return tf.concat([prefix, marker + tf.zeros_like(values)], -1)


class Langevin(EnergyOptimizer):
    """Follows the energy's gradient, both to act and to find hard counter-examples."""

    auto_counts = 8, 64

    def contrast(self, energy: Energy, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        found = self._explore(energy, self.counter_examples, noise, self.config.langevin_noise)
        return tf.concat([chunk[:, None], found], 1)

    def losses(self, energy: Energy, contrast: tf.Tensor) -> dict[str, tf.Tensor]:
        energies, gradients = search.with_gradients(energy, contrast)
        penalty = self.config.gradient_penalty * gradient_penalty(gradients)
        return {"info_nce": info_nce(energies), "gradient_penalty": penalty}

    def minimize(self, energy: Energy, noise: Noise, *, sample: bool) -> tf.Tensor:
        config = self.config
        std = config.langevin_noise if config.acting_noise == "auto" else config.acting_noise
        found = self._explore(energy, self.samples, noise, std)
        if config.polish_rate:
            # The penalty keeps gradients weaker than the noise, so the first chain ends scattered.
            rate, std = config.polish_rate, config.polish_noise
            found = self._chain(energy, found, noise.split("polish"), rate=rate, std=std)
        return search.choose(energy, found, noise.split("choice"), sample=sample)

    def _explore(self, energy: Energy, count: int, noise: Noise, std: float) -> tf.Tensor:
        """[B, count, size]: where noisy chains from uniform starts end."""
        start = search.uniform(noise.split("start"), count, self.size)
        return self._chain(energy, start, noise, rate=self.config.langevin_rate, std=std)

    def _chain(
        self, energy: Energy, start: tf.Tensor, noise: Noise, *, rate: float, std: float
    ) -> tf.Tensor:
        rates = search.langevin_rates(rate, self.config.langevin_steps)
        return search.langevin(
            energy, start, rates, noise, std=std, limit=self.config.langevin_clip
        )


def energy_optimizer(config: Config, shapes: Shapes) -> EnergyOptimizer:
    """The optimiser that `ibc.optimizer` names, or the one that suits the actions."""
    name = config.ibc.optimizer
    if name == "auto":
        # From two entries on, Langevin's hard counter-examples repay their cost.
        single = config.offline.chunk * shapes.action == 1
        name = "derivative_free" if single or shapes.choices else "langevin"
    if name == "derivative_free":
        return DerivativeFree(config, shapes)
    if shapes.choices:
        raise UsageError(
            f"ibc.optimizer is {name}, which needs continuous actions, but these include a "
            "discrete choice. Set it to ranking or derivative_free, or use diffusion_bc or idql."
        )
    return Langevin(config, shapes) if name == "langevin" else Autoregressive(config, shapes)
