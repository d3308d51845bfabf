"""A learned sampler of action chunks: a mixture of normals, given the observation."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfwm.contracts import Observation, Shapes
from tfwm.core.config.schema import Config
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import ACTIVATIONS, Dense, Output, Style
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import pick
from tfwm.offline.residual import Block
from tfwm.ops.noise import Noise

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
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        own, style = config.proposal, Style.of(config.network)
        self.shape = (own.components, config.offline.chunk * shapes.action)
        entries, units = math.prod(self.shape), own.units
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        self.embed = Dense(scope / "in", self.encoder.size, units, style.init)
        self.blocks = [Block(scope / i, units, units, style, Dense) for i in range(own.blocks)]
        self.activation = ACTIVATIONS[style.activation]
        self.logits = Output(scope / "logits", units, own.components, style.init, gain=0.1)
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
