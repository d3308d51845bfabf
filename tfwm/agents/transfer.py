"""Starts an agent from another's weights, module by module."""

import collections
import logging
from collections.abc import Mapping

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.registry import method_of
from tfwm.core.rows import Array

_OF_THE_TASK = ("/reward", "/episodes", "/cost")

log = logging.getLogger("tfwm")


def module_of(name: str) -> str | None:
    """The module that a variable is part of, as in `model/encoder`; None for optimiser state."""
    parts = name.split("/")
    return None if "optimizer" in parts else "/".join(parts[: 3 if parts[0] == "inputs" else 2])


def transfer(
    assembly: Assembly, weights: Mapping[str, Array], config: Config, *, same_reward: bool
) -> None:
    """Copies each module that `weights` has in the same shapes, and says which those are.

    Args:
        config: That of the agent which `weights` come from.
    """
    source = assembly.config.init_from
    # Equal shapes, but the outputs mean something else.
    other_head = config.world_model.reward_head != assembly.config.world_model.reward_head
    misread = ["model/reward"] * (other_head and method_of(assembly.config).reads("world_model"))
    if config.offline.relative != assembly.config.offline.relative:
        misread += [module_of(x) or "" for x in weights if x.startswith("actor/")]
    modules: dict[str, dict[str, tf.Variable]] = collections.defaultdict(dict)
    for name, variable in assembly.scope.variables.items():
        if module := module_of(name):
            modules[module][name] = variable
    copied = [
        module
        for module, variables in modules.items()
        if all(name in weights and weights[name].shape == v.shape for name, v in variables.items())
        # The old reward's running size would take as long to forget as it took to learn.
        and (same_reward or not (module.startswith("inputs") and module.endswith(_OF_THE_TASK)))
        and module not in misread
    ]
    if all(module.startswith("inputs") for module in copied):
        raise UsageError(
            f"init_from is {source}, which has no network in this agent's shapes. Use the "
            "presets and settings that it was trained with."
        )
    for module in copied:
        for name, variable in modules[module].items():
            variable.assign(weights[name].astype(variable.dtype.as_numpy_dtype))
    log.info("From %s: %s", source, ", ".join(copied))
    if fresh := [module for module in modules if module not in copied]:
        log.info("New: %s", ", ".join(fresh))
