"""Refines a plan by one Gauss-Newton step at each decision, as real-time iteration MPC does.

The model is linearised along the plan, and the objective is expanded to second order, both by
finite differences, which every export format can run. That gives a quadratic program.

Axes: B rows, H steps, A action entries, U of them continuous and ours to set, V = H * U variables,
Z entries of a `point_of`.
"""

import math

import numpy as np
import tensorflow as tf

from tfwm.behaviors.moves import UNLIMITED, Moves
from tfwm.behaviors.objectives import measure_around, measure_at, point_of
from tfwm.behaviors.scoring import Outlook, Scorer
from tfwm.contracts import Anchor, State
from tfwm.execution.loops import repeat
from tfwm.nn.quadratic import Limits, convexified, derivatives, minimize, probes
from tfwm.ops.nests import each, merge_axes, repeat_rows, split_axis
from tfwm.ops.planning import replace_non_finite

_MOST_VARIABLES, _MOST_ENTRIES = 256, 64  # Of V and Z. The cost grows with their cubes.
_NUDGE, _PROBE = 0.01, 0.1  # The differences' steps, for the model and for the objective.
_STEP_SIZES = (1.0, 0.5, 0.25, 0.1, 0.03)
_CURVATURE_DAMPING, _SLOPE_DAMPING = 3e-5, 5e-3  # The second bounds the step of a linear objective.
_BACK_OFF = 5e-4  # The constraint is kept even if every action is off by this much.
_CONSTRAINT_WEIGHT = 1e4  # Finite, since a step that no action can mend must not spoil the others.


