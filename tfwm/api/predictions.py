"""`Agent.predict` and `Agent.imagine`: native observations and actions in, the same out."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.agents.imagination import Imagination
from tfwm.agents.model_based import Belief
from tfwm.agents.policy import Policy
from tfwm.api.inputs import (
    observed_masks,
    read_action,
    read_context,
    read_masks,
    read_observation,
    require_finite,
)
from tfwm.contracts import State
from tfwm.core.errors import UsageError
from tfwm.core.images import sized_like
from tfwm.core.rows import Array, Rows, index_rows, stack_rows
from tfwm.envs.masks import ActionMask
from tfwm.ops.nests import repeat_rows


def predict(
    policy: Policy,
    observation: Any,
    state: Array | None,
    episode_start: Any,
    previous_action: Any,
    context: Any,
    action_masks: Any,
    rng: np.random.Generator | None,
) -> tuple[Any, Array]:
    """With `rng`, every row gets a fresh random stream."""
    spaces = policy.codec.spaces
    rows, leading = read_observation(spaces, observation)
    if len(leading) > 1:
        raise UsageError(f"Give one observation or one batch, not leading axes {list(leading)}.")
    size, rows = (leading[0], rows) if leading else (1, index_rows(rows, None))
    starts = np.ravel(state is None or (False if episode_start is None else episode_start))
    state = policy.initial(size) if state is None else np.atleast_2d(np.asarray(state, np.float32))
    if state.shape != (size, policy.state_size) or len(starts) not in (1, size):
        raise UsageError(
            f"For {size} observation(s), state must have shape {[size, policy.state_size]} and "
            f"episode_start {size} value(s); received {list(state.shape)} and {len(starts)}. "
            "Pass the state that predict returned, or None to begin."
        )
    starts = np.broadcast_to(starts, size).astype(bool)
    require_finite(state[~starts], "state")
    state = np.where(np.isfinite(state), state, 0)  # A row that begins again has no use for it.
    if previous_action is not None:
        executed = read_action(spaces, previous_action, "previous_action", leading)
        state = policy.with_previous(state, executed.reshape(size, -1)).numpy()
    masks = observed_masks(observation) if policy.codec.shapes.masked else []
    if action_masks is not None:
        masks.append(action_masks)
    if masks:
        rows["action_mask"] = read_masks(spaces, masks, leading)
    elif policy.codec.needs_mask:
        raise UsageError(
            "This agent learned with action masks, and without one it may take a forbidden choice. "
            "Pass action_masks=info['action_mask'] or env.action_masks(), or ones to allow all."
        )
    if context is not None:
        policy = policy.given(read_context(policy, context, size))
    assert state is not None
    state = state if rng is None else policy.reseed(state, rng)
    action, state = policy(rows, state, starts)
    if masks and not policy.codec.shapes.masked:  # It learned without, so it cannot plan for them.
        mask, action = ActionMask(spaces), action.copy()
        for row in range(size):
            mask.allowed = rows["action_mask"][row]
            action[row] = mask.legal(action[row], [])
        state = policy.with_previous(state, action).numpy()
    if leading:
        return spaces.nest_action(action), state
    return spaces.nest_action(action[0]), state[0]


def imagine(
    imagination: Imagination, observations: Any, actions: Any, future_actions: Any, seed: int
) -> dict[str, Any]:
    spaces, rng = imagination.codec.spaces, np.random.default_rng(seed)
    rows, leading = read_observation(spaces, observations)
    if len(leading) not in (1, 2) or not leading[-1]:
        raise UsageError("observations must be a sequence [T, ...] or a batch of them [B, T, ...].")
    *batch, seen = leading
    past = np.zeros([*batch, 0, spaces.action_size], np.float32)
    if seen > 1:
        past = read_action(
            spaces, actions, "actions (one between each two observations)", (*batch, seen - 1)
        )
    future = _read_plans(imagination, future_actions, batch)
    unused = np.zeros([*batch, 1, spaces.action_size], np.float32)  # Nothing led to the first row.
    rows["action"] = np.concatenate([unused, past], -2)
    rows, latent = rows if batch else index_rows(rows, None), None
    for time in range(seen):
        latent, _ = imagination.observe(latent, index_rows(rows, np.s_[:, time]), rng)
    return _roll_out(imagination, latent, future, rng, like=index_rows(rows, np.s_[:, 0]))


def imagine_from(
    imagination: Imagination, policy: Policy, state: Any, future_actions: Any, seed: int
) -> dict[str, Any]:
    """Goes on from the `state` that `policy` returned."""
    state = np.asarray(state, np.float32)
    if state.ndim not in (1, 2) or state.shape[-1] != policy.state_size:
        raise UsageError(
            f"state has the shape {list(state.shape)}; expected [{policy.state_size}] or "
            f"[B, {policy.state_size}]. Pass the state that this agent's predict returned."
        )
    require_finite(state, "state")
    future = _read_plans(imagination, future_actions, list(state.shape[:-1]))
    carry = policy.carry(tf.constant(np.atleast_2d(state)))
    if not isinstance(carry, Belief):
        raise UsageError("This method's state is its own. Give imagine observations and actions.")
    return _roll_out(imagination, carry.model, future, np.random.default_rng(seed), like={})


def _read_plans(imagination: Imagination, future_actions: Any, batch: list[int]) -> Array:
    """[*batch, H, A] or [*batch, P, H, A]."""
    if future_actions is None:
        raise UsageError("imagine needs future_actions.")
    future = read_action(imagination.codec.spaces, future_actions, "future_actions", None)
    leading = list(future.shape[:-1])
    if batch not in (leading[:-1], leading[:-2]) or not leading or not future.size:
        raise UsageError(
            f"future_actions has the leading shape {leading}; expected {[*batch, 'H']}, or "
            f"{[*batch, 'P', 'H']} for P plans, with H of 1 or more."
        )
    return future


def _roll_out(
    imagination: Imagination, latent: State, future: Array, rng: np.random.Generator, like: Rows
) -> dict[str, Any]:
    """Imagines every plan of `future` from its own row of `latent`, with images `like` those."""
    plans = future.reshape(-1, *future.shape[-2:])
    count = len(plans) // len(tf.nest.flatten(latent)[0])
    latent, steps = repeat_rows(latent, count), []
    for action in plans.swapaxes(0, 1):
        latent, row = imagination.step(latent, action, rng, alike=count)
        steps.append(sized_like(row, like, 1))
    predicted = {
        key: column.swapaxes(0, 1).reshape(*future.shape[:-1], *column.shape[2:])
        for key, column in stack_rows(steps).items()
    }
    return {
        "observations": imagination.codec.spaces.nest_observation(predicted),
        "rewards": predicted["reward"],
        "continuation": predicted["continuation"],
    }
