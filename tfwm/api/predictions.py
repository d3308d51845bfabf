"""`Agent.predict` and `Agent.imagine`: native observations and actions in, the same out."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.agents.imagination import STD, Imagination, draw_keys, filter_keys, seeded_keys
from tfwm.agents.model_based import Belief
from tfwm.agents.policy import Policy
from tfwm.api.inputs import (
    observed_masks,
    read_action,
    read_context,
    read_count,
    read_disturbances,
    read_forecast,
    read_masks,
    read_observation,
    read_samples,
    require_finite,
    with_forecast,
)
from tfwm.contracts import State
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, index_rows
from tfwm.core.spaces import Spaces, nest
from tfwm.envs.masks import ActionMask
from tfwm.ops.noise import Noise


def predict(
    policy: Policy,
    observation: Any,
    state: Array | None,
    episode_start: Any,
    previous_action: Any,
    context: Any,
    forecast: Any,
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
    given = {} if context is None else {"context": read_context(policy, context, leading)}
    if (ahead := read_forecast(spaces, forecast, leading)).size:
        given["forecast"] = ahead
    if policy.planning.anchored:
        given["knows_last"] = np.array([previous_action is not None])
    policy = policy.given(**given) if given else policy
    assert state is not None
    state = state if rng is None else policy.reseed(state, rng)
    action, state = policy(rows, state, starts)
    if masks and not policy.codec.shapes.masked:  # It learned without, so it cannot plan for them.
        mask, action = ActionMask(spaces), action.copy()
        for row in range(size):
            mask.allowed = rows["action_mask"][row]
            action[row] = mask.legal(action[row], [])
        state = policy.with_previous(state, action[:, : spaces.controls().action_size]).numpy()
    if leading:
        return policy.nest_action(action), state
    return policy.nest_action(action[0]), state[0]


def imagine(
    imagination: Imagination,
    observations: Any,
    actions: Any,
    disturbances: Any,
    future_actions: Any,
    forecast: Any,
    samples: int | None,
    seed: int,
) -> dict[str, Any]:
    spaces, rng = imagination.codec.spaces, np.random.default_rng(seed)
    rows, leading = read_observation(spaces, observations)
    if len(leading) not in (1, 2) or not leading[-1]:
        raise UsageError("observations must be a sequence [T, ...] or a batch of them [B, T, ...].")
    *batch, seen = leading
    future = _read_plans(imagination, future_actions, forecast, batch)
    past = np.zeros([*batch, 0, spaces.controls().action_size], np.float32)
    if seen > 1:
        past = read_action(
            spaces, actions, "actions (one between each two observations)", (*batch, seen - 1)
        )
    if disturbances is None:  # Those of the present are taken to have held.
        present = future.reshape(*batch, -1, spaces.action_size)[..., :1, past.shape[-1] :]
        measured = np.repeat(present, seen - 1, -2)
    else:
        measured = read_disturbances(spaces, disturbances, (*batch, seen - 1))
    past = np.concatenate([past, measured], -1)
    unused = np.zeros([*batch, 1, spaces.action_size], np.float32)  # Nothing led to the first row.
    rows["action"] = np.concatenate([unused, past], -2)
    rows, latent = rows if batch else index_rows(rows, None), None
    size, sampled = len(rows["action"]), samples is not None
    keys = filter_keys(size, seen).numpy().T if sampled else draw_keys(rng, seen, size)
    for time in range(seen):
        row = index_rows(rows, np.s_[:, time])
        latent, _ = imagination.observe(latent, row, keys[time], likeliest=sampled)
    return _roll_out(imagination, latent, future, samples, seed, rng)


def imagine_from(
    imagination: Imagination,
    policy: Policy,
    state: Any,
    future_actions: Any,
    forecast: Any,
    samples: int | None,
    seed: int,
) -> dict[str, Any]:
    """Goes on from the `state` that `policy` returned."""
    state = np.asarray(state, np.float32)
    if state.ndim not in (1, 2) or state.shape[-1] != policy.state_size:
        raise UsageError(
            f"state has the shape {list(state.shape)}; expected [{policy.state_size}] or "
            f"[B, {policy.state_size}]. Pass the state that this agent's predict returned."
        )
    require_finite(state, "state")
    future = _read_plans(imagination, future_actions, forecast, list(state.shape[:-1]))
    carry = policy.carry(tf.constant(np.atleast_2d(state)))
    if not isinstance(carry, Belief):
        raise UsageError("This method's state is its own. Give imagine observations and actions.")
    return _roll_out(imagination, carry.model, future, samples, seed, np.random.default_rng(seed))


def name_results(spaces: Spaces, observations: Any, rows: dict[str, Any]) -> dict[str, Any]:
    """An imagination's `rows` as users get them."""
    results = {"observations": observations, "rewards": rows["reward"]}
    if STD + "reward" in rows:
        spreads = [rows[STD + key] for key in spaces.observations]
        results["observations_std"] = nest(spaces.observation, spreads)
        results["rewards_std"] = rows[STD + "reward"]
    return results | {x: rows[x] for x in ("continuation", "novelty", "features") if x in rows}


def _read_plans(
    imagination: Imagination, future_actions: Any, forecast: Any, batch: list[int]
) -> Array:
    """[*batch, H, A] or [*batch, P, H, A], with the disturbances."""
    spaces = imagination.codec.spaces
    if future_actions is None:
        raise UsageError("imagine needs future_actions.")
    future = read_action(spaces, future_actions, "future_actions", None)
    leading = list(future.shape[:-1])
    if batch not in (leading[:-1], leading[:-2]) or not leading or not future.size:
        raise UsageError(
            f"future_actions has the leading shape {leading}; expected {[*batch, 'H']}, or "
            f"{[*batch, 'P', 'H']} for P plans, with H of 1 or more."
        )
    plans = future.reshape(*(batch or [1]), -1, *future.shape[-2:])
    return with_forecast(plans, read_forecast(spaces, forecast, (*batch,))).reshape(*leading, -1)


def _roll_out(
    imagination: Imagination,
    latent: State,
    future: Array,
    samples: int | None,
    seed: int,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Imagines every plan of `future` from its own row of `latent`."""
    spaces, size = imagination.codec.spaces, len(tf.nest.flatten(latent)[0])
    plans = future.reshape(size, -1, *future.shape[-2:])
    count, horizon = plans.shape[1:3]
    if samples := read_samples(samples, size * count * imagination.row_bytes):
        keys = seeded_keys(Noise.from_seed(read_count("seed", seed)), size, horizon).numpy()
    else:
        keys = draw_keys(rng, horizon, size).T
    rows = imagination.run(latent, plans, keys, samples)
    rows = {key: x.reshape(*future.shape[:-1], *x.shape[2:]) for key, x in rows.items()}
    return name_results(spaces, spaces.nest_observation(rows), rows)
