"""What our actor-critics share: a policy, its rollouts in the model, and its temperature."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tfwm.config.schema import ActionDistribution, Config
from tfwm.contracts import Experience, Guide, State, WorldModel
from tfwm.execution.loops import scan_with_carry
from tfwm.nn.distributions import Joined, draw
from tfwm.nn.heads import ActionHead
from tfwm.nn.layers import Style
from tfwm.nn.normalizers import Spread, assign_finite
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import squared_change
from tfwm.ops.nests import by_rows, detach, each, merge_axes, prepend, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import straight_through

_BOOST_RATE, _MOST_BOOST, _FLAT_REWARD = 0.02, 300.0, 0.01


class Rollout(NamedTuple):
    """H imagined moves from N states. Move i leaves `features[i]` by `action[i]`."""

    features: tf.Tensor  # [H + 1, N, F]
    action: tf.Tensor  # [H, N, A], as the model received it
    reward: tf.Tensor  # [H, N]
    discount: tf.Tensor  # [H, N]


class Draws(NamedTuple):
    """How the actor came by the actions of a rollout and by one more, [H + 1, N, ...]."""

    output: tf.Tensor
    allowed: tf.Tensor
    sample: tf.Tensor  # Before clipping.


Reward: TypeAlias = Callable[[Rollout], tf.Tensor]
"""[H, N], in place of the model's reward."""


class Temperature(tf.Module):
    """Steers a policy's entropy to a target, as in SAC, by how much returns weigh against it.

    Where one action changes the return little, as with many joints, a fixed bonus would win.
    """

    def __init__(self, scope: Scope, name: str, least: float = 1.0) -> None:
        super().__init__()
        self.execution, self.bounds = scope.execution, (math.log(least), math.log(_MOST_BOOST))
        self.log_boost = scope.variable(name, 0.0, trainable=False)

    def boost(self) -> tf.Tensor:
        return tf.exp(self.log_boost)

    def adapt(self, excess: tf.Tensor, reward: tf.Tensor) -> tf.Tensor:
        """Takes in the entropy's `excess` over its target and the rewards. Returns the boost."""
        excess, variation = self.execution.mean(
            (tf.reduce_mean(excess), tf.math.reduce_std(reward))
        )
        # With no reward in sight, it would commit to the model's errors.
        moved = self.log_boost + _BOOST_RATE * tf.where(variation > _FLAT_REWARD, excess, -0.5)
        assign_finite(self.log_boost, tf.clip_by_value(moved, *self.bounds))
        return self.boost()


class Actor(Guide):
    """A policy that is rolled out in the model. A subclass has a critic, and improves it."""

    usual_distribution: ActionDistribution = "truncated_normal"

    def __init__(
        self, scope: Scope, config: Config, model: WorldModel, reward: Reward | None
    ) -> None:
        super().__init__()
        settings = config.actor_critic
        self.config, self.smoothness = settings, config.smoothness
        self.model, self.reward, self.execution = model, reward, scope.execution
        self.actor = self._make_actor(scope / "actor", config)
        self.optimizer = Optimizer(
            scope / "actor", [self.actor], settings.actor_lr, config.optimizer
        )
        self.spread = Spread(scope / "return_spread") if settings.normalize_returns else None

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        actor = self.actor if sample else self._best_actor()
        policy = actor(self.model.features(state), self.model.action_mask(state))
        return tf.clip_by_value(draw(policy, noise) if sample else policy.mode(), -1, 1), carry

    def imagine(self, start: State, noise: Noise) -> tuple[Rollout, Draws, State]:
        """Follows the actor for `actor_critic.horizon` moves. Also returns the state reached."""
        model, rows, size = self.model, noise.keys.shape[0], self.model.shapes.action

        def decide(state: State, noise: Noise) -> tuple[tf.Tensor, Draws]:
            features = model.features(state)
            output = self.actor.network(tf.stop_gradient(features))
            allowed = tf.broadcast_to(tf.stop_gradient(model.action_mask(state)), [rows, size])
            sample = draw(self.actor.distribution(output, allowed), noise.split("action"))
            return features, Draws(output, allowed, sample)

        # Drawn in the step that uses it, an action is drawn again by each of XLA's kernels.
        def move(carry: State, noises: tuple[Noise, Noise]) -> tuple[State, State]:
            state, sample = carry
            state = model.transition(state, self._executed(sample), noises[0].split("state"))
            features, draws = decide(state, noises[1])
            return (state, draws.sample), (features, draws)

        steps = swap_axes(noise.expand(self.config.horizon + 1))
        first = decide(start, Noise(steps.keys[0]))
        noises = Noise(steps.keys[:-1]), Noise(steps.keys[1:])
        (end, _), later = scan_with_carry(move, (start, first[1].sample), noises, first)
        features, draws = prepend(first, later)
        action = self._executed(draws.sample[:-1])
        outcome = by_rows(model.outcome_at, features[:-1], action, later[0])
        return Rollout(features, action, *outcome), draws, detach(end)

    def _make_actor(self, scope: Scope, config: Config) -> ActionHead:
        widths, style = [config.network.units] * self.config.actor_layers, Style.of(config.network)
        sizes = self.model.feature_size, widths, self.model.shapes
        return ActionHead(scope, *sizes, self.config, style, auto=self.usual_distribution)

    def _best_actor(self) -> ActionHead:
        return self.actor

    def _executed(self, sample: tf.Tensor) -> tf.Tensor:
        return straight_through(tf.clip_by_value(sample, -1, 1), sample)

    def _stride(self, experience: Experience) -> int:
        size, length = experience.batch.reward.shape
        wanted = self.config.starts // (size * self.execution.replicas)
        return max(1, length // max(1, wanted)) if self.config.starts else 1

    def _starts(self, experience: Experience, noise: Noise) -> tuple[State, tf.Tensor, Noise]:
        """The states [N] to imagine from, whether the task goes on there, and their noise."""
        batch, stride = experience.batch, self._stride(experience)
        length = batch.reward.shape[1]
        # Evenly spaced steps of each window, ending at the last, which has seen the most.
        steps = slice((length - 1) % stride, None, stride)
        alive = tf.cast(~(batch.is_terminal | batch.is_padding), tf.float32)
        others = each(lambda x: x[:, steps], (alive, noise.expand(length)))
        return merge_axes((self.model.starts(experience, steps), *others))

    def _penalty(self, policy: Joined, output: tf.Tensor) -> tf.Tensor | float:
        """[H, N], for saturated and for jerky amounts."""
        penalty: tf.Tensor | float = 0.0
        if self.config.saturation_scale:
            penalty += self.config.saturation_scale * self.actor.saturation(output)
        if self.smoothness:
            amounts = policy.mode()[..., : self.model.shapes.continuous]
            penalty += self.smoothness * squared_change(amounts)
        return penalty
