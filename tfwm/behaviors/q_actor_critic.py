"""Our recipe's actor-critic for vectors, whose critic learns real returns beside imagined ones.

The actor maximises a lambda-return that Q closes, from no imagined move at all to `horizon`. So
what the model gets wrong, such as a contact, still reaches it through Q.

Axes: H moves, S steps at which Q is asked, N starts, and otherwise as in `tfwm.contracts`.
"""

import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.behaviors.actor import Actor, Draws, Reward, Rollout, Temperature
from tfwm.behaviors.q_critic import QCritic, Targets
from tfwm.config.schema import Config
from tfwm.contracts import Experience, Feedback, Metrics, State, WorldModel
from tfwm.nn.distributions import Joined, draw
from tfwm.nn.ema import EMA
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import squared_change
from tfwm.ops.nests import by_rows, detach, each, merge_axes, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import lambda_returns, same_episode, survival

_REAL_LAMBDA = 0.7
_TRACE_CUT = 2.0  # A trace keeps exp(-this times the mean squared distance from the policy).
_AVERAGE_RATE = 0.02
_CHOICE_ENTROPY = 0.5  # The target, as a share of the uniform distribution's.
_LEAST_CHOICE_BOOST = 1 / 30
_CALM = 0.1  # The `smoothness` that holds at rest.
_REST = 0.03  # The readings' mean squared change in a step, in stds, below which that is.


