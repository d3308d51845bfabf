"""The evaluation policy with named inputs and outputs, as every format holds it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm import __version__
from tfwm.agents.assembly import Assembly
from tfwm.agents.context import reads_context
from tfwm.agents.policy import Policy
from tfwm.config.keys import override
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf
from tfwm.execution.graphs import Execution
from tfwm.export.guard import guarded_step
from tfwm.preprocess.observations import Columns

SIGNATURES = ("serving_default", "with_previous_action")
MASK_SIGNATURES = ("with_action_mask", "with_action_mask_and_previous_action")
SIGNATURE_VERSION = 2


def signatures(policy: Policy) -> list[str]:
    return [*SIGNATURES, *(MASK_SIGNATURES if policy.codec.needs_mask else ())]


def takes_action(signature: str) -> bool:
    return signature.endswith("previous_action")


@dataclasses.dataclass(frozen=True)
class Served:
    """A function from a signature's inputs to its outputs.

    Attributes:
        context_size: Zero if there is no such input.
        description: JSON, to keep with the export.
    """

    policy: Policy
    context_size: int
    description: str

    def input_specs(self, signature: str, rows: int | None = None) -> dict[str, tf.TensorSpec]:
        codec = self.policy.codec
        specs = {**self.policy.observation_specs, "state": self.policy.state_spec}
        specs["is_first"] = tf.TensorSpec([None], tf.bool)
        if self.context_size:
            specs["context"] = tf.TensorSpec([None, self.context_size])
        if codec.needs_mask:  # In every signature, or it could choose what is forbidden.
            specs["action_mask"] = tf.TensorSpec([None, sum(codec.spaces.choices)], tf.bool)
        for x in codec.spaces.action if takes_action(signature) else ():
            specs[x.key("previous_action")] = tf.TensorSpec([None, *x.shape], action_dtype(x))
        return {key: tf.TensorSpec([rows, *s.shape[1:]], s.dtype, key) for key, s in specs.items()}

    def __call__(self, **inputs: tf.Tensor) -> Columns:
        policy, leaves, executed = self.policy, self.policy.codec.spaces.action, None
        if leaves[0].key("previous_action") in inputs:
            parts = [tf.reshape(inputs[x.key("previous_action")], [-1, x.size]) for x in leaves]
            executed = tf.concat([tf.cast(part, tf.float32) for part in parts], -1)
        columns = {
            key: inputs[key] for key in (*policy.observation_specs, "action_mask") if key in inputs
        }
        action, state, fault = guarded_step(
            policy, columns, inputs["state"], inputs["is_first"], inputs.get("context"), executed
        )
        outputs = {"state": state, "fault": fault}
        for leaf, part in zip(leaves, tf.split(action, [x.size for x in leaves], -1), strict=True):
            if action_dtype(leaf) == "int32":
                part = tf.cast(tf.round(part), tf.int32)
            outputs[leaf.key("action")] = tf.reshape(part, [-1, *leaf.shape])
        return outputs


def served(assembly: Assembly, task: int, *, for_tensorflow: bool = False) -> Served:
    """The evaluation policy of a copy of the agent: float32, on one device, without XLA."""
    config = override(assembly.config, {"precision": "float32"})
    size = assembly.policy("evaluate", task).context_size
    if reads_context(config, assembly.tasks[task].spaces, size) and not size:
        raise UsageError(
            "The planner's functions read a context, whose width an export must know. Set "
            "mppi.context to as many numbers, as in --mppi.context 0 0 for two."
        )
    copy = Assembly(config, assembly.tasks, Execution(pairs_images=for_tensorflow))
    copy.set_weights(assembly.get_weights(), "the agent")
    policy = copy.policy("evaluate", task)
    metadata = {
        "format_version": SIGNATURE_VERSION,
        "tfwm_version": __version__,
        "method": config.method,
        "behavior": config.behavior,
        "task": assembly.tasks[task].name,
        "action_repeat": config.action_repeat,
        "control_hz": config.control_hz,
        "latency": policy.controller.latency,
        "state_size": policy.state_size,
        "context_size": size,
        "spaces": dataclasses.asdict(policy.codec.spaces),
    }
    return Served(policy, size, json.dumps(metadata, indent=2))


def save_signatures(policy: Served, folder: Path, rows: int | None = None) -> None:
    """Writes a SavedModel for `rows` rows or any number, with only the variables that it reads."""

    def trace(signature: str) -> Any:
        function = tf.function(lambda **inputs: policy(**inputs), autograph=False)
        return function.get_concrete_function(**policy.input_specs(signature, rows))

    functions = {signature: trace(signature) for signature in signatures(policy.policy)}
    holder = tf.Module()
    holder.weights = list({id(v): v for f in functions.values() for v in f.variables}.values())
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(holder, folder, functions, options)


def action_dtype(leaf: Leaf) -> str:
    return "float32" if np.issubdtype(leaf.dtype, np.floating) else "int32"
