"""An actor and a critic trained on imagined rollouts (Hafner et al., 2020, 2021, 2023).

A state's value counts the rewards after it, as in DreamerV3, for every recipe.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfwm.behaviors.critic import Critic
from tfwm.config.schema import Config
from tfwm.contracts import Experience, Feedback, Guide, Metrics, State, WorldModel
from tfwm.execution.loops import repeat, scan
from tfwm.nn.distributions import draw
from tfwm.nn.heads import ActionHead
from tfwm.nn.layers import Style
from tfwm.nn.normalizers import Spread
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import dynamics_gain, reinforce_gain, squared_change
from tfwm.ops.nests import by_rows, each, merge_axes, prepend, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import lambda_returns, survival
from tfwm.ops.transforms import straight_through

_BOOST_RATE, _MOST_BOOST, _FLAT_REWARD = 0.02, 300.0, 0.01


class Rollout(NamedTuple):
    """H imagined moves from N states. Move i leaves `features[i]` by `action[i]`."""

    features: tf.Tensor  # [H + 1, N, F]
    action: tf.Tensor  # [H, N, A], as the model received it
    reward: tf.Tensor  # [H, N]
    discount: tf.Tensor  # [H, N]


class Draws(NamedTuple):
    """How the actor came by the actions of a rollout, [H, N, ...]."""

    output: tf.Tensor
    allowed: tf.Tensor
    sample: tf.Tensor  # Before clipping.


class ActorCritic(Guide):
    """Maximises the model's reward, or `reward(rollout) -> [H, N]` if that is given."""

    def __init__(
        self,
        scope: Scope,
        config: Config,
        model: WorldModel,
        reward: Callable[[Rollout], tf.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.config = settings = config.actor_critic
        self.model, self.reward, self.execution = model, reward, scope.execution
        shapes, self.smoothness = model.shapes, config.smoothness
        self.reinforce = (
            bool(shapes.choices)
            if settings.gradient == "auto"
            else settings.gradient == "reinforce"
        )
        self.entropy_scale = settings.discrete_entropy if shapes.choices else settings.entropy
        self.actor = ActionHead(
            scope / "actor",
            model.feature_size,
            [config.network.units] * settings.actor_layers,
            shapes,
            settings,
            Style.of(config.network),
        )
        self.optimizer = Optimizer(
            scope / "actor", [self.actor], settings.actor_lr, config.optimizer
        )
        self.critic = Critic(scope / "critic", config, model.feature_size)
        self.spread = Spread(scope / "return_spread") if settings.normalize_returns else None
        self.boost = None
        if settings.commit:
            self.boost = scope.variable("actor/log_boost", 0.0, trainable=False)
        # Real rewards say nothing of an explorer's values.
        self.trains_model = bool(settings.replay_value_scale) and reward is None

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        policy = self.actor(self.model.features(state), self.model.action_mask(state))
        return tf.clip_by_value(draw(policy, noise) if sample else policy.mode(), -1, 1), carry

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        return self.critic.value(self.model.features(state))

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        batch = experience.batch
        size, length = batch.reward.shape
        # Evenly spaced steps of each window, ending at the last, which has seen the most.
        wanted = self.config.starts // (size * self.execution.replicas)
        stride = max(1, length // max(1, wanted)) if self.config.starts else 1
        steps = slice((length - 1) % stride, None, stride)
        alive = tf.cast(~(batch.is_terminal | batch.is_padding), tf.float32)
        others = each(lambda x: x[:, steps], (alive, noise.expand(length)))
        starts = merge_axes((self.model.starts(experience, steps), *others))

        improve = self.execution.subfunction(self._improve_actor, pure=False)
        features, returns, weights, metrics = improve(*starts)
        replay = None
        if self.trains_model:
            from_each_step = stride == 1 and not self.config.lead
            imagined = tf.reshape(returns[0], [size, -1]) if from_each_step else None
            replay = self.critic.replay_targets(
                experience, imagined, self.model.shapes.discounts[0]
            )
        learn = self.execution.subfunction(self.critic.update, pure=False)
        critic_metrics, gradient = learn(features, returns, weights, replay)
        return Feedback(metrics | critic_metrics, gradient)

    def imagine(self, start: State, noise: Noise) -> tuple[Rollout, Draws]:
        """Follows the actor."""
        model, rows, size = self.model, noise.keys.shape[0], self.model.shapes.action

        def move(state: State, noise: Noise) -> tuple[State, tuple[State, ...]]:
            output = self.actor.network(tf.stop_gradient(model.features(state)))
            allowed = tf.broadcast_to(tf.stop_gradient(model.action_mask(state)), [rows, size])
            sample = draw(self.actor.distribution(output, allowed), noise.split("action"))
            action = straight_through(tf.clip_by_value(sample, -1, 1), sample)
            state = model.transition(state, action, noise.split("state"))
            return state, (model.features(state), action, Draws(output, allowed, sample))

        moves = swap_axes(noise.expand(self.config.horizon))
        first, blank = model.features(start), tf.zeros([rows, size])
        like = first, blank, Draws(tf.zeros([rows, self.actor.outputs]), blank, blank)
        reached, action, draws = scan(move, start, moves, like)
        features = prepend(first, reached)
        outcome = by_rows(model.outcome_at, features[:-1], action, reached)
        return Rollout(features, action, *outcome), draws

    def _roll_starts_ahead(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[State, tf.Tensor]:
        """Moves every other start ahead under the actor, with no gradient (DHMBPO's two horizons).

        The critic then also learns the states whose values it is asked for at a rollout's end.
        """
        model = self.model
        stays = each(lambda x: x[::2], (start, alive))
        goes, noise = each(lambda x: x[1::2], ((start, alive), noise))
        moves = swap_axes(noise.expand(self.config.lead))

        def move(index: tf.Tensor, carry: State) -> State:
            (state, alive), noise = carry, each(lambda x: x[index], moves)
            action, _ = self.act(state, (), noise.split("action"), sample=True)
            state, _, discount = model.step(state, action, noise.split("state"))
            return state, alive * discount / model.discount(state)

        return each(lambda *x: tf.concat(x, 0), stays, repeat(move, goes, self.config.lead))

    def _imagine_with_values(self, start: State, noise: Noise) -> tuple[Rollout, Draws, tf.Tensor]:
        """`imagine`, with the values [H + 1, N] that its returns are built on."""
        rollout, draws = self.imagine(start, noise)
        # In two parts, so that the compiler shares the first with the critic's own update.
        parts = rollout.features[:-1], rollout.features[-1:]
        return rollout, draws, tf.concat([by_rows(self.critic.bootstrap, x) for x in parts], 0)

    def _improve_actor(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, Metrics]:
        """One actor step. Returns the features, returns and weights [H, N, ...] that it met."""
        pure_subfunction = self.execution.pure_subfunction
        imagine = pure_subfunction(self._imagine_with_values, self.actor.trainable_variables)
        if self.config.lead and alive.shape[0] > 1:
            start, alive = pure_subfunction(self._roll_starts_ahead)(
                start, alive, noise.split("lead")
            )
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.actor.trainable_variables)
            with tape.stop_recording() if self.reinforce else contextlib.nullcontext():
                rollout, (output, allowed, sample), values = imagine(start, noise)
                reward = rollout.reward if self.reward is None else self.reward(rollout)
                lambda_ = self.config.return_lambda
                returns = lambda_returns(reward, rollout.discount, values[1:], lambda_)
            features = tf.stop_gradient(rollout.features[:-1])
            weights = tf.stop_gradient(alive * survival(rollout.discount[:-1]))
            scale = 1.0 if self.spread is None else self.spread(returns)
            if self.boost is not None:
                scale /= tf.exp(self.boost)
            if self.reinforce:  # The loop was not recorded, so the actor runs again, at once.
                output = by_rows(self.actor.network, features)
            policy = self.actor.distribution(output, allowed)
            entropy = policy.entropy()
            bonus = self.entropy_scale * entropy
            if self.config.saturation_scale:
                bonus -= self.config.saturation_scale * self.actor.saturation(output)
            if self.smoothness:
                amounts = policy.mode()[..., : self.model.shapes.continuous]
                bonus -= self.smoothness * squared_change(amounts)
            if self.reinforce:
                log_prob = policy.log_prob(tf.stop_gradient(sample))
                gain = reinforce_gain(returns, values[:-1], log_prob, weights)
            else:
                gain = dynamics_gain(
                    returns, weights, from_start=self.config.returns_from == "start"
                )
            loss = -(tf.reduce_mean(weights * bonus) + gain / scale)
        metrics = self.optimizer.step(tape, loss)
        if self.boost is not None:
            self._adapt_temperature(self.boost, entropy, reward)
            metrics["actor/boost"] = tf.exp(self.boost)
        metrics["actor/entropy"] = tf.reduce_mean(entropy)
        metrics["actor/reward"] = tf.reduce_mean(reward)
        metrics["actor/return"] = tf.reduce_mean(returns)
        return features, tf.stop_gradient(returns), weights, metrics

    def _adapt_temperature(self, boost: tf.Variable, entropy: tf.Tensor, reward: tf.Tensor) -> None:
        """Weighs returns more against the entropy bonus, for as long as the actor stays vague.

        Where one action changes the return little, as with many joints, the bonus would win.
        """
        shapes = self.model.shapes
        target = 0.5 * sum(map(math.log, shapes.choices))  # And zero for continuous entries.
        mean, variation = self.execution.mean((tf.reduce_mean(entropy), tf.math.reduce_std(reward)))
        excess = (mean - target) / (shapes.continuous + len(shapes.choices))
        # With no reward in sight, it would commit to the model's errors.
        excess = tf.where(variation > _FLAT_REWARD, excess, -0.5)
        moved = tf.clip_by_value(boost + _BOOST_RATE * excess, 0.0, math.log(_MOST_BOOST))
        boost.assign(tf.where(tf.math.is_finite(moved), moved, boost))
