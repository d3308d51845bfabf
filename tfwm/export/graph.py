"""The evaluation policy with named inputs and outputs, as every format holds it."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm import __version__
from tfwm.agents.assembly import Assembly
from tfwm.agents.observation_codec import Columns
from tfwm.agents.policy import Policy
from tfwm.core.config.keys import override
from tfwm.core.files import FORMAT_VERSION
from tfwm.core.spaces import Leaf
from tfwm.nn.execution import Execution

SIGNATURES = {"serving_default": False, "with_previous_action": True}  # Whether it takes one.


def float32_policy(assembly: Assembly, task: int) -> Policy:
    """The evaluation policy of a copy of the agent: float32, on one device, without XLA."""
    config = override(assembly.config, {"precision": "float32"})
    copy = Assembly(config, assembly.tasks, Execution())
    copy.set_weights(assembly.get_weights(), "the agent")
    return copy.policy("evaluate", task)


def save_signatures(policy: Policy, folder: Path, rows: int | None = None) -> None:
    """Writes a SavedModel for `rows` rows or any number, with only the variables that it reads."""
    functions = {name: _serving_function(policy, takes, rows) for name, takes in SIGNATURES.items()}
    holder = tf.Module()
    holder.weights = list({id(v): v for f in functions.values() for v in f.variables}.values())
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(holder, folder, functions, options)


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


def _serving_function(policy: Policy, previous_action: bool, rows: int | None) -> Any:
    leaves = policy.codec.spaces.action
    specs = {**policy.observation_specs, "state": policy.state_spec}
    specs["is_first"] = tf.TensorSpec([None], tf.bool)
    for leaf in leaves if previous_action else ():
        specs[leaf.key("previous_action")] = tf.TensorSpec([None, *leaf.shape], action_dtype(leaf))

    def serve(**inputs: tf.Tensor) -> Columns:
        state = inputs["state"]
        if previous_action:
            parts = [tf.reshape(inputs[x.key("previous_action")], [-1, x.size]) for x in leaves]
            executed = tf.concat([tf.cast(part, tf.float32) for part in parts], -1)
            state = policy.with_previous(state, executed)
        columns = {key: inputs[key] for key in policy.observation_specs}
        action, state = policy.step(columns, state, inputs["is_first"])
        outputs = {"state": state}
        for leaf, part in zip(leaves, tf.split(action, [x.size for x in leaves], -1), strict=True):
            if action_dtype(leaf) == "int32":
                part = tf.cast(tf.round(part), tf.int32)
            outputs[leaf.key("action")] = tf.reshape(part, [-1, *leaf.shape])
        return outputs

    named = {key: tf.TensorSpec([rows, *s.shape[1:]], s.dtype, key) for key, s in specs.items()}
    return tf.function(serve, autograph=False).get_concrete_function(**named)


def action_dtype(leaf: Leaf) -> str:
    return "float32" if np.issubdtype(leaf.dtype, np.floating) else "int32"
