"""The state-value function of `ActorCritic`, with its slow copy."""

from typing import NamedTuple

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Experience, Metrics
from tfwm.nn.ema import EMA
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import Style
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import merge_axes
from tfwm.ops.returns import window_returns


class ReplayTargets(NamedTuple):
    features: tf.Tensor  # [B, T, F]
    returns: tf.Tensor  # [B, T - 1]
    weights: tf.Tensor  # [B, T - 1]


class Critic(tf.Module):
    def __init__(self, scope: Scope, config: Config, inputs: int) -> None:
        super().__init__()
        self.config = settings = config.actor_critic
        layout = (inputs, [config.network.units] * settings.critic_layers, settings.critic_head)
        self.head = ScalarHead(scope, *layout, Style.of(config.network))
        self.optimizer = Optimizer(scope, [self.head], settings.critic_lr, config.optimizer)
        if settings.slow_critic != "none":
            twin = ScalarHead(scope / "slow", *layout, Style.of(config.network))
            self.slow = EMA(scope, twin, self.head)

    def value(self, features: tf.Tensor) -> tf.Tensor:
        """[..., F] to [...]."""
        return self.head(features).mean()

    def bootstrap(self, features: tf.Tensor) -> tf.Tensor:
        """The value that returns are built on."""
        head = self.slow.network if self.config.slow_critic == "target" else self.head
        return head(features).mean()

    def replay_targets(
        self, experience: Experience, imagined: tf.Tensor | None, gamma: float
    ) -> ReplayTargets:
        """Returns of the real rewards, closed with each step's `imagined` return [B, T].

        When imagination did not start from every step, the critic's values stand in.
        """
        batch = experience.batch
        values = self.bootstrap(experience.features) if imagined is None else imagined
        discount = gamma * tf.cast(~batch.is_terminal, tf.float32)
        moves = batch.reward, discount, values[:, 1:], batch.is_first | batch.is_padding
        returns, is_move = window_returns(*moves, self.config.return_lambda)
        return ReplayTargets(experience.features, returns, is_move)

    def update(
        self,
        features: tf.Tensor,
        returns: tf.Tensor,
        weights: tf.Tensor,
        replay: ReplayTargets | None,
    ) -> tuple[Metrics, tf.Tensor | None]:
        """One step towards imagined `returns` [H, N], and real ones if `replay` is given.

        Returns:
            Metrics, and the replay loss's gradient with respect to `replay.features`.
        """
        config = self.config
        watched = [] if replay is None else [replay.features]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            loss = self._loss(features, returns, weights)
            if replay is not None:
                real = self._loss(replay.features[:, :-1], replay.returns, replay.weights)
                loss += config.replay_value_scale * real
        metrics, gradients = self.optimizer.step_through(tape, loss, watched)
        if config.slow_critic != "none":
            due = (self.optimizer.iterations - 1) % config.slow_every == 0
            self.slow.update(tf.where(due, config.slow_rate, 0.0))
        return metrics, gradients[0] if gradients else None

    def _loss(self, features: tf.Tensor, returns: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        features, returns, weights = merge_axes((features, returns, weights))
        prediction = self.head(features)
        likelihood = prediction.log_prob(tf.stop_gradient(returns))
        if self.config.slow_critic == "regularizer":
            likelihood += prediction.log_prob(tf.stop_gradient(self.slow.network(features).mean()))
        return -tf.reduce_mean(weights * likelihood)
