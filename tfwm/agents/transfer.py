"""Carries weights over to another agent or task, where they must mean what they meant."""

import collections
import logging
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Spaces, bounds
from tfwm.core.tasks import Task

_OF_THE_TASK = ("/reward", "/episodes", "/cost")
_OF_THE_RUN = {"optimizer", "continuations"}
_STRETCH = 0.05  # Of an action's range. It moves an action by less than exploration noise does.

log = logging.getLogger("tfwm")


def module_of(name: str) -> str | None:
    """The module that a variable is part of, as in `model/encoder`; None for a run's own state."""
    parts = name.split("/")
    if _OF_THE_RUN.intersection(parts):
        return None
    return "/".join(parts[: 3 if parts[0] == "inputs" else 2])


def transfer(
    assembly: Assembly, weights: Mapping[str, Array], config: Config, *, same_reward: bool
) -> bool:
    """Copies each module that `weights` has in the same shapes, and says which those are.

    Args:
        config: That of the agent which `weights` come from.

    Returns:
        Whether any of them has learned about actions.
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
    knows_actions = not all(module.startswith("inputs") or "encoder" in module for module in copied)
    copied = [module for module in copied if knows_actions or not module.endswith("/action")]
    for module in copied:
        for name, variable in modules[module].items():
            variable.assign(weights[name].astype(variable.dtype.as_numpy_dtype))
    log.info("From %s: %s", source, ", ".join(copied))
    if fresh := [module for module in modules if module not in copied]:
        log.info("New: %s", ", ".join(fresh))
    return knows_actions


def require_same_pixels(source: str, before: Spaces, now: Spaces) -> None:
    """Copied networks would misread bytes that are scaled from another range."""
    for key, leaf in now.observations.items():
        if (known := before.observations.get(key, leaf).pixel_range) != leaf.pixel_range:
            raise UsageError(
                f"init_from is {source}, which learned from pixels of {known[0]} to {known[1]}, "
                f"but {leaf} declares {leaf.pixel_range[0]} to {leaf.pixel_range[1]}. Declare the "
                "first range, or drop init_from."
            )


def cover_action_bounds(assembly: Assembly, tasks: Sequence[Task], updates: int) -> None:
    """Readies an agent that has made `updates` to learn within the action bounds of `tasks`.

    A policy's output is bounded, so a wider range would change what each output means. That is
    free while nothing has been learned, and refused afterwards.
    """
    steps = [optimizer.iterations.numpy() for optimizer in assembly.optimizers]
    has_learned = updates or any(steps) or assembly.config.init_from
    for codec, (_, spaces) in zip(assembly.codecs, tasks, strict=True):
        if not codec.actions.scale:
            continue
        low, high = (end[~spaces.is_choice] for end in bounds(spaces.action))
        if has_learned:
            old_low, old_high = (end.numpy() for end in codec.actions.scale)
            beyond = np.maximum(old_low - low, high - old_high) > _STRETCH * (old_high - old_low)
            if beyond.any():
                index = np.argmax(beyond)
                raise UsageError(
                    f"The agent learned with an action from {old_low[index]:g} to "
                    f"{old_high[index]:g}, so it cannot reach the {low[index]:g} to "
                    f"{high[index]:g} that it would now learn in. Narrow the task's action space, "
                    "or train the first agent in the true range: give --task beside --dataset, "
                    "call tfwm.Agent(env).fit(data), or give the data an action_space."
                )
            low, high = np.minimum(low, old_low), np.maximum(high, old_high)
        for variable, value in zip(codec.actions.scale, (low, high), strict=True):
            variable.assign(value)
