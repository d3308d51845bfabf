"""`Agent.predict` and `Agent.imagine`: native observations and actions in, the same out."""

from typing import Any

import numpy as np

from tfwm.agents.dreams import Dreams
from tfwm.agents.policy import Policy
from tfwm.api.inputs import read_action, read_observation
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, index_rows


def predict(
    policy: Policy,
    observation: Any,
    state: Array | None,
    episode_start: Any,
    previous_action: Any,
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
    if previous_action is not None:
        executed = read_action(spaces, previous_action, "previous_action", leading)
        state = policy.with_previous(state, executed.reshape(size, -1)).numpy()
    assert state is not None
    state = state if rng is None else policy.reseed(state, rng)
    action, state = policy(rows, state, np.broadcast_to(starts, size).astype(bool))
    return (
        (spaces.nest_action(action), state)
        if leading
        else (spaces.nest_action(action[0]), state[0])
    )


def imagine(
    dreams: Dreams, observations: Any, actions: Any, future_actions: Any, seed: int
) -> dict[str, Any]:
    spaces = dreams.codec.spaces
    rows, leading = read_observation(spaces, observations)
    if len(leading) not in (1, 2) or not leading[-1]:
        raise UsageError("observations must be a sequence [T, ...] or a batch of them [B, T, ...].")
    *batch, seen = leading
    past = np.zeros([*batch, 0, spaces.action_size], np.float32)
    if seen > 1:
        past = read_action(
            spaces, actions, "actions (one between each two observations)", (*batch, seen - 1)
        )
    future = read_action(spaces, future_actions, "future_actions", None)
    if future.ndim != past.ndim or future.shape[:-2] != past.shape[:-2] or not future.size:
        raise UsageError(
            f"future_actions has the leading shape {list(future.shape[:-1])}; expected "
            f"{[*batch, 'H']}, with H of 1 or more."
        )
    unused = np.zeros([*batch, 1, spaces.action_size], np.float32)  # Nothing led to the first row.
    rows["action"] = np.concatenate([unused, past, future], -2)
    rows = rows if batch else index_rows(rows, None)
    predicted = dreams.open_loop(rows, seen, np.random.default_rng(seed))
    predicted = index_rows(predicted, np.s_[:, seen:] if batch else np.s_[0, seen:])
    return {
        "observations": spaces.nest_observation(predicted),
        "rewards": predicted["reward"],
        "continuation": predicted["continuation"],
    }
