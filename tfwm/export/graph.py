"""A policy or a world model with named inputs and outputs, as every format holds it."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfwm import __version__
from tfwm.agents.assembly import Assembly
from tfwm.agents.context import reads_context
from tfwm.agents.flat_state import FlatState
from tfwm.agents.imagination import Imagination
from tfwm.agents.policy import Policy
from tfwm.config.keys import override
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf
from tfwm.execution.graphs import Execution
from tfwm.export.guard import finite_novelty, guarded_advance, guarded_filter, guarded_step
from tfwm.preprocess.observations import Columns

SIGNATURES = ("serving_default", "with_previous_action")
MASK_SIGNATURES = ("with_action_mask", "with_action_mask_and_previous_action")
MODEL_SIGNATURES = ("filter", "step")
SIGNATURE_VERSION = 2

Part = Literal["policy", "model"]


def signatures(part: "Policy | ServedModel") -> list[str]:
    if isinstance(part, ServedModel):
        return list(MODEL_SIGNATURES)
    return [*SIGNATURES, *(MASK_SIGNATURES if part.codec.needs_mask else ())]


def takes_action(signature: str) -> bool:
    return signature.endswith("previous_action")


@dataclasses.dataclass(frozen=True)
class Served:
    """A function from a signature's inputs to its outputs.

    Attributes:
        context_size: Zero if there is no such input.
        previews: Whether the context has a row for each step.
        description: JSON, to keep with the export.
    """

    policy: Policy
    context_size: int
    previews: bool
    description: str

    def input_specs(self, signature: str, rows: int | None = None) -> dict[str, tf.TensorSpec]:
        codec = self.policy.codec
        specs = {**self.policy.observation_specs, "state": self.policy.state_spec}
        specs["is_first"] = tf.TensorSpec([None], tf.bool)
        if self.context_size:
            steps = [None] if self.previews else []
            specs["context"] = tf.TensorSpec([None, *steps, self.context_size])
        if codec.spaces.disturbances:
            specs["forecast"] = tf.TensorSpec([None, None, codec.spaces.disturbances])
        if codec.needs_mask:  # In every signature, or it could choose what is forbidden.
            specs["action_mask"] = tf.TensorSpec([None, sum(codec.spaces.choices)], tf.bool)
        if takes_action(signature):
            specs |= _action_specs(codec.spaces.controls().action, "previous_action")
        return _named(specs, rows)

    def __call__(self, **inputs: tf.Tensor) -> Columns:
        policy, leaves = self.policy, self.policy.codec.spaces.controls().action
        executed = _join_action(leaves, inputs, "previous_action")
        columns = {
            key: inputs[key] for key in (*policy.observation_specs, "action_mask") if key in inputs
        }
        given = {key: inputs[key] for key in ("context", "forecast") if key in inputs}
        action, state, fault = guarded_step(
            policy, columns, inputs["state"], inputs["is_first"], executed, **given
        )
        outputs = {"state": state, "fault": fault}
        if policy.controller.novelty:
            outputs["novelty"] = finite_novelty(policy.novelty(state))
        for leaf, part in zip(leaves, policy.codec.split_action(action), strict=True):
            if action_dtype(leaf) == "int32":
                part = tf.cast(tf.round(part), tf.int32)
            outputs[leaf.key("action")] = part
        return outputs


class ServedModel:
    """Like `Served`, for a world model's filter and one step of its dynamics."""

    def __init__(self, imagination: Imagination) -> None:
        self.imagination, self.codec = imagination, imagination.codec
        self.flat, self.description = FlatState(imagination.model.initial(1)), ""

    def input_specs(self, signature: str, rows: int | None = None) -> dict[str, tf.TensorSpec]:
        spaces, specs = self.codec.spaces, {"state": tf.TensorSpec([None, self.flat.size])}
        if signature == "step":
            return _named(specs | self._input_specs(""), rows)
        for key, leaf in spaces.observations.items():
            specs[key] = tf.TensorSpec([None, *leaf.shape], leaf.stored_dtype)
        specs["is_first"] = tf.TensorSpec([None], tf.bool)
        return _named(specs | self._input_specs("previous_"), rows)

    def __call__(self, state: tf.Tensor, **inputs: tf.Tensor) -> Columns:
        model, prefix = (self.imagination, self.flat), "previous_" if "is_first" in inputs else ""
        action = _join_action(self.codec.spaces.controls().action, inputs, f"{prefix}action")
        if self.codec.spaces.disturbances:
            action = tf.concat([action, inputs[f"{prefix}disturbance"]], -1)
        if "is_first" not in inputs:
            return guarded_advance(*model, action, state)
        return guarded_filter(*model, inputs, action, state, inputs["is_first"])

    def _input_specs(self, prefix: str) -> dict[str, tf.TensorSpec]:
        """Of what acts on the plant."""
        spaces = self.codec.spaces
        specs = _action_specs(spaces.controls().action, f"{prefix}action")
        if spaces.disturbances:
            specs[f"{prefix}disturbance"] = tf.TensorSpec([None, spaces.disturbances])
        return specs


