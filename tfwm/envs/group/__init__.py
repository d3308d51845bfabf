"""Several copies of a task behind one interface, wherever they run."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import TypeAlias

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from tfwm.core.errors import UsageError
from tfwm.envs.contract import refuse_old_gym
from tfwm.envs.factory import construct, make_task
from tfwm.envs.group.base import EnvGroup
from tfwm.envs.group.local import LocalGroup
from tfwm.envs.group.processes import ProcessGroup, can_start_workers
from tfwm.envs.group.vector import VectorGroup
from tfwm.envs.options import EnvOptions
from tfwm.envs.suites.graphics import prepare_mujoco

__all__ = ["EnvGroup", "EnvSource", "open_group"]

EnvSource: TypeAlias = str | Callable[[], gymnasium.Env] | gymnasium.Env | VectorEnv

log = logging.getLogger("tfwm")


def open_group(source: EnvSource, options: EnvOptions, count: int = 1) -> EnvGroup:
    """A group of environments from any of the ways that users name one.

    A task's name gives `count` copies, in worker processes if there are several. A function or a
    class gives `count` copies in this process. An environment or a vector environment is used as
    it is, whatever `count` says, and is never closed.
    """
    prepare_mujoco(expected=options.wants_images and callable(source))
    if isinstance(source, str):
        if count > 1 and can_start_workers():
            return ProcessGroup(source, options, count)
        if count > 1:
            log.warning(
                "Worker processes need Linux, macOS or WSL, so the %d environments take turns in "
                "this process.",
                count,
            )
        return LocalGroup.create(functools.partial(make_task, source, options), options, count)
    if isinstance(source, gymnasium.Env):
        return LocalGroup([source], options)
    if type(source) is SyncVectorEnv:  # Its members can be stepped and reset one by one.
        return LocalGroup(source.envs, options)
    if isinstance(source, VectorEnv):
        return VectorGroup(source, options)
    if callable(source):
        name = getattr(source, "__name__", "the environment's function")
        # A function without parameters has its settings built in.
        has_settings = inspect.isclass(source) or inspect.signature(source).parameters
        arguments = options.task_args if has_settings else {}
        make = functools.partial(construct, source, arguments, name)
        return LocalGroup.create(make, options, count)
    refuse_old_gym(source, "The environment")
    raise UsageError(
        "Expected a task's name, a gymnasium.Env, a vector environment or a function that makes "
        f"an environment, but received {type(source).__name__}."
    )
