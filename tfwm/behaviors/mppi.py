"""Model predictive path integral control as in TD-MPC2 (Hansen, Su and Wang, 2024), over any model.

Axes: B rows, S sampled plans, G of them from the guide, P particles, H steps, A action entries.
"""

import dataclasses
import math
from typing import NamedTuple

import tensorflow as tf

from tfwm.contracts import Behavior, Experience, Feedback, Guide, State, WorldModel
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.registry import find_behavior
from tfwm.nn.actions import map_parts
from tfwm.nn.loops import repeat
from tfwm.nn.scope import Scope
from tfwm.ops.nests import merge_axes, repeat_rows, select, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.planning import every_plan, replace_non_finite, weigh_elites, weighted_moments

_LARGE_ACTION, _EXTRA_ITERATIONS = 20, 2


class Search(NamedTuple):
    """A distribution over plans, and the action to take if the search stops here.

    In a one-hot group, `mean` holds probabilities and `std` the weight of a uniform choice.
    """

    mean: tf.Tensor  # [B, H, A]
    std: tf.Tensor  # [B, H, A]
    action: tf.Tensor  # [B, A]


def make_planner(scope: Scope, config: Config, model: WorldModel) -> "MPPI":
    """The planner has no weights of its own, so a run can switch it on or off afterwards."""
    guide = scope.make(find_behavior(config, config.mppi.guide), config, model)
    if not isinstance(guide, Guide):
        raise UsageError(f"mppi.guide is {config.mppi.guide}, which is not a tfwm.Guide.")
    return MPPI(config, model, guide)


class MPPI(Behavior):
    """Searches for a good plan at every step. The `guide` proposes plans and values their ends.

    The carry [B, H, A] is what is left of the last plan. Only the guide learns.
    """

    def __init__(self, config: Config, model: WorldModel, guide: Guide) -> None:
        super().__init__()
        self.model, self.guide = model, guide
        own, shapes = config.mppi, model.shapes
        few_plans = math.prod(shapes.choices) ** own.horizon <= own.samples
        self.exhaustive = few_plans and not shapes.continuous and not shapes.task_actions
        if self.exhaustive:
            own = dataclasses.replace(own, iterations=1, guided=0, elites=1)
        elif shapes.action >= _LARGE_ACTION:
            own = dataclasses.replace(own, iterations=own.iterations + _EXTRA_ITERATIONS)
        self.config = own

    def initial(self, rows: int | tf.Tensor) -> tf.Tensor:
        return tf.zeros([rows, self.config.horizon, self.model.shapes.action])

    def act(
        self, state: State, carry: tf.Tensor, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        config = self.config
        mask = self.model.action_mask(state)[:, None] * tf.ones_like(carry)
        # All plans meet the same luck in every iteration, so none becomes an elite by chance.
        luck = noise.split("luck")
        proposals = mask[:, None] * self._propose(state, luck, noise.split("guide"))

        def refine(iteration: tf.Tensor, search: Search) -> Search:
            own = noise.split(iteration)
            plans = mask[:, None] * self._candidates(search, proposals, own.split("plans"))
            scores = self.score(state, plans, luck)
            indices, weights = weigh_elites(
                scores, config.elites, config.temperature, normalize=config.normalize_scores
            )
            elites = tf.gather(plans, indices, batch_dims=1)
            mean, std = weighted_moments(elites, weights)
            action = tf.gather(elites[:, :, 0], own.split("elite").choice(weights), batch_dims=1)
            # If no score is finite the search stays where it was: at first, on the guide's action.
            scored = weights[:, 0] > 0
            return select(scored, Search(mean, mask * self._bound(std), action), search)

        favourite = proposals[:, 0]
        mean = favourite if config.start_from_guide else mask * carry
        start = Search(mean, mask * config.max_std, favourite[:, 0])
        mean, std, action = repeat(refine, start, config.iterations)
        if sample:
            action = mask[:, 0] * self._draw(action, std[:, 0], noise.split("explore"))
        return action, tf.pad(mean[:, 1:], [[0, 0], [0, 1], [0, 0]])

    def update(self, experience: Experience, noise: Noise) -> Feedback:
        return self.guide.update(experience, noise)

    def score(self, state: State, plans: tf.Tensor, luck: Noise) -> tf.Tensor:
        """[B, S]: the imagined return of `plans` [B, S, H, A], closed with the guide's value."""
        (count, horizon), particles = plans.shape[1:3], self.config.particles
        actions = repeat_rows(merge_axes(plans), particles)
        luck = merge_axes(repeat_rows(luck.expand(particles), count))

        def earn(weight: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
            # What a model predicts after a termination is arbitrary, and may not even be finite.
            return tf.where(tf.equal(weight, 0), 0.0, weight * amount)

        def move(time: tf.Tensor, rollout: tuple[State, ...]) -> tuple[State, ...]:
            state, total, weight = rollout
            action = tf.gather(actions, time, axis=1)
            state, reward, discount = self.model.step(state, action, luck.split(time))
            return state, total + earn(weight, reward), weight * discount

        nothing = tf.zeros_like(luck.keys, tf.float32)
        start = (repeat_rows(state, count * particles), nothing, nothing + 1)
        state, total, weight = repeat(move, start, horizon)
        total += earn(weight, self.guide.value(state, luck.split("value")))
        return tf.reduce_mean(split_axis(total, -1, count, particles), -1)

    def _propose(self, state: State, luck: Noise, noise: Noise) -> tf.Tensor:
        """[B, G, H, A]: the guide's plans. The first, made even if G is zero, follows its mode."""
        count, horizon = max(1, self.config.guided), self.config.horizon
        follows_mode = tf.equal(tf.range(count) + tf.zeros_like(noise.keys)[:, None], 0)
        follows_mode, noise = merge_axes((follows_mode, noise.expand(count)))
        luck = merge_axes(repeat_rows(luck.expand(1), count))  # That of the first particle.

        def move(time: tf.Tensor, rollout: tuple[State, tf.Tensor]) -> tuple[State, tf.Tensor]:
            state, plans = rollout
            # Both calls run one network on one input, so the compiler keeps a single pass.
            mode, _ = self.guide.act(state, (), noise.split(time), sample=False)
            drawn, _ = self.guide.act(state, (), noise.split(time), sample=True)
            action = replace_non_finite(select(follows_mode, mode, drawn), 0.0)
            plans += tf.one_hot(time, horizon)[:, None] * action[:, None]
            return self.model.transition(state, action, luck.split(time)), plans

        blank = tf.zeros_like(noise.keys, tf.float32)[:, None, None] + self.initial(1)
        _, plans = repeat(move, (repeat_rows(state, count), blank), horizon)
        return split_axis(plans, -1, count)

    def _candidates(self, search: Search, proposals: tf.Tensor, noise: Noise) -> tf.Tensor:
        """[B, S, H, A]: the guide's plans and fresh draws, or all plans if there are that few."""
        config, mean, std = self.config, search.mean[:, None], search.std[:, None]
        if self.exhaustive:
            return tf.zeros_like(mean) + every_plan(self.model.shapes.choices, config.horizon)
        drawn = self._draw(mean, std, noise.expand(config.samples - config.guided))
        return tf.concat([proposals, drawn], 1) if config.guided else drawn

    def _draw(self, mean: tf.Tensor, std: tf.Tensor, noise: Noise) -> tf.Tensor:
        """Valid actions around `mean` [..., A], one draw for each key of `noise`."""
        shapes = self.model.shapes
        normal = noise.normal(*mean.shape[noise.keys.shape.rank :])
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