def live(assembly: Assembly, task: int, part: Part) -> Policy | ServedModel:
    """What an export is checked against."""
    if part == "policy":
        return assembly.policy("evaluate", task)
    assert assembly.imagination
    return ServedModel(assembly.imagination)


def served(
    assembly: Assembly, task: int, part: Part = "policy", *, for_tensorflow: bool = False
) -> Served | ServedModel:
    """That part of a copy of the agent: float32, on one device, without XLA."""
    config = override(assembly.config, {"precision": "float32"})
    copy = Assembly(config, assembly.tasks, Execution(pairs_images=for_tensorflow))
    copy.set_weights(assembly.get_weights(), "the agent")
    spaces = copy.codecs[task].spaces
    metadata = {
        "format_version": SIGNATURE_VERSION,
        "tfwm_version": __version__,
        "part": part,
        "method": config.method,
        "task": assembly.tasks[task].name,
        "action_repeat": config.action_repeat,
        "control_hz": config.control_hz,
        "spaces": dataclasses.asdict(spaces.controls()) | {"disturbances": spaces.disturbances},
        "disturbance": spaces.disturbance and dataclasses.asdict(spaces.disturbance),
    }
    copied = live(copy, task, part)
    if isinstance(copied, ServedModel):
        copied.description = json.dumps(metadata | {"state_size": copied.flat.size}, indent=2)
        return copied
    policy = assembly.policy("evaluate", task)
    size = policy.context_size
    if reads_context(config, assembly.tasks[task].spaces, size) and not size:
        raise UsageError(
            "The planner's functions read a context, whose width an export must know. Set "
            "mppi.context to as many numbers, as in --mppi.context 0 0 for two."
        )
    metadata |= {
        "behavior": config.behavior,
        "latency": copied.controller.latency,
        "state_size": copied.state_size,
        "context_size": size,
        "horizon": policy.planning.horizon,
    }
    return Served(copied, size, policy.previews, json.dumps(metadata, indent=2))


def save_signatures(part: Served | ServedModel, folder: Path, rows: int | None = None) -> None:
    """Writes a SavedModel for `rows` rows or any number, with only the variables that it reads."""

    def trace(signature: str) -> Any:
        function = tf.function(lambda **inputs: part(**inputs), autograph=False)
        return function.get_concrete_function(**part.input_specs(signature, rows))

    names = signatures(part.policy if isinstance(part, Served) else part)
    functions = {signature: trace(signature) for signature in names}
    holder = tf.Module()
    holder.weights = list({id(v): v for f in functions.values() for v in f.variables}.values())
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(holder, folder, functions, options)


def action_dtype(leaf: Leaf) -> str:
    return "float32" if np.issubdtype(leaf.dtype, np.floating) else "int32"


def _action_specs(leaves: Sequence[Leaf], prefix: str) -> dict[str, tf.TensorSpec]:
    return {x.key(prefix): tf.TensorSpec([None, *x.shape], action_dtype(x)) for x in leaves}


def _join_action(leaves: Sequence[Leaf], inputs: Columns, prefix: str) -> tf.Tensor | None:
    """Raw and flat, if it is among the inputs."""
    if leaves[0].key(prefix) not in inputs:
        return None
    parts = [tf.reshape(inputs[x.key(prefix)], [-1, x.size]) for x in leaves]
    return tf.concat([tf.cast(part, tf.float32) for part in parts], -1)


def _named(specs: dict[str, tf.TensorSpec], rows: int | None) -> dict[str, tf.TensorSpec]:
    return {key: tf.TensorSpec([rows, *x.shape[1:]], x.dtype, key) for key, x in specs.items()}
