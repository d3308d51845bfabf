"""The built-in heads of the Dreamer family's world model. Each turns features into losses."""

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Decoder, Head, Losses, Shapes, Trajectory, WorldModel
from tfwm.nn.distributions import tfd
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import Dense, Style
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import (
    barlow_twins,
    join_move,
    precision,
    prediction_errors,
    reward_moments,
    reward_trust,
    squared_error,
    window_moves,
)
from tfwm.ops.nests import by_rows, each, merge_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.ops.transforms import straight_through

_LONG_VECTOR = 12


class Reconstruction(Head):
    """The squared error of the decoded `image` and `vector`.

    With `vector_scale` auto there is also `weighted_vector`, in which each entry weighs as finely
    as it can be predicted.
    """

    def __init__(self, scope: Scope, config: Config, decoder: Decoder) -> None:
        super().__init__()
        self.decoder, self.execution = decoder, scope.execution
        self.by_precision = config.world_model.vector_scale == "auto"

    def losses(self, batch: Batch, seen: Trajectory, noise: Noise) -> Losses:
        decoded, error = by_rows(self.decoder, seen.features), self.execution.fused(squared_error)
        losses = {name: by_rows(error, x, batch.observation[name]) for name, x in decoded.items()}
        if self.by_precision and "vector" in decoded:
            errors = tf.square(decoded["vector"] - batch.observation["vector"])
            losses["weighted_vector"] = tf.reduce_sum(self._precision(batch, seen) * errors, -1)
        return losses

    def _precision(self, batch: Batch, seen: Trajectory) -> tf.Tensor:
        """[D]. Until the model beats it, repeating the last reading shows what can be predicted."""
        vector = batch.observation["vector"]
        predicted = tf.zeros_like(vector)  # The mean.
        if seen.predicted is not None:
            predicted = by_rows(self.decoder.vector, tf.stop_gradient(seen.predicted))
        # A state needs two observations before it can know a velocity.
        known = same_episode(batch.is_first | batch.is_padding, lag=2)
        sums = self.execution.mean(prediction_errors(vector, predicted, known))
        return precision(*(self.execution.replicas * part for part in sums))


class BarlowTwins(Head):
    """Correlates the features with the embedding, in place of a decoder (R2-Dreamer)."""

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        sizes, self.execution = (model.feature_size, model.latent_sizes["embed"]), scope.execution
        self.projection = Dense(scope, *sizes, config.network.init, bias=False)

    def losses(self, batch: Batch, seen: Trajectory, noise: Noise) -> Losses:
        projected = tf.cast(self.projection(seen.features), tf.float32)
        pair = merge_axes((projected, tf.stop_gradient(seen.latents["embed"])))
        # The loss belongs to the whole batch, so the real rows share it evenly.
        real = tf.cast(~batch.is_padding, tf.float32)
        share = tf.math.divide_no_nan(real, tf.reduce_mean(real))
        return {"barlow": share * barlow_twins(*each(self.execution.gather, pair))}


class ContinueHead(Head):
    """It reads the first `size` features, as the reward's head does."""

    def __init__(self, scope: Scope, config: Config, size: int) -> None:
        super().__init__()
        self.size = size
        widths = [config.network.units] * config.world_model.continue_layers
        style = Style.of(config.network)
        self.network = ScalarHead(scope, size, widths, "bernoulli", style)

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        """The chance that the task goes on."""
        return self.network(features[..., : self.size]).mean()

    def losses(self, batch: Batch, seen: Trajectory, noise: Noise) -> Losses:
        goes_on = tf.cast(~batch.is_terminal, tf.float32)
        return {"continue": -self.network(seen.features[..., : self.size]).log_prob(goes_on)}


class RewardHead(Head):
    """It reads the first `size` features.

    Args:
        has_vector: Whether they begin with the vector. Of a long one and the action it also gets
            the squares, since a network is slow to learn a quadratic cost of many entries. With
            few they only mislead: the top of a swing would look like its bottom.
    """

    def __init__(
        self, scope: Scope, config: Config, shapes: Shapes, size: int, has_vector: bool
    ) -> None:
        super().__init__()
        self.config, self.shapes, self.execution = config.world_model, shapes, scope.execution
        self.size, self.squared = size, None
        from_move = self.config.reward_from == "move"
        inputs = 2 * size + shapes.action if from_move else size
        if has_vector and shapes.vector >= _LONG_VECTOR:
            # In a move, the action lies just before the features that it reached.
            self.squared = slice(size if from_move else 0, inputs - size + shapes.vector)
            inputs += self.squared.stop - self.squared.start
        widths, style = [config.network.units] * self.config.reward_layers, Style.of(config.network)
        self.network = ScalarHead(scope, inputs, widths, self.config.reward_head, style)

    def __call__(
        self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor, continuation: tf.Tensor
    ) -> tf.Tensor:
        """The expected reward of a move, after which the task goes on with that chance."""
        left, reached = left[..., : self.size], reached[..., : self.size]
        inputs = join_move(left, action, reached) if self.config.reward_from == "move" else reached
        return self._predict(inputs).mean() + self._terminal_reward() * (1 - continuation)

    def losses(self, batch: Batch, seen: Trajectory, noise: Noise) -> Losses:
        reward = batch.reward - self._terminal_reward() * tf.cast(batch.is_terminal, tf.float32)
        # A reset delivers no reward, and its zero would contradict states that look the same.
        inputs, rewarded = seen.features[..., : self.size], ~batch.is_first
        if self.config.reward_from == "move":
            inputs, rewarded = window_moves(inputs, batch.action, batch.is_first)
        if self.config.reward_gradient == "explained":
            # In full, a noisy reward would teach the state to recognise each history by heart.
            predicted = self._predict(inputs).mean()
            moments = reward_moments(predicted, reward, rewarded & ~batch.is_padding)
            trust = tf.stop_gradient(reward_trust(self.execution.mean(moments)))
            inputs = straight_through(inputs, tf.cast(trust, inputs.dtype) * inputs)
        return {"reward": -self._predict(inputs).log_prob(reward) * tf.cast(rewarded, tf.float32)}

    def _predict(self, inputs: tf.Tensor) -> tfd.Distribution:
        if self.squared:
            inputs = tf.concat([inputs, tf.square(inputs[..., self.squared])], -1)
        return self.network(inputs)

    def _terminal_reward(self) -> tf.Tensor | float:
        """The part of a terminal step's reward that goes with the chance of ending.

        Were it the network's, the actor would find states where the two heads disagree, and a
        crash is free.
        """
        if not self.config.continue_scale:
            return self.shapes.ending
        return self.shapes.ending + self.shapes.usual_last
