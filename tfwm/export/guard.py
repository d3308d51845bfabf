"""Keeps bad values out of an export's action and state.

`predict` can raise on them. An export cannot: one NaN in its state would stay for good, and each
runtime reads a discrete value outside its space in its own way.
"""

import math

import numpy as np
import tensorflow as tf

from tfwm.agents.policy import Policy
from tfwm.ops.nests import clear, select
from tfwm.preprocess.observations import Columns


def guarded_step(
    policy: Policy,
    columns: Columns,
    state: tf.Tensor,
    is_first: tf.Tensor,
    context: tf.Tensor | None,
    executed: tf.Tensor | None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`Policy.step`, and [B] whether the row had a fault.

    A world model bridges a bad reading with its own prediction. Any other policy repeats its last
    action and keeps its state, as do all for a bad context or a result that overflows. At an
    episode's start there is nothing to go on, so bad entries are replaced, as `_reading` says.

    Args:
        executed: The raw action that was really taken, if the caller gives one.
    """
    readings = {key: _reading(policy, key, columns[key]) for key in policy.observation_specs}
    invalid = _any_false(*(valid for _, valid in readings.values()))
    columns = columns | {key: repaired for key, (repaired, _) in readings.items()}
    fault, state = invalid | _any_bad(state), _repair(state)
    if executed is not None:
        unknown = _any_bad(executed)
        state = select(unknown, state, policy.with_previous(state, _repair(executed)))
        fault |= unknown
    missing, coasts = invalid & ~is_first, policy.controller.coasts
    action, after = policy.step(
        columns,
        state,
        is_first,
        context=None if context is None else _repair(context),
        blind=missing if coasts else None,
    )
    holds = _any_bad(action, after, *([] if context is None else [context]))
    if not coasts:
        holds |= missing
    state = clear(is_first, state)
    mask = policy.codec.action_mask(columns) if policy.codec.shapes.masked else None
    action, state = select(holds, (policy.last_action(state, mask), state), (action, after))
    return action, state, fault | holds


def _reading(policy: Policy, key: str, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A field with its bad entries at their mean, or else zero or the nearest valid value.

    Also returns which entries were valid.
    """
    leaf = policy.codec.spaces.observations[key]
    if leaf.stored_dtype == "uint8" and leaf.pixel_range == (0, 255):
        return x, tf.ones(tf.shape(x)[:1], tf.bool)
    if not x.dtype.is_floating:
        low, high = leaf.pixel_range
        if leaf.kind == "discrete":
            low, high = np.array([leaf.low, leaf.high], np.int32).reshape(2, *leaf.shape)
        given = tf.cast(x, tf.int32)
        nearest = tf.minimum(tf.maximum(given, low), high)
        return tf.cast(nearest, x.dtype), tf.equal(given, nearest)
    moments = policy.codec.observations.moments.get(key)
    if moments is None:
        return _repair(x), _is_finite(x)
    is_image = leaf.kind == "image"
    mean = tf.reduce_mean(moments.mean) if is_image else tf.reshape(moments.mean, leaf.shape)
    return _repair(x, mean), _is_finite(x)


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) < math.inf  # LiteRT has no operator for this.


def _any_bad(*tensors: tf.Tensor) -> tf.Tensor:
    return _any_false(*map(_is_finite, tensors))


def _any_false(*flags: tf.Tensor) -> tf.Tensor:
    """[B], from bool tensors [B, ...]."""
    flat = [tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[1:].num_elements()]) for x in flags]
    # Not with a logical not: optimisers make `not x < inf` into `x >= inf`, which misses NaN.
    return tf.reduce_min(tf.concat(flat, -1), -1) < 0.5


def _repair(x: tf.Tensor, replacement: tf.Tensor | float = 0.0) -> tf.Tensor:
    return tf.where(_is_finite(x), x, replacement)
