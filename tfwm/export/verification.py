"""Runs an export beside the live agent, before anything is written."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfwm.agents.policy import Policy
from tfwm.core.errors import RunError
from tfwm.core.rows import Array, Rows
from tfwm.execution.graphs import few_rows
from tfwm.export.graph import ServedModel, action_dtype, signatures, takes_action
from tfwm.ops.nests import each
from tfwm.preprocess.codec import Codec

ACTION_TOLERANCE = 1e-3  # As a share of each action's range.
STATE_TOLERANCE = 1e-2
PREDICTION_TOLERANCE = 1e-3  # As a share of each output's largest entry.
CHECKED_STEPS = 10
EPISODE_STEPS = 5  # Odd, so that each signature begins an episode as they take turns.
MOST_TIPPED = 3
_ROUNDINGS, _ROUNDING, _MOST_ROUNDED = 8, 1e-6, 3.0


def verify(live: Policy | ServedModel, serve: Callable[[str, Rows], Rows], rows: int) -> None:
    """Compares every signature of `serve` with `live` on made-up observations, across a reset.

    Rounding can tip a sample or an argmax. So both start each step from the agent's state, and a
    step that differs is tried on other observations: a fault differs again, and chance does not.
    """
    rng, names = np.random.default_rng(0), signatures(live)
    observations = live.codec.spaces.observations
    size = live.state_size if isinstance(live, Policy) else live.flat.size
    state, step, tipped = np.zeros([rows, size], np.float32), 0, 0
    with _plain_float32():
        while step < CHECKED_STEPS:
            name = names[step % len(names)]
            inputs = {key: _observation(live.codec, key, rows, rng) for key in observations}
            inputs |= {"state": state, "is_first": np.full(rows, step % EPISODE_STEPS == 0)}
            if isinstance(live, Policy):
                inputs |= _ahead(live, rows, 1 + step**2, rng)
                inputs, expected = _act(live, name, inputs, rng)
            else:
                inputs, expected = _predict(live, name, inputs, rng)
            if "is_first" in inputs:
                observing = name, inputs
            outputs = _comparable(live.codec, serve(name, inputs), expected)
            difference = _difference(live.codec, outputs, expected)
            if difference and isinstance(live, Policy) and live.planning.on_mean:
                rounded = [_rounded(live.codec, inputs, rng) for _ in range(_ROUNDINGS)]
                others = [_comparable(live.codec, serve(name, x), expected) for x in rounded]
                difference = _difference(
                    live.codec, _within(expected, [outputs, *others]), expected
                )
            if not difference:
                state, step = expected["state"], step + 1
            elif (tipped := tipped + 1) > MOST_TIPPED:
                raise RunError(
                    f"The export's {name} does not reproduce the agent ({difference}), so "
                    "nothing was written. If the agent has parts of your own, make all that "
                    "they learn or draw at random with `scope.variable` and `noise`."
                )
        _require_guard(live.codec, serve, *observing)


def _require_guard(
    codec: Codec, serve: Callable[[str, Rows], Rows], name: str, inputs: Rows
) -> None:
    """A converter may assume that numbers are finite, and so optimise the guard away."""
    floats = [key for key in codec.spaces.observations if inputs[key].dtype == np.float32]
    if not floats:
        return
    outputs = serve(name, inputs | {key: np.full_like(inputs[key], np.nan) for key in floats})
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


def _act(live: Policy, name: str, inputs: Rows, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """All of a signature's inputs, and what `predict` would answer, with the action flat."""
    codec, state, rows = live.codec, tf.constant(inputs["state"]), len(inputs["state"])
    given: Rows = {
        key: tf.constant(inputs[key]) for key in ("context", "forecast") if key in inputs
    }
    if codec.needs_mask:
        inputs["action_mask"] = rng.random((rows, sum(codec.spaces.choices))) < 0.5
    if takes_action(name):
        inputs |= _action(codec, "previous_action", rows, rng)
        state = live.with_previous(state, tf.constant(_flat(codec, inputs, "previous_action")))
        given["knows_last"] = tf.ones(rows, tf.bool)
    keys = inputs.keys() & {*live.observation_specs, "action_mask"}
    columns = {key: tf.constant(inputs[key]) for key in sorted(keys)}
    action, state = live.step(columns, state, tf.constant(inputs["is_first"]), **given)
    action = codec.spaces.controls().flatten_action(live.nest_action(action.numpy()))
    novelty = {"novelty": live.novelty(state).numpy()} if live.controller.novelty else {}
    return inputs, {"action": action, "state": state.numpy(), **novelty}


