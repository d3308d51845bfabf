"""An energy trained by ranking NCE (Singh, Tu and Sindhwani 2023, arXiv:2309.05803).

Counter-examples come from a proposal q, which is fitted to the data by likelihood. The logit of a
candidate is -E - log q. The energy is written as E = f - log q, so that the logit is -f, and the
network f only learns where the proposal is wrong.
"""

import functools
import math
from typing import NamedTuple

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Metrics, Mode, Observation, Shapes
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import ACTIVATIONS, Dense, Output, Style
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import nearest_valid_chunks, pick
from tfwm.offline.examples import Decisions, decisions
from tfwm.offline.learner import ChunkLearner
from tfwm.offline.objectives import info_nce
from tfwm.offline.residual import Block, ResidualMLP, trained_mlp
from tfwm.offline.search import candidate_counts
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

_MIN_STD = 0.01  # A demonstrator without noise would drive the likelihood to infinity.


class Mixture(NamedTuple):
    """K normals for each row, with independent entries."""

    logits: tf.Tensor  # [B, K]
    means: tf.Tensor  # [B, K, D]
    stds: tf.Tensor  # [B, K, D]

    def log_density(self, x: tf.Tensor) -> tf.Tensor:
        """[B, N, D] to [B, N]."""
        errors = (x[:, :, None] - self.means[:, None]) / self.stds[:, None]
        heights = tf.nn.log_softmax(self.logits) - tf.reduce_sum(tf.math.log(self.stds), -1)
        parts = heights[:, None] - 0.5 * tf.reduce_sum(tf.square(errors), -1)
        return tf.reduce_logsumexp(parts, -1) - 0.5 * x.shape[-1] * math.log(2 * math.pi)

    def sample(self, count: int, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """Draws [B, count, D], and the means of the normals that they come from."""
        weights = tf.tile(tf.nn.softmax(self.logits)[:, None], [1, count, 1])
        index = noise.split("component").choice(weights)
        errors = noise.split("error").normal(count, self.means.shape[-1])
        means = pick(self.means, index)
        return means + pick(self.stds, index) * errors, means


class Proposal(tf.Module):
    """A learned sampler of action chunks: a mixture of normals, given the observation."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        section, style = config.proposal, Style.of(config.network)
        self.shape = (section.components, config.offline.chunk * shapes.action)
        entries, units = math.prod(self.shape), section.units
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        self.embed = Dense(scope / "in", self.encoder.size, units, style.init)
        self.blocks = [Block(scope / i, units, units, style, Dense) for i in range(section.blocks)]
        self.activation = ACTIVATIONS[style.activation]
        self.logits = Output(scope / "logits", units, section.components, style.init, gain=0.1)
        self.stds = Output(scope / "stds", units, entries, style.init, gain=0.1)
        self.means = Output(scope / "means", units, entries, style.init, gain=0.1)
        # Set points often follow the observation linearly, which hidden layers only approximate.
        self.linear = Output(scope / "linear", self.encoder.size, entries, style.init, gain=0.1)

    def __call__(self, observation: Observation) -> Mixture:
        features = self.encoder(observation)
        x = self.embed(features)
        for block in self.blocks:
            x += block(x)
        x = self.activation(x)
        means, stds = self.means(x) + self.linear(features), _MIN_STD + tf.sigmoid(self.stds(x))
        return Mixture(self.logits(x), *(tf.reshape(y, [-1, *self.shape]) for y in (means, stds)))


class RankingIBC(ChunkLearner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.counter_examples, self.samples = candidate_counts(config.ibc, 8, 64)
        build = functools.partial(Proposal, config=config, shapes=shapes)
        lr, decay = config.proposal.lr, config.ibc.average
        self.proposal = Trained(scope / "proposal", build, config, lr=lr, decay=decay)
        layout = {"inputs": config.offline.chunk * shapes.action, "outputs": 1}
        self.energy = trained_mlp(scope / "energy", config, shapes, config.ibc, **layout)

    def learn(self, batch: Batch, noise: Noise) -> Metrics:
        data = decisions(batch)
        with tf.GradientTape() as tape:
            mixture = self.proposal.live(data.observation)
            loss = _likelihood_loss(mixture, data)
        metrics = self.proposal.step(tape, loss)
        with tf.GradientTape() as tape:
            loss = self._ranking_loss(self.energy.live, mixture, data, noise)
        return metrics | self.energy.step(tape, loss)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        data = decisions(batch)
        mixture = self.proposal.ema(data.observation)
        ranking = self._ranking_loss(self.energy.ema, mixture, data, noise)
        return _likelihood_loss(mixture, data) + ranking

    def predict(self, mode: Mode, observation: Observation, noise: Noise) -> tf.Tensor:
        """Resamples the proposal's draws by exp(-f), which makes them draws from exp(-E).

        Evaluation leaves out the chosen draw's noise. It does not take the least energy: the
        narrowest peak of people's actions is to keep still, and a policy would stay there.
        """
        drawn, means = self.proposal.ema(observation).sample(self.samples, noise)
        chunks = nearest_valid_chunks(self.shapes, drawn)
        weights = tf.nn.softmax(-_correction(self.energy.ema, observation, chunks))
        return pick(means if mode == "evaluate" else chunks, noise.split("choice").choice(weights))

    def _ranking_loss(
        self, network: ResidualMLP, mixture: Mixture, data: Decisions, noise: Noise
    ) -> tf.Tensor:
        drawn, _ = mixture.sample(self.counter_examples, noise)
        wrong = nearest_valid_chunks(self.shapes, drawn)
        chunks = tf.concat([data.chunk[:, None], tf.stop_gradient(wrong)], 1)
        return masked_mean(info_nce(_correction(network, data.observation, chunks)), data.valid)


def _likelihood_loss(mixture: Mixture, data: Decisions) -> tf.Tensor:
    """Per entry of a chunk."""
    likelihood = mixture.log_density(data.chunk[:, None])[:, 0]
    return -masked_mean(likelihood, data.valid) / data.chunk.shape[-1]


def _correction(network: ResidualMLP, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
    """[B, N, D] to [B, N]."""
    return network(network.context(observation), chunks)[..., 0]
