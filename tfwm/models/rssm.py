"""The recurrent state-space model of Hafner et al. (2019), with Gaussian or categorical latents."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Dynamics, Shapes, Trajectory
from tfwm.execution.loops import recur
from tfwm.models.cells import GRU, BlockGRU
from tfwm.nn.distributions import draw, one_hot, tfd
from tfwm.nn.layers import MLP, Dense, Hidden, Style
from tfwm.nn.scope import Scope
from tfwm.ops.nests import clear, leading_shape, swap_axes
from tfwm.ops.noise import Noise


class Latent(NamedTuple):
    deter: tf.Tensor  # [..., deter]
    stoch: tf.Tensor  # [..., stoch * classes], or [..., stoch] if Gaussian


class RSSM(Dynamics):
    """Its features are the stochastic state, then the deterministic one."""

    def __init__(self, scope: Scope, settings: Config, shapes: Shapes, embed: int) -> None:
        super().__init__()
        config, style, action = settings.rssm, Style.of(settings.network), shapes.action
        self.config, self.execution = config, scope.execution
        self.stoch_size = config.stoch * (config.classes or 1)
        self.feature_size = self.stoch_size + config.deter
        self.latent_sizes = {"stoch": self.stoch_size, "deter": config.deter}
        outputs = config.stoch * (config.classes or 2)
        deter, hidden = config.deter, config.hidden
        cell = BlockGRU if config.cell == "block_gru" else GRU
        self.cell = cell(scope / "cell", config, self.stoch_size, action, style)
        self.action_gain = math.sqrt(max(1, config.stoch / action)) if config.boost_action else 1.0
        self.prior = MLP(scope / "prior", deter, [hidden] * config.prior_layers, outputs, style)
        # The posterior's first layer is split, so that its embedding half runs ahead of the loop.
        scope, both = scope / "posterior", deter + embed
        self.evidence = Dense(scope / "embed", embed, hidden, style.init, bias=False, fan_in=both)
        self.belief = Hidden(scope / "deter", deter, hidden, style, fan_in=both)
        self.posterior = Dense(scope / "out", hidden, outputs, style.init)

    def initial(self, rows: int | tf.Tensor) -> Latent:
        return Latent(tf.zeros([rows, self.config.deter]), tf.zeros([rows, self.stoch_size]))

    def features(self, state: Latent) -> tf.Tensor:
        return tf.concat([state.stoch, state.deter], -1)

    def distribution(self, parameters: tf.Tensor) -> tfd.Distribution:
        """Over the stochastic state, from the prior's or the posterior's output [..., P]."""
        config = self.config
        if not config.classes:
            mean, spread = tf.split(parameters, 2, -1)
            return tfd.Independent(tfd.Normal(mean, tf.nn.softplus(spread) + 0.1), 1)
        shape = [*leading_shape(parameters, -1), config.stoch, config.classes]
        return tfd.Independent(one_hot(tf.reshape(parameters, shape), config.unimix), 1)

    def imagine(self, state: Latent, action: tf.Tensor, noise: Noise) -> Latent:
        """One step of the prior, for rows [N]."""
        deter = self.cell(*state, self._embed(action))
        return Latent(deter, self._sample(self.prior(deter), noise))

    def observe(
        self, state: Latent, action: tf.Tensor, embed: tf.Tensor, noise: Noise | None
    ) -> Latent:
        """One step of the posterior, for rows [N]. With no `noise`, its mode."""
        return self._filter(state, self._embed(action), self.evidence(embed), noise)[0]

    def observe_sequence(
        self,
        action: tf.Tensor,
        embed: tf.Tensor,
        is_first: tf.Tensor,
        noise: Noise,
        start: Latent | None = None,
    ) -> Trajectory:
        def step(state: Latent, inputs: tuple[tf.Tensor, ...]) -> tuple[Latent, tf.Tensor]:
            first, *rest = inputs
            return self._filter(clear(first, state), *rest)

        embedded = self._embed(clear(is_first, action))
        inputs = swap_axes((is_first, embedded, self.evidence(embed), noise))
        start = self.initial(action.shape[0]) if start is None else start
        states, posterior = swap_axes(recur(step, start, inputs, self.execution))
        prior = self.prior(states.deter)
        expected = tf.reshape(self.distribution(prior).mean(), states.stoch.shape)
        predicted = self.features(Latent(states.deter, expected))
        latents = {"stoch": states.stoch, "deter": states.deter}
        return Trajectory(states, self.features(states), prior, posterior, latents, predicted)

    def _embed(self, action: tf.Tensor) -> tf.Tensor:
        return self.cell.embed(self.action_gain * action)

    def _filter(
        self, state: Latent, embedded: tf.Tensor, evidence: tf.Tensor, noise: Noise | None
    ) -> tuple[Latent, tf.Tensor]:
        deter = self.cell(*state, embedded)
        parameters = tf.cast(self.posterior(self.belief(deter, evidence)), tf.float32)
        return Latent(deter, self._sample(parameters, noise)), parameters

    def _sample(self, parameters: tf.Tensor, noise: Noise | None) -> tf.Tensor:
        over = self.distribution(parameters)
        return tf.reshape(
            over.mode() if noise is None else draw(over, noise), [-1, self.stoch_size]
        )
