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
from tfwm.ops.nests import each, merge_axes, split_axis
from tfwm.ops.noise import Noise


class RSSMWorldModel(WorldModel):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.shapes, self.execution = config.world_model, shapes, scope.execution
        own, network, style = config.world_model, config.network, Style.of(config.network)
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

    def transition(self, state: Latent, action: tf.Tensor, noise: Noise) -> Latent:
        return self.rssm.imagine(state, action, noise)

    def outcome(
        self, state: Latent, action: tf.Tensor, reached: Latent
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features = self.features(reached)
        reward = self.reward(features).mean()
        alive = tf.ones_like(reward) if self.continues is None else self.continues(features).mean()
        return reward, self.discount(state) * alive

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

        losses = {
            name: split_axis(
                self.execution.fused(squared_error)(value, observation[name]), size, -1
            )
            for name, value in self.decode(merge_axes(states)).items()
        }
        # A reset delivers no reward, and its zero would contradict states that look the same.
        rewarded = tf.cast(~batch.is_first, tf.float32)
        losses["reward"] = -self.reward(features).log_prob(batch.reward) * rewarded
        if self.continues is not None:
            alive = tf.cast(~batch.is_terminal, tf.float32)
            losses["continue"] = -self.continues(features).log_prob(alive)
        metrics = {name: tf.reduce_mean(loss * real) for name, loss in losses.items()}
        if self.projection is not None:
            projected = tf.cast(self.projection(features), tf.float32)
            pair = merge_axes((projected, tf.stop_gradient(embed)))
            metrics["barlow"] = barlow_twins(*each(self.execution.gather, pair))
        total = tf.add_n([self._scale(name) * value for name, value in metrics.items()])

        kl_loss, losses["kl"], entropies = self._kl(parameters, states.deter, real)
        metrics = {f"{name}_loss": value for name, value in metrics.items()}
        metrics |= {"kl": tf.reduce_mean(losses["kl"]), **entropies}
        latents = {"embed": embed, "stoch": states.stoch, "deter": states.deter, "feat": features}
        return total + kl_loss, Experience(batch, states, features, latents, losses), metrics

    def _scale(self, loss: str) -> float:
        scale = getattr(self.config, f"{loss}_scale")
        # A short vector can be modelled precisely. Asked as much of a long one, the posterior
        # takes in more than the prior can learn to predict.
        return min(250.0, max(2.0, 6000 / self.shapes.vector**2)) if scale == "auto" else scale

    def _kl(
        self, posterior: tf.Tensor, deter: tf.Tensor, real: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, Metrics]:
        """The balanced KL loss, each step's KL [B, T], and the two entropies."""
        config, over, prior = self.config, self.rssm.distribution, self.rssm.prior(deter)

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
