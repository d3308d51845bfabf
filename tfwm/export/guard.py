"""Keeps values that are not finite out of an export's action and state.

`predict` can raise on them. An export cannot, and one NaN in its state would stay for good.
"""

import math

import tensorflow as tf

from tfwm.agents.observation_codec import Columns
from tfwm.agents.policy import Policy
from tfwm.ops.nests import clear, select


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
    episode's start there is nothing to go on, so bad entries are taken at their mean.

    Args:
        executed: The raw action that was really taken, if the caller gives one.
    """
    floats = {key: x for key, x in columns.items() if x.dtype.is_floating}
    unread = _any_bad(*floats.values()) if floats else tf.zeros_like(is_first)
    columns = columns | {key: _repair(x, _mean(policy, key)) for key, x in floats.items()}
    fault, state = unread | _any_bad(state), _repair(state)
    if executed is not None:
        unknown = _any_bad(executed)
        state = select(unknown, state, policy.with_previous(state, _repair(executed)))
        fault |= unknown
    blind = unread & ~is_first
    coasts = bool(floats) and policy.controller.coasts
    action, after = policy.step(
        columns,
        state,
        is_first,
        context=None if context is None else _repair(context),
        blind=blind if coasts else None,
    )
    holds = _any_bad(action, after, *([] if context is None else [context]))
    if not coasts:
        holds |= blind
    state = clear(is_first, state)
    mask = policy.codec.action_mask(columns) if policy.codec.shapes.masked else None
    action, state = select(holds, (policy.last_action(state, mask), state), (action, after))
    return action, state, fault | holds


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) < math.inf  # LiteRT has no operator for this.


def _any_bad(*tensors: tf.Tensor) -> tf.Tensor:
    """[B], from tensors [B, ...]."""
    flat = [tf.reshape(x, [-1, x.shape[1:].num_elements()]) for x in tensors]
    # Not with a logical not: optimisers make `not x < inf` into `x >= inf`, which misses NaN.
    return tf.reduce_min(tf.cast(_is_finite(tf.concat(flat, -1)), tf.float32), -1) < 0.5


def _repair(x: tf.Tensor, replacement: tf.Tensor | float = 0.0) -> tf.Tensor:
    return tf.where(_is_finite(x), x, replacement)


def _mean(policy: Policy, key: str) -> tf.Tensor | float:
    """Of a field's readings so far, or zero where they are not tracked."""
    codec = policy.codec.observations
    if key not in codec.moments:
        return 0.0
    mean = codec.moments[key].mean
    return (
        tf.reshape(mean, codec.vectors[key].shape) if key in codec.vectors else tf.reduce_mean(mean)
    )
