"""The evaluation policy with named inputs and outputs, and the check that every export passes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm import __version__
from tfwm.agents.assembly import Assembly
from tfwm.agents.observations import Columns
from tfwm.agents.policy import Policy
from tfwm.core.config.keys import override
from tfwm.core.errors import RunError
from tfwm.core.files import FORMAT_VERSION
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf
from tfwm.nn.execution import Execution

TOLERANCE = 1e-3  # As a share of each action's range.
CHECKED_STEPS = 6


def float32_policy(assembly: Assembly, task: int, *, jit: bool) -> Policy:
    """The evaluation policy of a float32, single-device copy of the agent."""
    config = override(assembly.config, {"precision": "float32"})
    copy = Assembly(config, assembly.tasks, Execution(jit=jit, whole=jit))
    copy.set_weights(assembly.get_weights(), "the agent")
    return copy.policy("evaluate", task)


def serving_function(policy: Policy, *, previous_action: bool, rows: int | None = None) -> Any:
    """A concrete function from named tensors to named tensors, for `rows` rows or any number."""
    leaves = policy.codec.spaces.action
    specs = {**policy.observation_specs, "state": policy.state_spec}
    specs["is_first"] = tf.TensorSpec([None], tf.bool)
    for leaf in leaves if previous_action else ():
        specs[leaf.key("previous_action")] = tf.TensorSpec([None, *leaf.shape], _dtype(leaf))
    step = policy.compiled if policy.execution.jit else policy.step

    def serve(**inputs: tf.Tensor) -> Columns:
        state = inputs["state"]
        if previous_action:
            parts = [tf.reshape(inputs[x.key("previous_action")], [-1, x.size]) for x in leaves]
            executed = tf.concat([tf.cast(part, tf.float32) for part in parts], -1)
            state = policy.with_previous(state, executed)
        columns = {key: inputs[key] for key in policy.observation_specs}
        action, state = step(columns, state, inputs["is_first"])
        outputs = {"state": state}
        for leaf, part in zip(leaves, tf.split(action, [x.size for x in leaves], -1), strict=True):
            if _dtype(leaf) == "int32":
                part = tf.cast(tf.round(part), tf.int32)
            outputs[leaf.key("action")] = tf.reshape(part, [-1, *leaf.shape])
        return outputs

    named = {key: tf.TensorSpec([rows, *s.shape[1:]], s.dtype, key) for key, s in specs.items()}
    return tf.function(serve, autograph=False).get_concrete_function(**named)


def hold_variables(*functions: Any) -> tf.Module:
    """An object that tracks only the variables that `functions` read."""
    holder = tf.Module()
    holder.weights = list({id(v): v for f in functions for v in f.variables}.values())
    return holder


def metadata(assembly: Assembly, task: int, policy: Policy) -> dict[str, Any]:
    config = assembly.config
    return {
        "format_version": FORMAT_VERSION,
        "tfwm_version": __version__,
        "method": config.method,
        "behavior": config.behavior,
        "task": assembly.tasks[task].name,
        "action_repeat": config.action_repeat,
        "state_size": policy.state_size,
        "spaces": dataclasses.asdict(policy.codec.spaces),
    }


def verify(policy: Policy, serve: Callable[[Rows], Rows], rows: int) -> None:
    """Compares `serve` with `policy` on made-up observations, across a reset."""
    spaces, rng = policy.codec.spaces, np.random.default_rng(0)
    ranges = np.maximum(policy.codec.actions.high - policy.codec.actions.low, 1e-6)
    state = policy.initial(rows)
    for step in range(CHECKED_STEPS):
        inputs = {key: _made_up(policy, key, rows, rng) for key in spaces.observations}
        is_first = np.full(rows, step % 4 == 0)
        outputs = serve({**inputs, "state": state, "is_first": is_first})
        expected, state = policy(inputs, state, is_first)
        expected = spaces.flatten_action(spaces.nest_action(expected))
        actual = np.hstack([outputs[x.key("action")].reshape(rows, -1) for x in spaces.action])
        error = np.max(np.abs(actual - expected) / ranges)
        if not (error <= TOLERANCE and np.allclose(outputs["state"], state, 1e-2, 1e-2)):
            raise RunError(
                f"The export does not reproduce the agent at step {step} (its actions are off by "
                f"{error:.2g} of their range), so nothing was written."
            )


def _made_up(policy: Policy, key: str, rows: int, rng: np.random.Generator) -> Array:
    leaf = policy.codec.spaces.observations[key]
    values: Array
    if leaf.kind == "discrete":
        values = np.add(leaf.low, rng.integers(leaf.choices, size=(rows, leaf.size)))
    elif leaf.stored_dtype == "uint8":
        values = rng.integers(256, size=(rows, leaf.size))
    else:
        values = rng.standard_normal((rows, leaf.size))
        if leaf.kind == "vector" and (moments := policy.codec.observations.moments.get(key)):
            values = moments.mean.numpy() + moments.std.numpy() * values
    return values.reshape(rows, *leaf.shape).astype(leaf.stored_dtype)


def _dtype(leaf: Leaf) -> str:
    return "float32" if np.issubdtype(leaf.dtype, np.floating) else "int32"
