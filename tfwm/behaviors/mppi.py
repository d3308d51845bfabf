"""Model predictive path integral control as in TD-MPC2 (Hansen, Su and Wang, 2024), over any model.

Axes: B rows, S sampled plans, G of them from the guide, H steps, A action entries.
"""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.behaviors.gauss_newton import GaussNewton
from tfwm.behaviors.moves import Moves
from tfwm.behaviors.objectives import Measure, load_planner_function
from tfwm.behaviors.scoring import Outlook, Scorer
from tfwm.config.registry import find_behavior
from tfwm.config.schema import Config, MPPIConfig
from tfwm.contracts import (
    Anchor,
    Behavior,
    Experience,
    Feedback,
    Guide,
    Planning,
    State,
    WorldModel,
)
from tfwm.core.errors import UsageError
from tfwm.execution.graphs import few_rows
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


class Search(NamedTuple):
    """A distribution over plans, and the plan to follow if the search stops here.

    In a one-hot group, `mean` holds probabilities and `std` the weight of a uniform choice.
    """

    mean: tf.Tensor  # [B, H, A]
    std: tf.Tensor  # [B, H, A]
    plan: tf.Tensor  # [B, H, A]


def make_planner(scope: Scope, config: Config, model: WorldModel) -> "MPPI":
    """The planner has no weights of its own, so a run can switch it on or off afterwards."""
    guide = scope.make(find_behavior(config, config.mppi.guide), config, model)
    if not isinstance(guide, Guide) and not config.mppi.objective:
        raise UsageError(f"mppi.guide is {config.mppi.guide}, which is not a tfwm.Guide.")
    functions = (
        load_planner_function(config, key, model) for key in ("mppi.objective", "mppi.constraint")
    )
    return MPPI(config, model, guide, *functions)


def _beside_gauss_newton(settings: MPPIConfig) -> MPPIConfig:
    """A smaller search, since sampling then only has to find a better optimum, not to settle it."""
    samples = max(settings.samples // 2, settings.elites, settings.guided)
    return dataclasses.replace(
        settings, iterations=max(settings.iterations - 2, 1), samples=samples
    )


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
        self.smoothness = config.smoothness
        self.trains_model, self.takes_previous = guide.trains_model, bool(config.smoothness)
        self.default_context = settings.context if self.keeps_best else None
        self.score = Scorer(config, model, guide, objective, constraint)
        self.moves = Moves(config, shapes) if settings.move_cost or settings.max_move else None
        self.is_cautious = bool(model.knows_limits and settings.caution)
        self.gauss_newton = None
        if settings.gauss_newton and objective and self.score.on_mean:
            refiner = GaussNewton(self.score, self.moves, self.smoothness)
            self.gauss_newton = refiner if refiner.is_affordable else None
        if self.gauss_newton and not shapes.choices:  # Those are left to the sampling.
            settings = _beside_gauss_newton(settings)
        self.config = settings
        self.planning_needs = Planning(
            settings.horizon,
            previews=settings.preview,
            anchored=bool(self.moves or self.is_cautious or self.score.on_mean),
            limited=bool(settings.max_move),
            on_mean=self.score.on_mean,
            offset_rate=settings.offset_rate if self.score.on_mean else 0.0,
        )

    def initial(self, rows: int | tf.Tensor) -> tf.Tensor:
        return tf.zeros([rows, self.config.horizon, self.model.shapes.action])

    def act(
        self, state: State, carry: tf.Tensor, noise: Noise, *, sample: bool, **given: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`given` is what `Behavior` and `Planning` describe."""
        # Precise actions come from small differences between plans, which 16 bits would hide.
        with few_rows() if self.score.on_mean else contextlib.nullcontext():
            return self._search(state, carry, noise, sample, **given)

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        return self.guide.update(experience, noise)

    def _search(
        self,
        state: State,
        carry: tf.Tensor,
        noise: Noise,
        sample: bool,
        context: tf.Tensor | None = None,
        previous: tf.Tensor | None = None,
        forecast: tf.Tensor | None = None,
        anchor: Anchor | None = None,
        offset: tf.Tensor | tuple[()] = (),
    ) -> tuple[tf.Tensor, tf.Tensor]:
        config, shapes = self.config, self.model.shapes
        allowed = self.model.action_mask(state)
        # A task's entries hold for the whole plan, but a state's mask only for the first step.
        mask = tf.ones_like(carry) * (1.0 if shapes.masked else allowed[:, None])
        # Common random numbers in every iteration, so that no plan becomes an elite by chance.
        common = noise.split("luck")

        def admissible(plans: tf.Tensor) -> tf.Tensor:
            return self._admissible(plans, anchor, forecast)

        last = admissible(mask[:, None] * nearest_valid(shapes, carry)[:, None])[:, 0]
        if self.objective and not (config.guided or config.start_from_guide):
            proposals = last[:, None]
        else:
            proposals = mask[:, None] * self._propose(state, common, noise.split("guide"))
            proposals = admissible(proposals)
        outlook = Outlook(context if context is not None and context.shape[2] else (), offset)
        if self.is_cautious and anchor and not sample:  # Collecting is how the data grows.
            holding = admissible(tf.zeros_like(last[:, None]) + anchor.action[:, None, None])[:, 0]
            outlook = outlook._replace(caution=self.score.caution(state, holding, outlook.context))
        suggestions = [proposals] if config.guided else []
        if self.gauss_newton and anchor:
            refined = self.gauss_newton(state, last, anchor, outlook)
            suggestions.append(nearest_valid(shapes, refined))

        def refine(iteration: tf.Tensor, search: Search) -> Search:
            step_noise = noise.split(iteration)
            plans = self._candidates(search, suggestions, step_noise.split("plans"))
            plans = admissible(mask[:, None] * plans)
            if shapes.masked:
                plans = self._restrict_first(plans, allowed, step_noise.split("first"))
            scores, excess = self.score(state, plans, common, outlook)
            if self.moves and anchor:
                costs = self.moves.cost(plans, anchor) * self.score.discounts(state)[:, None]
                scores -= tf.reduce_sum(costs, -1)
            if previous is not None:
                scores -= self.smoothness * roughness(
                    *(x[..., : shapes.controls] for x in (plans, previous))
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
            action = admissible(action[:, None, None] + tf.zeros_like(last[:, None]))[:, 0, 0]
        if self.keeps_best:
            return action, tf.concat([plan[:, 1:], plan[:, -1:]], 1)
        return action, tf.pad(mean[:, 1:], [[0, 0], [0, 1], [0, 0]])

    def _admissible(
        self, plans: tf.Tensor, anchor: Anchor | None, forecast: tf.Tensor | None
    ) -> tf.Tensor:
        """`plans` [B, S, H, A] within the limits on moves, and with the coming disturbances."""
        if self.moves and anchor:
            plans = self.moves.limit(plans, anchor)
        if forecast is None:
            return plans
        return tf.where(self.model.shapes.is_disturbance, forecast[:, None], plans)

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

    def _candidates(self, search: Search, suggestions: list[tf.Tensor], noise: Noise) -> tf.Tensor:
        """[B, S, H, A]: `suggestions` and fresh draws, or all plans if there are that few."""
        config, mean, std = self.config, search.mean[:, None], search.std[:, None]
        if self.exhaustive:
            return tf.zeros_like(mean) + every_plan(self.model.shapes.choices, config.horizon)
        plans, count = [*suggestions], config.samples - config.guided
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