def _predict(
    live: ServedModel, name: str, inputs: Rows, rng: np.random.Generator
) -> tuple[Rows, Rows]:
    """Likewise, for the world model."""
    for prefix in ("", "previous_"):
        inputs |= _action(live.codec, f"{prefix}action", len(inputs["state"]), rng)
        inputs[f"{prefix}disturbance"] = _disturbances(live.codec, [len(inputs["state"])], rng)
    inputs = {key: inputs[key] for key in live.input_specs(name)}
    return inputs, each(np.array, live(**each(tf.constant, inputs)))


def _comparable(codec: Codec, outputs: Rows, expected: Rows) -> Rows:
    return {x: _flat(codec, outputs, x) if x == "action" else outputs[x] for x in expected}


def _rounded(codec: Codec, inputs: Rows, rng: np.random.Generator) -> Rows:
    """`inputs` with the readings changed in their last digits."""
    floats = {x: inputs[x] for x in codec.spaces.observations if inputs[x].dtype == np.float32}
    return inputs | each(lambda x: x * rng.normal(1, _ROUNDING, x.shape).astype(x.dtype), floats)


def _within(expected: Rows, outputs: list[Rows]) -> Rows:
    """The first of `outputs`, moved towards `expected` by what their own scatter explains.

    Finite differences amplify rounding, the more the further a made-up context is from the
    readings. The export cannot be nearer to the agent than to itself.
    """

    def nearest(wanted: Array, *found: Array) -> Array:
        slack = _MOST_ROUNDED * np.ptp(found, axis=0)
        return np.clip(wanted, found[0] - slack, found[0] + slack)

    return each(nearest, expected, *outputs)


def _difference(codec: Codec, outputs: Rows, expected: Rows) -> str:
    """In words; empty if there is none to speak of."""
    if "action" in expected:
        ranges = np.maximum(codec.actions.high - codec.actions.low, 1e-6)
        ranges = ranges[: expected["action"].shape[1]]
        error = np.max(np.abs(outputs["action"] - expected["action"]) / ranges)
        if not error <= ACTION_TOLERANCE:
            return f"its actions are off by {error:.2g} of their range"
    for name in sorted(expected.keys() - {"action"}):
        found, wanted = (np.asarray(x[name], np.float64) for x in (outputs, expected))
        if name in ("state", "novelty"):
            tolerance = STATE_TOLERANCE * (1 + np.abs(wanted))
        elif expected[name].dtype == np.uint8:
            tolerance = 1  # Rounding may tip a pixel.
        else:
            tolerance = PREDICTION_TOLERANCE * (1 + np.abs(wanted).max())
        if not (np.abs(found - wanted) <= tolerance).all():
            return f"its {name} is off by {np.max(np.abs(found - wanted)):.2g}"
    return ""


def _flat(codec: Codec, named: Rows, prefix: str) -> Array:
    leaves = codec.spaces.controls().action
    parts = [named[leaf.key(prefix)].reshape(-1, leaf.size) for leaf in leaves]
    return np.hstack(parts).astype(np.float32)


def _observation(codec: Codec, key: str, rows: int, rng: np.random.Generator) -> Array:
    leaf = codec.spaces.observations[key]
    values: Array
    if leaf.kind == "discrete":
        values = np.add(leaf.low, rng.integers(leaf.choices, size=(rows, leaf.size)))
    elif leaf.stored_dtype == "uint8":
        values = rng.integers(*leaf.pixel_range, size=(rows, leaf.size), endpoint=True)
    else:
        values = rng.standard_normal((rows, leaf.size))
        if leaf.kind == "vector" and (moments := codec.observations.moments.get(key)):
            values = moments.mean.numpy() + moments.std.numpy() * values
    return values.reshape(rows, *leaf.shape).astype(leaf.stored_dtype)


def _ahead(live: Policy, rows: int, steps: int, rng: np.random.Generator) -> Rows:
    """A context and a forecast, if it takes them."""
    inputs = {}
    if live.context_size:
        leading = [rows, steps] if live.previews else [rows]
        inputs["context"] = rng.standard_normal([*leading, live.context_size], np.float32)
    if live.codec.spaces.disturbances:
        inputs["forecast"] = _disturbances(live.codec, [rows, steps], rng)
    return inputs


def _disturbances(codec: Codec, leading: list[int], rng: np.random.Generator) -> Array:
    first = codec.spaces.controls().action_size
    low, high = codec.actions.low[first:], codec.actions.high[first:]
    return rng.uniform(low, high, [*leading, len(low)]).astype(np.float32)


def _action(codec: Codec, prefix: str, rows: int, rng: np.random.Generator) -> Rows:
    named = {}
    for leaf in codec.spaces.controls().action:
        values = rng.uniform(leaf.low, leaf.high, (rows, leaf.size)).reshape(rows, *leaf.shape)
        dtype = action_dtype(leaf)
        values = np.rint(values) if dtype == "int32" else values
        named[leaf.key(prefix)] = values.astype(dtype)
    return named
