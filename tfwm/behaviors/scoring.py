"""What plans are worth in a world model.

Axes: B rows, S plans, P particles, N = B * S * P, H steps, A action entries, D vector entries.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.behaviors.objectives import Context, Measure, Move, measure_around, point_of
from tfwm.config.schema import Config
from tfwm.contracts import Guide, State, WorldModel
from tfwm.execution.loops import repeat
from tfwm.nn.actions import restrict
from tfwm.ops.nests import each, merge_axes, repeat_rows, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.planning import replace_non_finite

_PROBABLY_ENDED = 0.05  # Below this chance of going on, a predicted excess is not believed.


class Caution(NamedTuple):
    """A step pays `weight` times the square of its novelty above `allowed`."""

    allowed: tf.Tensor  # [B, H]
    weight: tf.Tensor  # [B]


class Outlook(NamedTuple):
    """What all plans of a decision are judged under. A part that does not apply is empty."""

    context: Context = ()  # [B, H, C]
    offset: tf.Tensor | tuple[()] = ()  # [B, D], see `WorldModel.expect`
    caution: Caution | tuple[()] = ()


class Progress(NamedTuple):
    """Where N imagined rollouts stand."""

    state: State
    total: tf.Tensor  # [N], the return so far
    weight: tf.Tensor  # [N], of the next reward
    alive: tf.Tensor  # [N], the chance that the task goes on
    held: tf.Tensor  # [N], the discounted objective where it has ended, times the chance of that
    excess: tf.Tensor  # [N], over the constraint: undiscounted, by the chance of getting there


class Scorer:
    """Imagines plans, and sums the model's rewards or an `objective` along them.

    Attributes:
        on_mean: Whether it follows the model's mean, and not draws of its noise.
    """

    _holds_nothing = True

    def __init__(
        self,
        config: Config,
        model: WorldModel,
        guide: Guide,
        objective: Measure | None,
        constraint: Measure | None,
    ) -> None:
        self.config, self.model, self.guide = config.mppi, model, guide
        self.objective, self.constraint = objective, constraint
        is_aimed = bool(objective or constraint)
        self.on_mean = model.knows_limits and is_aimed and self.config.particles == 1

    def __call__(
        self, state: State, plans: tf.Tensor, common: Noise, outlook: Outlook | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The imagined return of `plans` [B, S, H, A] and their excess over the constraint, [B, S].

        The model's rewards are closed with the guide's value. An objective instead keeps the value
        at which the task ended, so that no offset in it makes ending worth seeking or avoiding.
        """
        model, (count, horizon), particles = self.model, plans.shape[1:3], self.config.particles
        copies = count * particles
        actions = repeat_rows(merge_axes(plans), particles)
        common = merge_axes(repeat_rows(common.expand(particles), count))
        context, offset, caution = repeat_rows(outlook or Outlook(), copies)

        def earn(weight: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
            # What a model predicts after a termination is arbitrary, and may not even be finite.
            return tf.where(tf.equal(weight, 0), 0.0, weight * amount)

        def step(state: State, action: tf.Tensor, noise: Noise) -> tuple[State, ...]:
            if not self.on_mean:
                return model.step(state, action, noise)
            reached = self.expect(state, action, offset)
            return reached, *model.outcome(state, action, reached)

        def advance(time: tf.Tensor, progress: Progress, step: Any = step) -> Progress:
            state, total, weight, alive, held, excess = progress
            action = tf.gather(actions, time, axis=1)
            if model.shapes.masked:
                step_noise = common.split(time).split("allowed")
                action = restrict(model.shapes, action, model.action_mask(state), step_noise)
            reached, reward, discount = step(state, action, common.split(time))
            gamma = model.discount(state)
            if self.objective or self.constraint:
                now = each(lambda x: tf.gather(x, time, axis=1), context)
                move = Move(model.decode(reached), action, now)
            if self.objective:
                reward = self.objective(move)
                total, held = total + held, gamma * held + earn(weight, (gamma - discount) * reward)
            if self.constraint:
                value = self.constraint(move)
                over = tf.where(value <= 0, 0.0, value)  # NaN stays, and so is not feasible.
                excess += earn(tf.where(alive > _PROBABLY_ENDED, alive, 0.0), over)
                alive *= discount / tf.maximum(gamma, 1e-6)
            if caution:
                allowed = tf.gather(caution.allowed, time, axis=1)
                beyond = self.novelty(state, action, reached) - allowed
                reward -= caution.weight * tf.square(tf.nn.relu(beyond))
            total += earn(weight, reward)
            return Progress(reached, total, weight * discount, alive, held, excess)

        def expected(amount: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(split_axis(amount, -1, count, particles), -1)

        zeros = tf.zeros_like(common.keys, tf.float32)
        start = Progress(repeat_rows(state, copies), zeros, zeros + 1, zeros + 1, zeros, zeros)
        begun = 0
        if model.branches:
            start = advance(0, start, lambda _, action, __: model.branch(state, action, copies))
            begun = 1
        end = repeat(lambda time, progress: advance(begun + time, progress), start, horizon - begun)
        total = end.total
        if not self.objective:
            total += earn(end.weight, self.guide.value(end.state, common.split("value")))
        return expected(total), expected(end.excess)

    def expect(self, state: State, action: tf.Tensor, offset: tf.Tensor | tuple[()]) -> State:
        return self.model.expect(state, action, offset if tf.is_tensor(offset) else None)

    def novelty(self, state: State, action: tf.Tensor, reached: State) -> tf.Tensor:
        """[N]. The state reached counts too, or a plan would always put off its way back."""
        return tf.maximum(self.model.novelty(state, action), self.model.novelty(reached, action))

    def discounts(self, state: State) -> tf.Tensor:
        """Broadcasts to [B, H]: the weight of each step, if the task goes on."""
        steps = np.arange(self.config.horizon, dtype=np.float32)
        return tf.reshape(self.model.discount(state), [-1, 1]) ** steps

    def caution(self, state: State, holding: tf.Tensor, context: Context) -> Caution:
        """Charges only for novelty that the plan `holding` [B, H, A] does not have here and now.

        So a state or a disturbance outside the data costs nothing by itself, and to stay where a
        load has pushed the plant is free. The weight follows the objective, whatever its units.
        """
        horizon = holding.shape[1]
        novelty = self.model.novelty(repeat_rows(state, horizon), merge_axes(holding))
        allowed = tf.maximum(split_axis(novelty, -1, horizon), 1.0)
        stake = tf.ones_like(allowed[:, 0])  # Rewards are normalised.
        if self.objective:
            point = point_of(self.model, state, holding[:, 0])
            axes = np.eye(point.shape[-1], dtype=np.float32)
            steps, now = np.vstack([0 * axes[0], axes, -axes]), each(lambda x: x[:, 0], context)
            values = measure_around(self.objective, self.model.shapes, point, steps, now)
            stake = tf.reduce_sum(replace_non_finite(tf.abs(values - values[:, :1]), 0.0), 1) / 2
        return Caution(allowed, self.config.caution * stake)
