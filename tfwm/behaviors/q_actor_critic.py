"""Our recipe's actor-critic for vectors, whose critic learns real returns beside imagined ones.

The actor maximises a lambda-return that Q closes, from no imagined move at all to `horizon`. So
what the model gets wrong, such as a contact, still reaches it through Q.

Axes: H moves, S steps at which Q is asked, N starts, and otherwise as in `tfwm.contracts`.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.behaviors.actor import Actor, Draws, Reward, Rollout, Temperature
from tfwm.behaviors.continuations import Continuations
from tfwm.behaviors.q_critic import QCritic, Targets
from tfwm.config.schema import Config
from tfwm.contracts import Experience, Feedback, Metrics, State, WorldModel
from tfwm.nn.distributions import Joined, draw, tfd
from tfwm.nn.ema import EMA
from tfwm.nn.heads import ActionHead
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import squared_change
from tfwm.ops.nests import by_rows, detach, each, flatten_rows, merge_axes, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.returns import lambda_returns, survival, window_returns

_REAL_LAMBDA = 0.7
_LATE_LAMBDA, _PRACTICE = 0.8, 5000  # The most that lambda is after that many updates.
_EXACT, _INEXACT = 0.97, 0.95  # The trusts between which that cap sets in.
_TRACE_CUT = 2.0  # A trace keeps exp(-this times the mean squared distance from the policy).
_AVERAGE_RATE = 0.02
_UNSURE_ENTROPY = 0.3  # Nats for each amount, where the model has no trust.
_PULL = 3e-4  # On the centres. With no reward in sight, they would drift to a bound.
_COUNT_WRAP = 1024
_CHOICE_ENTROPY = 0.5  # The target, as a share of the uniform distribution's.
_LEAST_CHOICE_BOOST = 1 / 30
_CALM = 0.1  # The `smoothness` that holds at rest.
_REST = 0.03  # The readings' mean squared change in a step, in stds, below which that is.


class Closings(NamedTuple):
    """A lambda-return that asks for values only at some `steps` [S], from 0 to H."""

    steps: list[int]
    lambda_: tf.Tensor | float

    @classmethod
    def of(cls, horizon: int, lambda_: tf.Tensor | float) -> "Closings":
        steps = sorted({0, horizon, *(2**power for power in range(1, horizon.bit_length()))})
        return cls(steps, lambda_)

    @property
    def lambdas(self) -> tf.Tensor:
        """[H + 1, 1], the share of the return that goes on beyond each step."""
        gaps = np.zeros([self.steps[-1] + 1, 1], np.float32)
        gaps[self.steps[:-1], 0] = np.diff(self.steps)
        return tf.pow(tf.cast(self.lambda_, tf.float32), gaps)

    @property
    def reach(self) -> tf.Tensor:
        """[H + 1, 1], the share that each step's action has a part in."""
        return survival(self.lambdas[:-1])

    def at(self, x: tf.Tensor) -> tf.Tensor:
        """[H + 1, ...] to [S, ...]."""
        return tf.stack([x[step] for step in self.steps])

    def returns(self, reward: tf.Tensor, discount: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """[H, N], of each move, given the `values` [S, N]."""
        asked = dict(zip(self.steps, tf.unstack(values), strict=True))
        every = [asked.get(step, 0 * values[0]) for step in range(1, self.steps[-1] + 1)]
        return lambda_returns(reward, discount, tf.stack(every), self.lambdas[1:])


class Imagined(NamedTuple):
    """H moves from N starts, and what Q makes of the steps that close them."""

    rollout: Rollout
    draws: Draws
    ends: tf.Tensor  # [N, size], the flat states reached
    trust: tf.Tensor  # [N], the model's in those
    features: tf.Tensor  # [S, N, F]
    action: tf.Tensor  # [S, N, A]
    table: tf.Tensor  # [M, S * N, 1 + K]


class QActorCritic(Actor):
    """Amounts follow the return's gradient, and choices Q's expectation over all of them.

    Attributes:
        average: Of the actor's weights. It takes the best action, free of each step's jitter.
    """

    trains_model, usual_distribution = False, "clipped_normal"

    def __init__(
        self, scope: Scope, config: Config, model: WorldModel, reward: Reward | None = None
    ) -> None:
        super().__init__(scope, config, model, reward)
        self.shapes = model.shapes
        self.closings = Closings.of(self.config.horizon, self.config.return_lambda)
        self.continuations = Continuations(scope / "continuations", model)
        self.average = EMA(scope, self._make_actor(scope / "actor/average", config), self.actor)
        self.changes = model.shapes.vector if model.predicts_vector else model.feature_size
        sizes = model.feature_size, self.changes
        self.critic = QCritic(scope / "critic", config, model.shapes, *sizes)
        self.amount_temperature = Temperature(scope, "actor/log_boost")
        self.choice_temperature = Temperature(scope, "actor/log_choice_boost", _LEAST_CHOICE_BOOST)

    def initial(self, rows: int | tf.Tensor) -> tf.Tensor:
        """A count of steps, which turns held noise into fresh noise."""
        return tf.zeros([rows, 1])

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        """A wide policy keeps its noise while collection holds it, and a narrow one redraws it.

        A sustained push finds rewards, but throws a skilled policy over. With no `carry`, as in an
        explorer or a planner, all noise is held.
        """
        size, floor = self.shapes.continuous, self.config.min_std
        if not (sample and size and tf.is_tensor(carry)):
            return super().act(state, carry, noise, sample=sample)
        policy = self.actor(self.model.features(state), self.model.action_mask(state))
        normal, (held, chosen) = policy.parts[0].distribution, self._apart(draw(policy, noise))
        fresh = draw(normal, noise.split("fresh").split(carry[:, 0]))
        share = tf.clip_by_value((normal.scale - floor) / max(1 - floor, 1e-6), 0, 1)
        mixed = tf.sqrt(share) * (held - normal.loc) + tf.sqrt(1 - share) * (fresh - normal.loc)
        action = tf.concat([tf.clip_by_value(normal.loc + mixed, -1, 1), chosen], -1)
        return action, (carry + 1) % _COUNT_WRAP

    def value(self, state: State, noise: Noise) -> tf.Tensor:
        return self._expect(self.model.features(state), self.model.action_mask(state))[0]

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
        batch, amounts, features = experience.batch, self.shapes.continuous, experience.features
        taken, reached = batch.action[:, 1:], self.model.starts(experience, slice(1, None))
        allowed = tf.broadcast_to(self.model.action_mask(reached), taken.shape)
        noise = noise.expand(taken.shape[1])
        values, usual = by_rows(self._expect, features[:, 1:], allowed, noise)
        trace, usual, following = _REAL_LAMBDA, usual[:, :-1], taken[:, 1:]
        if amounts:
            distance = tf.reduce_mean(tf.square(usual - following)[..., :amounts], -1)
            trace *= tf.exp(-_TRACE_CUT * distance)
        if choices := self.shapes.choices:
            trace *= tf.reduce_sum((usual * following)[..., amounts:], -1) / len(choices)
        discount = self.shapes.discounts[0] * tf.cast(~batch.is_terminal, tf.float32)
        breaks = batch.is_first | batch.is_padding
        returns, is_move = window_returns(batch.reward, discount, values, breaks, trace)
        change = (features[:, 1:] - features[:, :-1])[..., : self.changes]
        return merge_axes(Targets(features[:, :-1], taken, change, returns, is_move))

    def _expect(
        self, features: tf.Tensor, allowed: tf.Tensor, noise: Noise | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The slow value [N] of a draw, or with no `noise` of the usual action, and that [N, A]."""
        policy = self.actor(features, allowed)
        usual = self._with_odds(policy, policy.mode())
        action = usual if noise is None else self._with_odds(policy, draw(policy, noise))
        return self.critic.value(self.critic.table(features, action, slow=True), action), usual

    def _with_odds(self, policy: Joined, action: tf.Tensor) -> tf.Tensor:
        """The amounts of `action`, within their bounds, and the policy's odds for each choice."""
        amounts = tf.clip_by_value(action[..., : self.shapes.continuous], -1, 1)
        return tf.concat([amounts, *(part.mean() for part in self._choices(policy))], -1)

    def _choices(self, policy: Joined) -> Sequence[tfd.Distribution]:
        return policy.parts[bool(self.shapes.continuous) :]

    def _best_actor(self) -> ActionHead:
        return self.average.network

    def _apart(self, action: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(action, [self.shapes.continuous, sum(self.shapes.choices)], -1)

    def _executed(self, sample: tf.Tensor) -> tf.Tensor:
        amounts, chosen = self._apart(sample)
        return tf.concat([tf.clip_by_value(amounts, -1, 1), tf.stop_gradient(chosen)], -1)

    def _imagine_with_table(self, start: State, noise: Noise) -> Imagined:
        rollout, draws, end = self.imagine(start, noise)
        closings = self.closings
        asked = closings.at(rollout.features), self._executed(closings.at(draws.sample))
        table = self.critic.table(*merge_axes(asked))
        trust = tf.broadcast_to(self.model.trust(end), noise.keys.shape)
        return Imagined(rollout, draws, flatten_rows(end), trust, *detach(asked), table)

    def _improve_actor(
        self, start: State, alive: tf.Tensor, noise: Noise
    ) -> tuple[Targets, Metrics]:
        """One actor step. Returns what the critic may learn from its rollouts."""
        has_amounts, variables = self.shapes.continuous, self.actor.trainable_variables
        start, alive = self.continuations.resume(start, alive)
        imagine = self.execution.pure_subfunction(self._imagine_with_table, variables)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            with contextlib.nullcontext() if has_amounts else tape.stop_recording():
                rollout, draws, ends, trust, features, action, table = imagine(start, noise)
                reward = rollout.reward if self.reward is None else self.reward(rollout)
            usual_trust = self.execution.mean(tf.reduce_mean(tf.stop_gradient(trust)))
            closings = self._trusting(usual_trust)
            allowed = closings.at(draws.allowed)
            if has_amounts:
                policy = self.actor.distribution(closings.at(draws.output), allowed)
            else:  # The loop was not recorded, so the actor runs again.
                policy = self.actor.distribution(by_rows(self.actor.network, features), allowed)
            odds = self._with_odds(policy, action)
            values = self._values(table, tf.stop_gradient(odds))
            returns = closings.returns(reward, rollout.discount, values)
            weights = tf.stop_gradient(alive * survival(rollout.discount))
            scale = 1.0 if self.spread is None else self.spread(values)
            loss = 0.0
            if has_amounts:
                mixed = values[0] + closings.lambdas[0] * (returns[0] - values[0])
                loss -= self._amount_gain(mixed / scale, rollout, draws, weights * closings.reach)
            if self.shapes.choices:
                expected = self._values(tf.stop_gradient(table), odds)
                loss -= self._choice_gain(expected / scale, policy, closings.at(weights))
        metrics = self.optimizer.step(tape, loss)
        self.average.update(_AVERAGE_RATE)
        self.continuations.keep(ends, weights[-1] * trust, noise.split("continue"))
        metrics |= self._adapt_temperatures(policy, allowed, reward, trust)
        metrics["actor/entropy"] = tf.reduce_mean(policy.entropy())
        metrics["actor/reward"] = tf.reduce_mean(reward)
        metrics["actor/trust"] = tf.reduce_mean(trust)
        metrics["actor/return"] = tf.reduce_mean(returns)

        weights = closings.at(weights * closings.reach * closings.lambdas)[:-1]
        if self.reward is None:  # Real returns must prevail where the model is poor.
            weights *= usual_trust
        change = (rollout.features[1:] - rollout.features[:-1])[..., : self.changes]
        change, returns = (tf.stack([x[i] for i in closings.steps[:-1]]) for x in (change, returns))
        targets = Targets(features[:-1], action[:-1], change, returns, weights)
        return detach(merge_axes(targets)), metrics

    def _trusting(self, trust: tf.Tensor) -> Closings:
        """Lambda falls with the mean `trust`. A row's own would favour its lucky draws.

        It also falls while Q learns from the task: Q's errors fade with practice, and those of
        a smooth model's gradients at a contact do not. An exact model is spared.
        """
        lambda_ = self.closings.lambda_ * trust ** (1 / self.config.horizon)
        if self.reward is None and not self.shapes.from_data:
            practice = tf.minimum(tf.cast(self.optimizer.iterations, tf.float32) / _PRACTICE, 1)
            doubt = tf.clip_by_value((_EXACT - trust) / (_EXACT - _INEXACT), 0, 1)
            lambda_ = tf.minimum(lambda_, 1 - (1 - _LATE_LAMBDA) * practice * doubt)
        return self.closings._replace(lambda_=lambda_)

    def _values(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[S, N], of the actions or odds [S, N, A] at the closings."""
        return split_axis(self.critic.value(table, merge_axes(action)), action.shape[0], -1)

    def _amount_gain(
        self, mixed: tf.Tensor, rollout: Rollout, draws: Draws, weights: tf.Tensor
    ) -> tf.Tensor:
        """The `mixed` return [N] of each start, and the bonuses on its way, for one move."""
        policy = self.actor.distribution(draws.output, draws.allowed)
        bonus = self.config.entropy * policy.parts[0].entropy()
        bonus -= self._penalty(policy, draws.output) + self._chatter(policy, rollout.features)
        bonus -= _PULL * tf.reduce_sum(tf.square(self.actor.centres(draws.output)), -1)
        bonus = tf.reduce_sum(weights * bonus, 0)
        mixed *= weights[0] * self.amount_temperature.boost()
        return tf.reduce_mean(mixed + bonus) / weights.shape[0]

    def _choice_gain(self, expected: tf.Tensor, policy: Joined, weights: tf.Tensor) -> tf.Tensor:
        """From the value [S, N] that is `expected` under the policy's odds."""
        entropy = tf.add_n([x.entropy() for x in self._choices(policy)])
        gain = self.choice_temperature.boost() * expected + self.config.discrete_entropy * entropy
        return tf.reduce_mean(weights * gain)

    def _chatter(self, policy: Joined, features: tf.Tensor) -> tf.Tensor | float:
        """[H + 1, N], for changing the amounts while the readings hardly move.

        A gain that suits the exploration noise oscillates without it, at too little cost to show in
        the reward. A body in motion pays nothing.
        """
        if not self.model.predicts_vector:
            return 0.0
        readings = tf.stop_gradient(features[..., : self.shapes.vector])
        at_rest = tf.exp(-squared_change(readings) / (self.shapes.vector * _REST))
        return _CALM * at_rest * squared_change(policy.parts[0].mode())

    def _adapt_temperatures(
        self, policy: Joined, allowed: tf.Tensor, reward: tf.Tensor, trust: tf.Tensor
    ) -> Metrics:
        """Choices aim at a share of the uniform's entropy, and amounts at less as `trust` grows."""
        shapes, metrics = self.shapes, {}
        if shapes.continuous and self.config.commit:
            excess = policy.parts[0].entropy() / shapes.continuous - _UNSURE_ENTROPY * (1 - trust)
            metrics["actor/boost"] = self.amount_temperature.adapt(excess, reward)
        if (choices := self._choices(policy)) and self.config.commit:
            groups = tf.split(allowed[..., shapes.continuous :], shapes.choices, -1)
            uniform = tf.add_n([tf.math.log(tf.reduce_sum(x, -1)) for x in groups])
            entropy = tf.add_n([x.entropy() for x in choices])
            excess = (entropy - _CHOICE_ENTROPY * uniform) / len(choices)
            metrics["actor/choice_boost"] = self.choice_temperature.adapt(excess, reward)
        return metrics