class GaussNewton:
    """Proposes plans. The planner scores them in the model itself, so a bad step does no harm."""

    _holds_nothing = True

    def __init__(self, scorer: Scorer, moves: Moves | None, smoothness: float) -> None:
        self.scorer, self.moves, self.smoothness = scorer, moves, smoothness
        self.shapes, self.horizon = scorer.model.shapes, scorer.config.horizon
        self.free = self.shapes.controls
        self.size = self.horizon * self.free

    @property
    def is_affordable(self) -> bool:
        entries = self.shapes.vector + self.shapes.action
        return 0 < self.size <= _MOST_VARIABLES and entries <= _MOST_ENTRIES

    def __call__(
        self, state: State, plan: tf.Tensor, anchor: Anchor, outlook: Outlook
    ) -> tf.Tensor:
        """[B, S, H, A]: steps of several sizes from `plan` [B, H, A]."""
        values = self._variables(plan)
        nudges = tf.where(values > 0, -_NUDGE, _NUDGE)  # Inwards, since actions are clipped.
        nudged = self._as_plans(nudges[:, None] * np.eye(1 + self.size, self.size, -1, "f"))
        points, novelty = self._roll_out(state, plan[:, None] + nudged, outlook)

        def linearized(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """From [B, 1 + V, M] to the plan's own [B, M] and its Jacobian [B, M, V]."""
            return x[:, 0], tf.linalg.matrix_transpose(x[:, 1:] - x[:, :1]) / nudges[:, None]

        discounts = self.scorer.discounts(state)
        path = linearized(tf.reshape(points, [-1, 1 + self.size, math.prod(points.shape[2:])]))
        hessian, gradient = self._expand_objective(*path, outlook, discounts)
        changes, moved = self._changes(values, anchor)
        weights = self.smoothness + (self.moves.weights()[: self.free] if self.moves else 0.0)
        weights = tf.reshape(
            discounts[..., None] * tf.ones(self.free) * weights, [-1, self.size, 1]
        )
        priced = tf.linalg.matrix_transpose(2 * weights * changes)
        hessian += priced @ changes
        gradient += tf.squeeze(priced @ moved[..., None], -1)

        curvature, slope = _largest_row(hessian), tf.reduce_max(tf.abs(gradient), -1, True)
        damping = _CURVATURE_DAMPING * curvature + _SLOPE_DAMPING * slope + 1e-12
        identity = tf.zeros_like(hessian) + tf.eye(self.size)
        limits = [_limits(identity, -1 - values, 1 - values, math.inf)]
        if self.moves and self.moves.is_limited:
            reach = tf.tile(self.moves.reach()[: self.free], [self.horizon])
            limits.append(_limits(changes, -reach - moved, reach - moved, math.inf))
        if outlook.caution:
            value, rows = linearized(novelty)
            weight = 2 * outlook.caution.weight[:, None] * discounts
            limits.append(_limits(rows, -UNLIMITED, outlook.caution.allowed - value, weight))
        if self.scorer.constraint:
            context = merge_axes(repeat_rows(outlook.context, 1 + self.size))
            value = measure_at(self.scorer.constraint, self.shapes, merge_axes(points, 3), context)
            value, rows = linearized(tf.reshape(value, [-1, 1 + self.size, self.horizon]))
            room = -value - _BACK_OFF * tf.reduce_sum(tf.abs(rows), -1)
            weight = _CONSTRAINT_WEIGHT * (curvature + slope) / (_largest_row(rows) ** 2 + 1e-12)
            limits.append(_limits(rows, -math.inf, room, weight))
        joined = each(lambda *parts: tf.concat(parts, 1), *limits)
        step = minimize(hessian + damping[..., None] * identity, gradient, joined)
        steps = replace_non_finite(step, 0.0)[:, None] * np.array(_STEP_SIZES, "f")[:, None]
        return plan[:, None] + self._as_plans(steps)

    def _roll_out(
        self, state: State, plans: tf.Tensor, outlook: Outlook
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The points [B, S, H, Z] of `plans` [B, S, H, A], and their novelty [B, S, H]."""
        model, count, actions = self.scorer.model, plans.shape[1], merge_axes(plans)
        state, offset = repeat_rows((state, outlook.offset), count)

        def advance(time: tf.Tensor, rollout: tuple[State, tf.Tensor]) -> tuple[State, tf.Tensor]:
            state, rows = rollout
            action = tf.gather(actions, time, axis=1)
            reached = self.scorer.expect(state, action, offset)
            novelty = self.scorer.novelty(state, action, reached)
            row = [point_of(model, reached, action), novelty[:, None]]
            return reached, tf.concat([rows[1:], tf.concat(row, 1)[None]], 0)

        # A queue of fixed length, since LiteRT and ONNX lack the lists that `scan` fills.
        width = self.shapes.vector + self.shapes.action + 1
        blank = tf.zeros([self.horizon, tf.shape(actions)[0], width])
        rows = tf.transpose(repeat(advance, (state, blank), self.horizon)[1], [1, 0, 2])
        rows = split_axis(rows, -1, count)
        return rows[..., :-1], rows[..., -1]

    def _expand_objective(
        self, path: tf.Tensor, jacobian: tf.Tensor, outlook: Outlook, discounts: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The cost's Hessian [B, V, V] and gradient [B, V], along the points `path` [B, H * Z]."""
        assert self.scorer.objective
        vector, entries = self.shapes.vector, self.shapes.vector + self.shapes.action
        points = tf.reshape(path, [-1, entries])
        # Probes stay within the actions' bounds, and leave choices and disturbances alone.
        is_free = np.arange(entries) < vector + self.free
        edge = np.float32(np.where(is_free & (np.arange(entries) >= vector), 1 - _PROBE, UNLIMITED))
        centres = tf.minimum(tf.maximum(points, -edge), edge)
        steps, context = probes(is_free, _PROBE), merge_axes(outlook.context)
        costs = -measure_around(self.scorer.objective, self.shapes, centres, steps, context)
        first, second = derivatives(costs, _PROBE)
        first += second @ (points - centres)[..., None]

        by_step = convexified(second) @ tf.reshape(jacobian, [-1, entries, self.size])
        weights = tf.reshape(discounts[..., None] * tf.ones(entries), [-1, path.shape[1], 1])
        transposed = tf.linalg.matrix_transpose(weights * jacobian)
        gradient = transposed @ tf.reshape(first, [-1, path.shape[1], 1])
        return transposed @ tf.reshape(by_step, [-1, *jacobian.shape[1:]]), tf.squeeze(gradient, -1)

    def _changes(self, values: tf.Tensor, anchor: Anchor) -> tuple[tf.Tensor, tf.Tensor]:
        """The Jacobian [B, V, V] of the actions' changes, and the changes themselves [B, V]."""
        differences = np.eye(self.size, dtype="f") - np.eye(self.size, k=-self.free, dtype="f")
        before = tf.concat([anchor.action[:, : self.free], values], 1)[:, : self.size]
        return tf.zeros_like(values)[..., None] + differences, values - before

    def _variables(self, plan: tf.Tensor) -> tf.Tensor:
        return tf.reshape(plan[..., : self.free], [-1, self.size])

    def _as_plans(self, variables: tf.Tensor) -> tf.Tensor:
        """[B, S, V] to [B, S, H, A], with zeros for all other entries."""
        plans = tf.reshape(variables, [-1, variables.shape[1], self.horizon, self.free])
        return tf.pad(plans, [[0, 0], [0, 0], [0, 0], [0, self.shapes.action - self.free]])


def _limits(rows: tf.Tensor, *columns: tf.Tensor | float) -> Limits:
    return Limits(rows, *(tf.zeros_like(rows[..., 0]) + column for column in columns))


def _largest_row(matrix: tf.Tensor) -> tf.Tensor:
    """[B, 1]: the largest sum of a row's sizes."""
    return tf.reduce_max(tf.reduce_sum(tf.abs(matrix), -1), -1, keepdims=True)
