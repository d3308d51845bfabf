"""A dynamics core with its encoder and heads: the world model of the Dreamer family."""

import tensorflow as tf

from tfwm.contracts import (
    Batch,
    Dynamics,
    Experience,
    Metrics,
    Observation,
    Shapes,
    State,
    Trajectory,
    WorldModel,
)
from tfwm.core.config.schema import Config
from tfwm.core.imports import import_callable
from tfwm.models.cells import BLOCKS
from tfwm.models.decoders import ImageDecoder
from tfwm.models.rssm import RSSM
from tfwm.nn.encoders import make_encoder
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import MLP, Dense, Style
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import (
    balanced_kl,
    barlow_twins,
    join_move,
    precision,
    prediction_errors,
    reward_moments,
    reward_trust,
    squared_error,
    window_moves,
)
from tfwm.ops.nests import by_rows, each, merge_axes, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.ops.transforms import straight_through


class DreamerModel(WorldModel):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config, self.shapes, self.execution = config.world_model, shapes, scope.execution
        own, network, style = config.world_model, config.network, Style.of(config.network)
        self.calm = config.rssm.act_on == "mode"
        self.encoder = make_encoder(scope / "encoder", config, shapes, layers=own.encoder_layers)
        embed, is_rssm = self.encoder.size, own.dynamics == "rssm"
        core = RSSM if is_rssm else import_callable(own.dynamics, "dynamics")
        home = scope / ("rssm" if is_rssm else "dynamics")
        self.dynamics: Dynamics = home.make(core, config, shapes, embed)
        self.feature_size = size = self.dynamics.feature_size
        self.latent_sizes = {"embed": embed, **self.dynamics.latent_sizes, "feat": size}

        widths = [network.units] * own.reward_layers
        seen = 2 * size + shapes.action if own.reward_from == "move" else size
        self.reward = ScalarHead(scope / "reward", seen, widths, own.reward_head, style)
        self.continues = self.projection = self.image_decoder = self.vector_decoder = None
        if own.continue_scale:
            widths = [network.units] * own.continue_layers
            self.continues = ScalarHead(scope / "continue", size, widths, "bernoulli", style)
        if own.objective == "barlow":
            self.projection = Dense(scope / "projection", size, embed, style.init, bias=False)
            return
        scope /= "decoder"
        if shapes.image:
            deter = self.latent_sizes.get("deter", (size - 1) // BLOCKS * BLOCKS)
            parts = deter, size - deter
            self.image_decoder = ImageDecoder(scope / "image", *parts, shapes.image, network)
        if shapes.vector:
            widths = [network.units] * own.decoder_layers
            self.vector_decoder = MLP(scope / "vector", size, widths, shapes.vector, style)

    def initial(self, rows: int | tf.Tensor) -> State:
        return self.dynamics.initial(rows)

    def observe(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        return self.dynamics.observe(state, action, self.encoder(observation), noise)

    def estimate(
        self, state: State, action: tf.Tensor, observation: Observation, noise: Noise
    ) -> State:
        embed = self.encoder(observation)
        return self.dynamics.observe(state, action, embed, None if self.calm else noise)

    def transition(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        return self.dynamics.imagine(state, action, noise)

    def outcome(
        self, state: State, action: tf.Tensor, reached: State
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.outcome_at(self.features(state), action, self.features(reached))

    def outcome_at(
        self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = join_move(left, action, reached) if self.config.reward_from == "move" else reached
        reward = self.reward(inputs).mean()
        alive = tf.ones_like(reward) if self.continues is None else self.continues(reached).mean()
        return reward + self._paid_on_ending() * (1 - alive), self.discount(reached) * alive

    def features(self, state: State) -> tf.Tensor:
        return self.dynamics.features(state)

    def starts(self, experience: Experience, steps: slice) -> State:
        return self.dynamics.starts(experience.states, steps)

    def loss(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, Experience, Metrics]:
        size, length = batch.reward.shape
        observation = merge_axes(batch.observation)
        embed = split_axis(self.encoder(observation), size, length)
        seen = self.dynamics.observe_sequence(
            batch.action, embed, batch.is_first, noise.expand(length)
        )
        features, real = seen.features, tf.cast(~batch.is_padding, tf.float32)

        decoded, error = (
            self.decode_features(merge_axes(features)),
            self.execution.fused(squared_error),
        )
        losses = {
            name: split_axis(error(value, observation[name]), size, length)
            for name, value in decoded.items()
        }
        losses |= self._outcome_losses(batch, features)
        means = {name: tf.reduce_mean(loss * real) for name, loss in losses.items()}
        if self.projection is not None:
            projected = tf.cast(self.projection(features), tf.float32)
            pair = merge_axes((projected, tf.stop_gradient(embed)))
            means["barlow"] = barlow_twins(*each(self.execution.gather, pair))
        terms = {name: self._scale(name) * mean for name, mean in means.items()}
        own = self.config
        if "vector" in decoded and (own.vector_scale, own.vector_weights) == ("auto", "precision"):
            errors = self._precision(batch, seen) * tf.square(
                decoded["vector"] - observation["vector"]
            )
            terms["vector"] = tf.reduce_mean(merge_axes(real) * tf.reduce_sum(errors, -1))
        terms["kl"], losses["kl"] = self._kl(seen, real)

        metrics = {f"{name}_loss": mean for name, mean in means.items()}
        metrics["kl"] = tf.reduce_mean(losses["kl"])
        for name, parameters in (("prior", seen.prior), ("posterior", seen.posterior)):
            entropy = self.dynamics.distribution(parameters).entropy()
            metrics[f"{name}_entropy"] = tf.reduce_mean(entropy)
        latents = {"embed": embed, **seen.latents, "feat": features}
        experience = Experience(batch, seen.states, features, latents, losses)
        return tf.add_n(list(terms.values())), experience, metrics

    def decode_features(self, features: tf.Tensor) -> Observation:
        decoders = {"image": self.image_decoder, "vector": self.vector_decoder}
        return {name: part(features) for name, part in decoders.items() if part is not None}

    def _paid_on_ending(self) -> tf.Tensor | float:
        """The part of a terminal reward that goes with the chance of ending, not the reward head.

        Else the actor would find states where the two heads disagree, and a crash is free.
        """
        shapes = self.shapes
        return shapes.ending if self.continues is None else shapes.ending + shapes.usual_last

    def _outcome_losses(self, batch: Batch, features: tf.Tensor) -> dict[str, tf.Tensor]:
        ended = tf.cast(batch.is_terminal, tf.float32)
        reward = batch.reward - self._paid_on_ending() * ended
        # A reset delivers no reward, and its zero would contradict states that look the same.
        inputs, rewarded = features, ~batch.is_first
        if self.config.reward_from == "move":
            inputs, rewarded = window_moves(features, batch.action, batch.is_first)
        if self.config.reward_gradient == "explained":
            # In full, a noisy reward would teach the state to recognise each history by heart.
            predicted = self.reward(inputs).mean()
            moments = reward_moments(predicted, reward, rewarded & ~batch.is_padding)
            trust = tf.stop_gradient(reward_trust(self.execution.mean(moments)))
            inputs = straight_through(inputs, tf.cast(trust, inputs.dtype) * inputs)
        losses = {"reward": -self.reward(inputs).log_prob(reward) * tf.cast(rewarded, tf.float32)}
        if self.continues is not None:
            losses["continue"] = -self.continues(features).log_prob(1 - ended)
        return losses

    def _precision(self, batch: Batch, seen: Trajectory) -> tf.Tensor:
        """[D]. Until the model beats it, repeating the last reading shows what can be predicted."""
        assert self.vector_decoder is not None
        vector = batch.observation["vector"]
        predicted = tf.zeros_like(vector)  # The mean.
        if seen.predicted is not None:
            predicted = by_rows(self.vector_decoder, tf.stop_gradient(seen.predicted))
        # A state needs two observations before it can know a velocity.
        known = same_episode(batch.is_first | batch.is_padding, lag=2)
        sums = self.execution.mean(prediction_errors(vector, predicted, known))
        return precision(*(self.execution.replicas * part for part in sums))

    def _scale(self, loss: str) -> float:
        scale = getattr(self.config, f"{loss}_scale")
        return min(250.0, max(2.0, 6000 / self.shapes.vector**2)) if scale == "auto" else scale

    def _kl(self, seen: Trajectory, real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The balanced KL loss, and each step's KL [B, T]."""
        config = self.config

        def floored(kl: tf.Tensor) -> tf.Tensor:
            if config.free_nats_per == "step":
                return tf.reduce_mean(real * tf.maximum(kl, config.free_nats))
            mean = tf.reduce_mean(real * kl)
            above = self.execution.mean(tf.stop_gradient(mean)) > config.free_nats
            return tf.where(above, mean, config.free_nats)

        dynamics, representation = balanced_kl(
            self.dynamics.distribution, seen.posterior, seen.prior
        )
        loss = config.dynamics_scale * floored(dynamics)
        return loss + config.representation_scale * floored(representation), dynamics
