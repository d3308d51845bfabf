"""Keeps bad values out of an export's action and state.

`predict` can raise on them. An export cannot: one NaN in its state would stay for good, and each
runtime reads a discrete value outside its space in its own way.
"""

import math

import numpy as np
import tensorflow as tf

from tfwm.agents.flat_state import FlatState
from tfwm.agents.imagination import Imagination
from tfwm.agents.policy import Policy
from tfwm.ops.nests import clear, each, select
from tfwm.ops.noise import Noise
from tfwm.preprocess.codec import Codec
from tfwm.preprocess.observations import Columns


def guarded_step(
    policy: Policy,
    columns: Columns,
    state: tf.Tensor,
    is_first: tf.Tensor,
    executed: tf.Tensor | None = None,
    **given: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """`Policy.step`, and [B] whether the row had a fault.

    A world model bridges a bad reading with its own prediction. Any other policy repeats its last
    action and keeps its state, as do all for something bad that is `given` or a result that
    overflows. At an episode's start there is nothing to go on, so bad entries are replaced, as
    `_reading` says.

    Args:
        executed: The raw action that was really taken, if the caller gives one.
        given: The `context` and the `forecast`, where there are any.
    """
    columns, invalid = _readings(policy.codec, columns)
    fault, state = invalid | _any_bad(state), _repair(state)
    before, knows_last = clear(is_first, state), None
    if executed is not None:
        knows_last, executed = ~_any_bad(executed), _repair(executed)
        state = select(knows_last, policy.with_previous(state, executed), state)
        counts = knows_last if policy.planning.anchored else knows_last & ~is_first
        before = select(counts, policy.with_previous(before, executed), before)
        fault |= ~knows_last
    missing, coasts = invalid & ~is_first, policy.controller.coasts
    action, after = policy.step(
        columns,
        state,
        is_first,
        blind=missing if coasts else None,
        knows_last=knows_last,
        **each(_repair, given),
    )
    holds = _any_bad(action, after, *given.values())
    if not coasts:
        holds |= missing
    mask = policy.codec.action_mask(columns) if policy.codec.shapes.masked else None
    action, state = select(holds, (policy.last_action(before, mask), before), (action, after))
    return action, state, fault | holds


def guarded_filter(
    imagination: Imagination,
    flat: FlatState,
    columns: Columns,
    action: tf.Tensor,
    state: tf.Tensor,
    is_first: tf.Tensor,
) -> Columns:
    """The model's `state` after an observation, and `fault`. It bridges as `guarded_step` does."""
    columns, invalid = _readings(imagination.codec, columns)
    action, unknown = _action(imagination.codec, action)
    before = clear(is_first, _repair(state))
    key, latent = flat.unpack(before)
    action, key = clear(is_first, imagination.codec.encode_action(action)), key + 1
    expected = imagination.model.transition(latent, action, Noise(key))
    observed = imagination.estimate(latent, action, columns, key)
    after = flat.pack(key, select(invalid & ~is_first, expected, observed))
    holds = _any_bad(after)
    fault = invalid | holds | (~is_first & (unknown | _any_bad(state)))
    return {"state": select(holds, before, after), "fault": fault}


def guarded_advance(
    imagination: Imagination, flat: FlatState, action: tf.Tensor, state: tf.Tensor
) -> Columns:
    """The row of `Imagination.advance`, with `state` and `fault`."""
    action, unknown = _action(imagination.codec, action)
    before = _repair(state)
    key, latent = flat.unpack(before)
    reached, row = imagination.advance(latent, action, key + 1)
    after = flat.pack(key + 1, reached)
    floats = {name: x for name, x in row.items() if x.dtype.is_floating}
    holds = _any_bad(after, *floats.values())
    row |= each(_repair, floats)
    if "novelty" in row:
        row["novelty"] = finite_novelty(floats["novelty"])
    return row | {"state": select(holds, before, after), "fault": holds | unknown | _any_bad(state)}


def finite_novelty(novelty: tf.Tensor) -> tf.Tensor:
    """One that overflows is far from the data, so zero cannot stand in for it."""
    return _repair(novelty, 1e30)


def _action(codec: Codec, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """With bad entries at the middle of their range or the nearest choice, and [B] if any was."""
    actions = codec.actions
    finite = _repair(action, actions.low / 2 + actions.high / 2)
    repaired = tf.where(codec.spaces.is_choice, actions.clip(finite), finite)
    return repaired, _any_false(_is_finite(action), tf.equal(repaired, finite))


def _readings(codec: Codec, columns: Columns) -> tuple[Columns, tf.Tensor]:
    """`columns` with every field repaired, and [B] whether any needed it."""
    readings = {key: _reading(codec, key, columns[key]) for key in codec.spaces.observations}
    invalid = _any_false(*(valid for _, valid in readings.values()))
    return columns | {key: repaired for key, (repaired, _) in readings.items()}, invalid


def _reading(codec: Codec, key: str, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A field with its bad entries at their mean, or else zero or the nearest valid value.

    Also returns which entries were valid.
    """
    leaf = codec.spaces.observations[key]
    if leaf.stored_dtype == "uint8" and leaf.pixel_range == (0, 255):
        return x, tf.ones(tf.shape(x)[:1], tf.bool)
    if not x.dtype.is_floating:
        low, high = leaf.pixel_range
        if leaf.kind == "discrete":
            low, high = np.array([leaf.low, leaf.high], np.int32).reshape(2, *leaf.shape)
        given = tf.cast(x, tf.int32)
        nearest = tf.minimum(tf.maximum(given, low), high)
        return tf.cast(nearest, x.dtype), tf.equal(given, nearest)
    moments = codec.observations.moments.get(key)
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
    flat = [tf.reshape(tf.cast(x, tf.float32), _by_row(x)) for x in flags]
    # Not with a logical not: optimisers make `not x < inf` into `x >= inf`, which misses NaN.
    return tf.reduce_min(tf.concat(flat, -1), -1) < 0.5


def _by_row(x: tf.Tensor) -> list[int | tf.Tensor]:
    size = x.shape[1:].num_elements()
    return [tf.shape(x)[0], -1] if size is None else [-1, size]


def _repair(x: tf.Tensor, replacement: tf.Tensor | float = 0.0) -> tf.Tensor:
    return tf.where(_is_finite(x), x, replacement)
