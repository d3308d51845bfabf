"""The RSSM with its encoder and heads: the world model of the Dreamer family."""

import tensorflow as tf

from tfwm.core.config.schema import Config
from tfwm.models.decoders import ImageDecoder
from tfwm.models.rssm import RSSM, Latent
from tfwm.nn.contracts import Batch, Experience, Metrics, Observation, Shapes, WorldModel
from tfwm.nn.distributions import tfd
from tfwm.nn.encoders import Encoder
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import MLP, Dense, Style
from tfwm.nn.scope import Scope
from tfwm.ops.losses import barlow_twins, squared_error
from tfwm.ops.nests import by_rows, detach, each, merge_axes, split_axis
from tfwm.ops.noise import Noise

_FINEST_ERROR = 0.002  # As a share of an entry's variance.


class RSSMWorldModel(WorldModel):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.shapes, self.execution = config.world_model, shapes, scope.execution
        own, network, style = config.world_model, config.network, Style.of(config.network)
        self.calm = config.rssm.act_on == "mode"
        self.encoder = Encoder(scope / "encoder", shapes, network, own.encoder_layers)
        self.rssm = RSSM(scope / "rssm", config.rssm, shapes.action, self.encoder.size, style)
        deter, stoch, embed = config.rssm.deter, self.rssm.stoch_size, self.encoder.size
        self.feature_size = size = stoch + deter
        self.latent_sizes = {"embed": embed, "stoch": stoch, "deter": deter, "feat": size}

        widths = [network.units] * own.reward_layers
        self.reward = ScalarHead(scope / "reward", size, widths, own.reward_head, style)
        self.continues = self.projection = self.image_decoder = self.vector_decoder = None
        if own.continue_scale:
            widths = [network.units] * own.continue_layers
            self.continues = ScalarHead(scope / "continue", size, widths, "bernoulli", style)
        if own.objective == "barlow":
            self.projection = Dense(scope / "projection", size, embed, style.init, bias=False)
            return
        scope /= "decoder"
        if shapes.image:
            self.image_decoder = ImageDecoder(scope / "image", deter, stoch, shapes.image, network)
        if shapes.vector:
            widths = [network.units] * own.decoder_layers
            self.vector_decoder = MLP(scope / "vector", size, widths, shapes.vector, style)

    def initial(self, rows: int | tf.Tensor) -> Latent:
        return self.rssm.initial(rows)

    def observe(
        self, state: Latent, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> Latent:
        return self.rssm.observe(state, action, self.encoder(observation), noise)

    def estimate(
        self, state: Latent, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> Latent:
        return self.rssm.observe(
            state, action, self.encoder(observation), None if self.calm else noise
        )

    def transition(self, state: Latent, action: tf.Tensor, noise: Noise) -> Latent:
        return self.rssm.imagine(state, action, noise)

    def outcome(
        self, state: Latent, action: tf.Tensor, reached: Latent
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features = self.features(reached)
        reward = self.reward(features).mean()
        alive = tf.ones_like(reward) if self.continues is None else self.continues(features).mean()
        return reward + self.shapes.ending * (1 - alive), self.discount(state) * alive

    def features(self, state: Latent) -> tf.Tensor:
        return tf.concat([state.stoch, state.deter], -1)

    def decode(self, state: Latent) -> Observation:
        observation = {}
        if self.image_decoder is not None:
            observation["image"] = self.image_decoder(state)
        if self.vector_decoder is not None:
            observation["vector"] = self.vector_decoder(self.features(state))
        return observation

    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        size, length = batch.reward.shape
        observation = merge_axes(batch.observation)
        embed = split_axis(self.encoder(observation), size, length)
        states, parameters = self.rssm.observe_sequence(
            batch.action, embed, batch.is_first, noise.expand(length)
        )
        features = self.features(states)
        real = tf.cast(~batch.is_padding, tf.float32)

        decoded = self.decode(merge_axes(states))
        losses = {
            name: split_axis(
                self.execution.fused(squared_error)(value, observation[name]), size, -1
            )
            for name, value in decoded.items()
        }
        # A reset delivers no reward, and its zero would contradict states that look the same.
        rewarded = tf.cast(~batch.is_first, tf.float32)
        # What ending is worth is known, and `outcome` adds it back.
        reward = batch.reward - self.shapes.ending * tf.cast(batch.is_terminal, tf.float32)
        losses["reward"] = -self.reward(features).log_prob(reward) * rewarded
        if self.continues is not None:
            alive = tf.cast(~batch.is_terminal, tf.float32)
            losses["continue"] = -self.continues(features).log_prob(alive)
        metrics = {name: tf.reduce_mean(loss * real) for name, loss in losses.items()}
        if self.projection is not None:
            projected = tf.cast(self.projection(features), tf.float32)
            pair = merge_axes((projected, tf.stop_gradient(embed)))
            metrics["barlow"] = barlow_twins(*each(self.execution.gather, pair))
        terms = {name: self._scale(name) * value for name, value in metrics.items()}
        prior = self.rssm.prior(states.deter)
        if "vector" in decoded and (self.config.vector_scale, self.config.vector_weights) == (
            "auto",
            "precision",
        ):
            errors = split_axis(tf.square(decoded["vector"] - observation["vector"]), size, length)
            weights = self._precision(batch, states.deter, prior)
            terms["vector"] = tf.reduce_mean(real * tf.reduce_sum(weights * errors, -1))
        total = tf.add_n(list(terms.values()))

        kl_loss, losses["kl"], entropies = self._kl(parameters, prior, real)
        metrics = {f"{name}_loss": value for name, value in metrics.items()}
        metrics |= {"kl": tf.reduce_mean(losses["kl"]), **entropies}
        latents = {"embed": embed, "stoch": states.stoch, "deter": states.deter, "feat": features}
        return total + kl_loss, Experience(batch, states, features, latents, losses), metrics

    def _precision(self, batch: Batch, deter: tf.Tensor, prior: tf.Tensor) -> tf.Tensor:
        """[D]: the inverse of each entry's squared error when it is predicted one step ahead.

        So weighed, every entry is worth the same number of nats to the posterior. One that is noise
        counts little, and one that can be predicted is modelled as finely as that allows.
        """
        expected = self.rssm.distribution(prior).mean()
        state = detach(Latent(deter, tf.reshape(expected, [*deter.shape[:2], -1])))
        predicted = by_rows(lambda rows: self.vector_decoder(self.features(rows)), state)
        vector = batch.observation["vector"]
        # A state needs two observations before it can know a velocity.
        blind = batch.is_first[:, 2:] | batch.is_first[:, 1:-1] | batch.is_padding[:, 2:]
        known = tf.cast(~blind, tf.float32)[..., None]
        guesses = tf.stack([tf.stop_gradient(predicted[:, 2:]), vector[:, 1:-1]])
        sums = tf.reduce_sum(known * tf.square(guesses - vector[:, 2:]), [1, 2])
        errors, count = self.execution.mean((sums, tf.reduce_sum(known)))
        # Until the model beats it, repeating the last reading shows what can be predicted.
        return 1 / (tf.reduce_min(errors + 1, 0) / (count + 1) + _FINEST_ERROR)

    def _scale(self, loss: str) -> float:
        scale = getattr(self.config, f"{loss}_scale")
        # A short vector can be modelled precisely. Asked as much of a long one, the posterior
        # takes in more than the prior can learn to predict.
        return min(250.0, max(2.0, 6000 / self.shapes.vector**2)) if scale == "auto" else scale

    def _kl(
        self, posterior: tf.Tensor, prior: tf.Tensor, real: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Metrics]:
        """The balanced KL loss, each step's KL [B, T], and the two entropies."""
        config, over = self.config, self.rssm.distribution

        def floored(kl: tf.Tensor) -> tf.Tensor:
            if config.free_nats_per == "step":
                return tf.reduce_mean(real * tf.maximum(kl, config.free_nats))
            mean = tf.reduce_mean(real * kl)
            above = self.execution.mean(tf.stop_gradient(mean)) > config.free_nats
            return tf.where(above, mean, config.free_nats)

        dynamics = tfd.kl_divergence(over(tf.stop_gradient(posterior)), over(prior))
        representation = tfd.kl_divergence(over(posterior), over(tf.stop_gradient(prior)))
        loss = config.dynamics_scale * floored(dynamics)
        loss += config.representation_scale * floored(representation)
        entropies = {
            "prior_entropy": tf.reduce_mean(over(prior).entropy()),
            "posterior_entropy": tf.reduce_mean(over(posterior).entropy()),
        }
        return loss, dynamics, entropies
