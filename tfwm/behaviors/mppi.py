"""Model predictive path integral control as in TD-MPC2 (Hansen, Su and Wang, 2024), over any model.

Axes: B rows, S sampled plans, G of them from the guide, P particles, H steps, A action entries.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.behaviors.objectives import Measure, Move, load_planner_function
from tfwm.config.registry import find_behavior
from tfwm.config.schema import Config
from tfwm.contracts import Behavior, Experience, Feedback, Guide, State, WorldModel
from tfwm.core.errors import UsageError
from tfwm.execution.loops import repeat
from tfwm.nn.actions import map_parts, nearest_valid, restrict
from tfwm.nn.scope import Scope
from tfwm.ops.nests import merge_axes, repeat_rows, select, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.planning import (
    correlate,
    every_plan,
    feasible_first,
    replace_non_finite,
    roughness,
    weigh_elites,
    weighted_moments,
)

_LARGE_ACTION, _EXTRA_ITERATIONS = 20, 2
_FINEST, _GOLDEN = 0.1, 0.618  # The golden ratio's multiples fill [0, 1) evenly.
_PROBABLY_ENDED = 0.05  # Below this chance of going on, a predicted excess is not believed.


class Search(NamedTuple):
    """A distribution over plans, and the plan to follow if the search stops here.

    In a one-hot group, `mean` holds probabilities and `std` the weight of a uniform choice.
    """

    mean: tf.Tensor  # [B, H, A]
    std: tf.Tensor  # [B, H, A]
    plan: tf.Tensor  # [B, H, A]


class Progress(NamedTuple):
    """Where N imagined rollouts stand."""

    state: State
    total: tf.Tensor  # [N], the return so far
    weight: tf.Tensor  # [N], of the next reward
    alive: tf.Tensor  # [N], the chance that the task goes on
    held: tf.Tensor  # [N], the discounted objective where it has ended, times the chance of that
    excess: tf.Tensor  # [N], over the constraint: undiscounted, by the chance of getting there


def make_planner(scope: Scope, config: Config, model: WorldModel) -> "MPPI":
    """The planner has no weights of its own, so a run can switch it on or off afterwards."""
    guide = scope.make(find_behavior(config, config.mppi.guide), config, model)
    if not isinstance(guide, Guide) and not config.mppi.objective:
        raise UsageError(f"mppi.guide is {config.mppi.guide}, which is not a tfwm.Guide.")
    functions = (
        load_planner_function(config, key, model) for key in ("mppi.objective", "mppi.constraint")
    )
    return MPPI(config, model, guide, *functions)


class MPPI(Behavior):
    """Searches for a good plan at every step. The `guide` proposes plans and values their ends.

    The carry [B, H, A] is what is left of the last plan. Only the guide learns.

    Args:
        objective: Replaces the model's reward, and with it the guide's value.
        constraint: A plan that keeps it at or below zero beats any other, then the least excess.
    """

    def __init__(
        self,
        config: Config,
        model: WorldModel,
        guide: Guide,
        objective: Measure | None = None,
        constraint: Measure | None = None,
    ) -> None:
        super().__init__()
        self.model, self.guide = model, guide
        self.objective, self.constraint = objective, constraint
        # The published search draws an elite and then forgets it, which could lose a feasible plan.
        self.keeps_best = bool(objective or constraint)
        settings, shapes = config.mppi, model.shapes
        few_plans = math.prod(shapes.choices) ** settings.horizon <= settings.samples
        self.exhaustive = few_plans and not shapes.continuous and not shapes.task_actions
        if self.exhaustive:
            settings = dataclasses.replace(settings, iterations=1, guided=0, elites=1)
        elif shapes.action >= _LARGE_ACTION:
            settings = dataclasses.replace(
                settings, iterations=settings.iterations + _EXTRA_ITERATIONS
            )
        self.config, self.smoothness = settings, config.smoothness
        self.trains_model, self.takes_previous = guide.trains_model, bool(config.smoothness)
        self.default_context = settings.context if self.keeps_best else None

    def initial(self, rows: int | tf.Tensor) -> tf.Tensor:
        return tf.zeros([rows, self.config.horizon, self.model.shapes.action])

    def act(
        self,
        state: State,
        carry: tf.Tensor,
        noise: Noise,
        *,
        sample: bool,
        context: tf.Tensor | None = None,
        previous: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """With the `previous` action [B, A], plans pay for changing it."""
        config, shapes = self.config, self.model.shapes
        allowed = self.model.action_mask(state)
        # A task's entries hold for the whole plan, but a state's mask only for the first step.
        mask = tf.ones_like(carry) * (1.0 if shapes.masked else allowed[:, None])
        # Common random numbers in every iteration, so that no plan becomes an elite by chance.
        common = noise.split("luck")
        last = mask * nearest_valid(self.model.shapes, carry)
        if self.objective and not (config.guided or config.start_from_guide):
            proposals = last[:, None]
        else:
            proposals = mask[:, None] * self._propose(state, common, noise.split("guide"))

        def refine(iteration: tf.Tensor, search: Search) -> Search:
            step_noise = noise.split(iteration)
            plans = mask[:, None] * self._candidates(search, proposals, step_noise.split("plans"))
            if shapes.masked:
                plans = self._restrict_first(plans, allowed, step_noise.split("first"))
            scores, excess = self.score(state, plans, common, context)
            if previous is not None:
                scores -= self.smoothness * roughness(
                    *(x[..., : shapes.continuous] for x in (plans, previous))
                )
            if self.constraint:
                scores = feasible_first(scores, excess)
            indices, weights = weigh_elites(
                scores, config.elites, config.temperature, normalize=config.normalize_scores
            )
            elites = tf.gather(plans, indices, batch_dims=1)
            mean, std = weighted_moments(elites, weights)
            plan = elites[:, 0]
            if not self.keeps_best:
                plan = tf.gather(elites, step_noise.split("elite").choice(weights), batch_dims=1)
            # If no score is finite the search stays where it was: at first, on the guide's plan.
            scored = weights[:, 0] > 0
            return select(scored, Search(mean, mask * self._bound(std), plan), search)

        favourite = proposals[:, 0]
        mean = favourite if config.start_from_guide else mask * carry
        start = Search(mean, mask * config.max_std, last if self.keeps_best else favourite)
        mean, std, plan = repeat(refine, start, config.iterations)
        action = plan[:, 0]
        if sample and not self.constraint:  # Noise would undo what the search has checked.
            action = mask[:, 0] * self._draw(action, std[:, 0], noise.split("explore"))
        if self.keeps_best:
            return action, tf.concat([plan[:, 1:], plan[:, -1:]], 1)
        return action, tf.pad(mean[:, 1:], [[0, 0], [0, 1], [0, 0]])

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        return self.guide.update(experience, noise)

    def score(
        self, state: State, plans: tf.Tensor, common: Noise, context: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The imagined return of `plans` [B, S, H, A] and their excess over the constraint, [B, S].

        The model's rewards are closed with the guide's value. An objective instead keeps the value
        at which the task ended, so that no offset in it makes ending worth seeking or avoiding.
        """
        model, (count, horizon), particles = self.model, plans.shape[1:3], self.config.particles
        copies = count * particles
        actions = repeat_rows(merge_axes(plans), particles)
        common = merge_axes(repeat_rows(common.expand(particles), count))
        if context is not None and context.shape[1]:
            context = repeat_rows(context, copies)
        else:
            context = tf.zeros([tf.shape(actions)[0], 0])

        def earn(weight: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
            # What a model predicts after a termination is arbitrary, and may not even be finite.
            return tf.where(tf.equal(weight, 0), 0.0, weight * amount)

        def advance(time: tf.Tensor, progress: Progress, step: Any = model.step) -> Progress:
            state, total, weight, alive, held, excess = progress
            action = tf.gather(actions, time, axis=1)
            if model.shapes.masked:
                step_noise = common.split(time).split("allowed")
                action = restrict(model.shapes, action, model.action_mask(state), step_noise)
            reached, reward, discount = step(state, action, common.split(time))
            move, gamma = Move(state, action, reached, context), model.discount(state)
            if self.objective:
                reward = self.objective(move)
                total, held = total + held, gamma * held + earn(weight, (gamma - discount) * reward)
            if self.constraint:
                value = self.constraint(move)
                over = tf.where(value <= 0, 0.0, value)  # NaN stays, and so is not feasible.
                excess += earn(tf.where(alive > _PROBABLY_ENDED, alive, 0.0), over)
                alive *= discount / tf.maximum(gamma, 1e-6)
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

    def _restrict_first(self, plans: tf.Tensor, allowed: tf.Tensor, noise: Noise) -> tf.Tensor:
        """`plans` [B, S, H, A], with first choices that are `allowed` [B, A]."""
        count = plans.shape[1]
        first, noise = merge_axes((plans[:, :, 0], noise.expand(count)))
        first = restrict(self.model.shapes, first, repeat_rows(allowed, count), noise)
        return tf.concat([split_axis(first, -1, count)[:, :, None], plans[:, :, 1:]], 2)

    def _propose(self, state: State, common: Noise, noise: Noise) -> tf.Tensor:
        """[B, G, H, A]: the guide's plans. The first, made even if G is zero, follows its mode."""
        count, horizon = max(1, self.config.guided), self.config.horizon
        follows_mode = tf.equal(tf.range(count) + tf.zeros_like(noise.keys)[:, None], 0)
        follows_mode, noise = merge_axes((follows_mode, noise.expand(count)))
        common = merge_axes(repeat_rows(common.expand(1), count))  # That of the first particle.

        def move(time: tf.Tensor, rollout: tuple[State, tf.Tensor]) -> tuple[State, tf.Tensor]:
            state, plans = rollout
            # Both calls run one network on one input, so the compiler keeps a single pass.
            mode, _ = self.guide.act(state, (), noise.split(time), sample=False)
            drawn, _ = self.guide.act(state, (), noise.split(time), sample=True)
            action = replace_non_finite(select(follows_mode, mode, drawn), 0.0)
            plans += tf.one_hot(time, horizon)[:, None] * action[:, None]
            return self.model.transition(state, action, common.split(time)), plans

        blank = tf.zeros_like(noise.keys, tf.float32)[:, None, None] + self.initial(1)
        _, plans = repeat(move, (repeat_rows(state, count), blank), horizon)
        return split_axis(plans, -1, count)

    def _candidates(self, search: Search, proposals: tf.Tensor, noise: Noise) -> tf.Tensor:
        """[B, S, H, A]: the guide's plans and fresh draws, or all plans if there are that few."""
        config, mean, std = self.config, search.mean[:, None], search.std[:, None]
        if self.exhaustive:
            return tf.zeros_like(mean) + every_plan(self.model.shapes.choices, config.horizon)
        plans, count = [proposals] if config.guided else [], config.samples - config.guided
        if self.keeps_best:
            plans.append(nearest_valid(self.model.shapes, tf.stack([search.plan, search.mean], 1)))
            # Near a limit only small changes stay feasible. So draws come in all sizes, around
            # points from the mean to the best plan, which at first is what is left of the last.
            places = np.arange(count, dtype=np.float32)[:, None, None]
            mean += places * _GOLDEN % 1 * (search.plan[:, None] - mean)
            std *= _FINEST ** (places / max(count, 1))
        drawn = self._draw(mean, std, noise.expand(count), config.correlation)
        return tf.concat([*plans, drawn], 1)

    def _draw(
        self, mean: tf.Tensor, std: tf.Tensor, noise: Noise, correlation: float = 0.0
    ) -> tf.Tensor:
        """Valid actions around `mean` [..., A], one draw for each key of `noise`."""
        shapes = self.model.shapes
        normal = noise.normal(*mean.shape[noise.keys.shape.rank :])
        normal = correlate(normal, correlation) if correlation else normal
        offset = map_parts(shapes, normal, tf.identity, lambda _, x: tf.ones_like(x) / x.shape[-1])
        return map_parts(
            shapes,
            mean + std * offset,
            lambda values: tf.clip_by_value(values, -1, 1),
            lambda index, odds: tf.one_hot(noise.split(index).choice(odds), odds.shape[-1]),
        )

    def _bound(self, std: tf.Tensor) -> tf.Tensor:
        """Keeps the elites' spread within its limits. A choice's spread is already in its mean."""
        low, high = self.config.min_std, self.config.max_std
        return map_parts(
            self.model.shapes,
            std,
            lambda values: tf.clip_by_value(values, low, high),
            lambda _, group: low * tf.ones_like(group),
        )
