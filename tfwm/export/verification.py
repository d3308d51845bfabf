"""Runs an export beside the live agent, before anything is written."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfwm.agents.policy import Policy
from tfwm.core.errors import RunError
from tfwm.core.rows import Array, Rows
from tfwm.execution.graphs import few_rows
from tfwm.export.graph import action_dtype, signatures, takes_action

ACTION_TOLERANCE = 1e-3  # As a share of each action's range.
STATE_TOLERANCE = 1e-2
CHECKED_STEPS = 10
EPISODE_STEPS = 5  # Odd, so that each signature begins an episode as they take turns.
MOST_TIPPED = 3


def verify(live: Policy, serve: Callable[[str, Rows], Rows], rows: int) -> None:
    """Compares every signature of `serve` with `live` on made-up observations, across a reset.

    Rounding can tip a sample or an argmax. So both start each step from the agent's state, and a
    step that differs is tried on other observations: a fault differs again, and chance does not.
    """
    rng, names = np.random.default_rng(0), signatures(live)
    state, step, tipped = live.initial(rows), 0, 0
    with _plain_float32():
        while step < CHECKED_STEPS:
            name = names[step % len(names)]
            inputs = {key: _observation(live, key, rows, rng) for key in live.observation_specs}
            inputs |= {"state": state, "is_first": np.full(rows, step % EPISODE_STEPS == 0)}
            if live.context_size:
                inputs["context"] = rng.standard_normal((rows, live.context_size), np.float32)
            if live.codec.needs_mask:
                inputs["action_mask"] = rng.random((rows, sum(live.codec.spaces.choices))) < 0.5
            if takes_action(name):
                inputs |= _previous_action(live, rows, rng)
            action, after = _act(live, inputs)
            difference = _difference(live, serve(name, inputs), action, after)
            if not difference:
                state, step = after, step + 1
            elif (tipped := tipped + 1) > MOST_TIPPED:
                raise RunError(
                    f"The export's {name} does not reproduce the agent ({difference}), so "
                    "nothing was written. If the agent has parts of your own, make all that "
                    "they learn or draw at random with `scope.variable` and `noise`."
                )
        _require_guard(live, lambda changes: serve(name, inputs | changes), inputs)


def _require_guard(live: Policy, serve: Callable[[Rows], Rows], inputs: Rows) -> None:
    """A converter may assume that numbers are finite, and so optimise the guard away."""
    floats = [key for key in live.observation_specs if inputs[key].dtype == np.float32]
    if not floats:
        return
    outputs = serve({key: np.full_like(inputs[key], np.nan) for key in floats})
    if not (outputs["fault"].all() and all(np.isfinite(x).all() for x in outputs.values())):
        raise RunError("The export does not catch a reading of NaN, so nothing was written.")


@contextlib.contextmanager
def _plain_float32() -> Iterator[None]:
    """Has the agent's own layers compute as an export does: no 16-bit types, TF32 or XLA.

    Each of those changes results by enough to tip samples, so no tolerance would be sound.
    """
    tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    eager = tf.config.functions_run_eagerly()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.run_functions_eagerly(True)
    try:
        with few_rows():
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(tf32)
        tf.config.run_functions_eagerly(eager)


def _act(live: Policy, inputs: Rows) -> tuple[Array, Array]:
    """What `predict` would answer to a signature's inputs, with the action flat."""
    spaces, state = live.codec.spaces, tf.constant(inputs["state"])
    if spaces.action[0].key("previous_action") in inputs:
        state = live.with_previous(state, tf.constant(_flat(live, inputs, "previous_action")))
    keys = inputs.keys() & {*live.observation_specs, "action_mask"}
    columns = {key: tf.constant(inputs[key]) for key in sorted(keys)}
    context = tf.constant(inputs["context"]) if "context" in inputs else None
    action, state = live.step(columns, state, tf.constant(inputs["is_first"]), context=context)
    return spaces.flatten_action(spaces.nest_action(action.numpy())), state.numpy()


def _difference(live: Policy, outputs: Rows, action: Array, state: Array) -> str:
    """In words; empty if there is none to speak of."""
    ranges = np.maximum(live.codec.actions.high - live.codec.actions.low, 1e-6)
    error = np.max(np.abs(_flat(live, outputs, "action") - action) / ranges)
    if not error <= ACTION_TOLERANCE:
        return f"its actions are off by {error:.2g} of their range"
    if not np.allclose(outputs["state"], state, STATE_TOLERANCE, STATE_TOLERANCE):
        return f"its state is off by {np.max(np.abs(outputs['state'] - state)):.2g}"
    return ""


def _flat(live: Policy, named: Rows, prefix: str) -> Array:
    parts = [named[leaf.key(prefix)].reshape(-1, leaf.size) for leaf in live.codec.spaces.action]
    return np.hstack(parts).astype(np.float32)


def _observation(live: Policy, key: str, rows: int, rng: np.random.Generator) -> Array:
    leaf = live.codec.spaces.observations[key]
    values: Array
    if leaf.kind == "discrete":
        values = np.add(leaf.low, rng.integers(leaf.choices, size=(rows, leaf.size)))
    elif leaf.stored_dtype == "uint8":
        values = rng.integers(*leaf.pixel_range, size=(rows, leaf.size), endpoint=True)
    else:
        values = rng.standard_normal((rows, leaf.size))
        if leaf.kind == "vector" and (moments := live.codec.observations.moments.get(key)):
            values = moments.mean.numpy() + moments.std.numpy() * values
    return values.reshape(rows, *leaf.shape).astype(leaf.stored_dtype)


def _previous_action(live: Policy, rows: int, rng: np.random.Generator) -> Rows:
    named = {}
    for leaf in live.codec.spaces.action:
        values = rng.uniform(leaf.low, leaf.high, (rows, leaf.size)).reshape(rows, *leaf.shape)
        dtype = action_dtype(leaf)
        values = np.rint(values) if dtype == "int32" else values
        named[leaf.key("previous_action")] = values.astype(dtype)
    return named