class Closings(NamedTuple):
    """A lambda-return that asks for values only at some `steps` [S], from 0 to H."""

    steps: list[int]
    lambdas: np.ndarray  # [H + 1], the share of the return that goes on beyond each step
    reach: np.ndarray  # [H + 1], the share that each step's action has a part in

    @classmethod
    def of(cls, horizon: int, lambda_: float) -> "Closings":
        steps = sorted({0, horizon, *(2**power for power in range(1, horizon.bit_length()))})
        lambdas = np.ones(horizon + 1, np.float32)
        for step, following in itertools.pairwise(steps):
            lambdas[step] = lambda_ ** (following - step)
        return cls(steps, lambdas, np.cumprod(np.r_[1, lambdas[:-1]], dtype=np.float32))

    def at(self, x: tf.Tensor) -> tf.Tensor:
        """[H + 1, ...] to [S, ...]."""
        return tf.stack([x[step] for step in self.steps])

    def returns(self, reward: tf.Tensor, discount: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """[H, N], of each move, given the `values` [S, N]."""
        asked = dict(zip(self.steps, tf.unstack(values), strict=True))
        every = [asked.get(step, 0 * values[0]) for step in range(1, len(self.lambdas))]
        return lambda_returns(reward, discount, tf.stack(every), self.lambdas[1:, None])


class QActorCritic(Actor):
    """Amounts follow the return's gradient, and choices Q's expectation over all of them.

    Attributes:
        average: Of the actor's weights. It takes the best action, free of each step's jitter.
    """

    trains_model = False

    def __init__(
        self, scope: Scope, config: Config, model: WorldModel, reward: Reward | None = None
    ) -> None:
        settings = dataclasses.replace(config.actor_critic, distribution="clipped_normal")
        super().__init__(scope, config, model, reward, settings)
        self.shapes = model.shapes
        self.closings = Closings.of(settings.horizon, settings.return_lambda)
        self.average = EMA(scope, self._make_actor(scope / "actor/average", config), self.actor)
        self.critic = QCritic(scope / "critic", config, model.shapes, model.feature_size)
        self.amount_temperature = Temperature(scope, "actor/log_boost")
        self.choice_temperature = Temperature(scope, "actor/log_choice_boost", _LEAST_CHOICE_BOOST)

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        if sample:
            return super().act(state, carry, noise, sample=True)
        policy = self.average.network(self.model.features(state), self.model.action_mask(state))
        return tf.clip_by_value(policy.mode(), -1, 1), carry

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        return self._expect(state, None)[0]

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        subfunction, real = self.execution.subfunction, []
        if self.reward is None:  # Real rewards say nothing of an explorer's values.
            real = [subfunction(self.real_targets)(experience, noise.split("real"))]
        improve = subfunction(self._improve_actor, pure=False)
        imagined, metrics = improve(*self._starts(experience, noise))
        targets = each(lambda *x: tf.concat(x, 0), imagined, *real)
        return Feedback(metrics | subfunction(self.critic.update, pure=False)(targets))

    def real_targets(self, experience: Experience, noise: Noise) -> Targets:
        """Lambda-returns, which bootstrap where the data's next action is not the policy's."""
        batch, amounts = experience.batch, self.shapes.continuous
        taken, reached = batch.action[:, 1:], self.model.starts(experience, slice(1, None))
        values, usual = by_rows(self._expect, reached, noise.expand(taken.shape[1]))
        is_move = tf.cast(same_episode(batch.is_first | batch.is_padding, lag=1), tf.float32)
        trace, usual, following = is_move[:, 1:], usual[:, :-1], taken[:, 1:]
        if amounts:
            distance = tf.reduce_mean(tf.square(usual - following)[..., :amounts], -1)
            trace *= tf.exp(-_TRACE_CUT * distance)
        if choices := self.shapes.choices:
            trace *= tf.reduce_sum((usual * following)[..., amounts:], -1) / len(choices)
        lambda_ = _REAL_LAMBDA * tf.pad(trace, [[0, 0], [0, 1]])
        discount = self.shapes.discounts[0] * tf.cast(~batch.is_terminal[:, 1:], tf.float32)
        returns = lambda_returns(*swap_axes((batch.reward[:, 1:], discount, values, lambda_)))
        return merge_axes(Targets(experience.features[:, :-1], taken, swap_axes(returns), is_move))

    def _expect(self, state: State, noise: Noise | None) -> tuple[tf.Tensor, tf.Tensor]:
        """The slow value [N] of a draw, or with no `noise` of the usual action, and that [N, A]."""
        features = self.model.features(state)
        policy = self.actor(features, self.model.action_mask(state))
        usual = self._with_odds(policy, policy.mode())
        action = usual if noise is None else self._with_odds(policy, draw(policy, noise))
        return self.critic.value(self.critic.table(features, action, slow=True), action), usual

    def _with_odds(self, policy: Joined, action: tf.Tensor) -> tf.Tensor:
        """The amounts of `action`, within their bounds, and the policy's odds for each choice."""
        amounts = tf.clip_by_value(action[..., : self.shapes.continuous], -1, 1)
        return tf.concat([amounts, *(part.mean() for part in self._choices(policy))], -1)

    def _choices(self, policy: Joined) -> tuple[Joined, ...]:
        return policy.parts[bool(self.shapes.continuous) :]

    def _executed(self, sample: tf.Tensor) -> tf.Tensor:
        amounts, chosen = tf.split(sample, [self.shapes.continuous, sum(self.shapes.choices)], -1)
        return tf.concat([tf.clip_by_value(amounts, -1, 1), tf.stop_gradient(chosen)], -1)

    def _imagine_with_table(self, start: State, noise: Noise) -> tuple[Rollout, Draws, tf.Tensor]:
        """H + 1 moves, since Q needs an action at the end, and Q's table [M, S * N, 1 + K]."""
        rollout, draws = self.imagine(start, noise, self.config.horizon + 1)
        asked = each(self.closings.at, (rollout.features, rollout.action))
        return rollout, draws, self.critic.table(*merge_axes(asked))

    def _improve_actor(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[Targets, Metrics]:
        """One actor step. Returns what the critic may learn from its rollouts."""
        closings, has_amounts = self.closings, self.shapes.continuous
        variables = self.actor.trainable_variables
        imagine = self.execution.pure_subfunction(self._imagine_with_table, variables)

        def value(table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
            return split_axis(self.critic.value(table, merge_axes(action)), len(closings.steps), -1)

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            with contextlib.nullcontext() if has_amounts else tape.stop_recording():
                rollout, (output, allowed, _), table = imagine(start, noise)
                reward = (rollout.reward if self.reward is None else self.reward(rollout))[:-1]
            features, action = detach(each(closings.at, (rollout.features, rollout.action)))
            asked = closings.at(output) if has_amounts else by_rows(self.actor.network, features)
            policy = self.actor.distribution(asked, closings.at(allowed))
            odds = self._with_odds(policy, action)
            values = value(table, tf.stop_gradient(odds))
            returns = closings.returns(reward, rollout.discount[:-1], values)
            weights = tf.stop_gradient(alive * survival(rollout.discount[:-1]))
            scale = 1.0 if self.spread is None else self.spread(values)
            gain = 0.0
            if has_amounts:
                mixed = values[0] + closings.lambdas[0] * (returns[0] - values[0])
                every = self.actor.distribution(output, allowed)
                bonus = self.config.entropy * every.parts[0].entropy()
                bonus -= self._penalty(every, output) + self._chatter(every, rollout.features)
                bonus *= weights * closings.reach[:, None]
                mixed *= alive * self.amount_temperature.boost() / scale
                gain += tf.reduce_mean(mixed + tf.reduce_sum(bonus, 0)) / closings.reach.sum()
            if choices := self._choices(policy):
                bonus = self.config.discrete_entropy * tf.add_n([x.entropy() for x in choices])
                expected = value(tf.stop_gradient(table), odds) * self.choice_temperature.boost()
                gain += tf.reduce_mean(closings.at(weights) * (expected / scale + bonus))
            loss = -gain
        metrics = self.optimizer.step(tape, loss)
        self.average.update(_AVERAGE_RATE)
        metrics |= self._adapt_temperatures(policy, closings.at(allowed), reward)
        metrics["actor/entropy"] = tf.reduce_mean(policy.entropy())
        metrics["actor/reward"] = tf.reduce_mean(reward)
        metrics["actor/return"] = tf.reduce_mean(returns)

        weights = closings.at(weights * (closings.reach * closings.lambdas)[:, None])[:-1]
        returns = tf.stack([returns[step] for step in closings.steps[:-1]])
        return detach(merge_axes(Targets(features[:-1], action[:-1], returns, weights))), metrics

    def _chatter(self, policy: Joined, features: tf.Tensor) -> tf.Tensor | float:
        """[H + 1, N], for changing the amounts while the readings hardly move.

        A gain that suits the exploration noise oscillates without it, at too little cost to show in
        the reward. A body in motion pays nothing.
        """
        if not self.model.knows_limits:  # Only then do the features begin with the readings.
            return 0.0
        readings = tf.stop_gradient(features[:-1, :, : self.shapes.vector])
        at_rest = tf.exp(-squared_change(readings) / (self.shapes.vector * _REST))
        return _CALM * at_rest * squared_change(policy.parts[0].mode())

    def _adapt_temperatures(self, policy: Joined, allowed: tf.Tensor, reward: tf.Tensor) -> Metrics:
        """Amounts aim at no more than zero nats each, and choices at a share of the uniform's."""
        shapes, excesses = self.shapes, {}
        if shapes.continuous:
            excess = policy.parts[0].entropy() / shapes.continuous
            excesses["actor/boost"] = self.amount_temperature, excess
        if choices := self._choices(policy):
            groups = tf.split(allowed[..., shapes.continuous :], shapes.choices, -1)
            uniform = tf.add_n([tf.math.log(tf.reduce_sum(x, -1)) for x in groups])
            excess = tf.add_n([x.entropy() for x in choices]) - _CHOICE_ENTROPY * uniform
            excesses["actor/choice_boost"] = self.choice_temperature, excess / len(choices)
        for temperature, excess in excesses.values() if self.config.commit else ():
            temperature.adapt(excess, reward)
        return {name: temperature.boost() for name, (temperature, _) in excesses.items()}
