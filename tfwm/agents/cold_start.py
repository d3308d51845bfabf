"""Gives a planner's model a past at an episode's first step: the plant has been at rest.

Without one, the model takes whichever action a plan begins with to have held for long, and so
mistakes what that action will do.
"""

import numpy as np
import tensorflow as tf

from tfwm.contracts import Anchor, Observation, State, WorldModel
from tfwm.nn.quadratic import convexified, derivatives, inverse, probes
from tfwm.ops.nests import merge_axes, repeat_rows, select, split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.planning import replace_non_finite

_PROBE, _DAMPING = 0.5, 1e-3


def at_rest(
    model: WorldModel,
    state: State,
    observation: Observation,
    anchor: Anchor,
    forecast: tf.Tensor | None,
    noise: Noise,
) -> tuple[State, Anchor]:
    """`state` and `anchor`, as if rows that begin had already seen `observation` a step ago.

    The action in between is the anchor's if that is known, and else the usual one in that state.
    """
    is_ours = ~model.shapes.is_disturbance

    def begin() -> tuple[State, tf.Tensor]:
        action = anchor.action
        action = action if forecast is None else tf.where(is_ours, action, forecast[:, 0])
        action = select(anchor.is_known > 0, action, _least_novel(model, state, action, is_ours))
        rested = model.estimate(state, action, observation, noise), action
        return select(anchor.is_first, rested, (state, anchor.action))

    state, action = tf.cond(tf.reduce_any(anchor.is_first), begin, lambda: (state, anchor.action))
    return state, anchor._replace(action=action, is_known=tf.ones_like(anchor.is_known))


def _least_novel(
    model: WorldModel, state: State, action: tf.Tensor, is_ours: np.ndarray
) -> tf.Tensor:
    """[B, A], by one Newton step from `action`. A squared Mahalanobis distance needs no more."""
    steps = probes(is_ours, _PROBE)
    novelty = model.novelty(repeat_rows(state, len(steps)), merge_axes(action[:, None] + steps))
    gradient, hessian = derivatives(split_axis(tf.square(novelty), -1, len(steps)), _PROBE)
    step = inverse(convexified(hessian) + _DAMPING * tf.eye(len(is_ours))) @ gradient
    moved = action - replace_non_finite(tf.squeeze(step, -1), 0.0)
    return tf.where(is_ours, tf.clip_by_value(moved, -1, 1), action)
