"""Environments from Gymnasium's registry."""

import sys

import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    load_env_creator,
    parse_env_id,
)

from tfwm.config.imports import import_module
from tfwm.core.errors import UsageError, import_extra, suggest
from tfwm.envs.arguments import blaming_arguments, read_arguments, rendering_arguments
from tfwm.envs.contract import OLD_GYM_REMEDY
from tfwm.envs.options import EnvOptions
from tfwm.envs.suites.graphics import choose_mujoco_backend, prepare_mujoco, quieten_pygame

# The module that registers each namespace, and the extra that installs it.
_EXTRAS = {"gym_pusht": ("gym_pusht", "pusht"), "ALE": ("ale_py", "atari")}


def make_registered(name: str, options: EnvOptions) -> gymnasium.Env:
    """The environment `ID`, or `module:ID` where importing the module registers it."""
    quieten_pygame()
    task = f"gym_{name}"
    try:
        spec = _find_spec(name)
        entry = spec.entry_point
        if "mujoco" in str(entry):
            choose_mujoco_backend()
        constructor = entry if callable(entry) else load_env_creator(str(entry))
        prepare_mujoco()
        defaults = {"max_episode_steps": None, **spec.kwargs}
        given = read_arguments(constructor, options.task_args, task, defaults)
        arguments = {**rendering_arguments(constructor), **given}
        limit = arguments.pop("max_episode_steps", None)
        with blaming_arguments(options.task_args, task):
            # Our own checks cover every step, where Gymnasium's cover the first.
            return gymnasium.make(
                spec, options.time_limit or limit, disable_env_checker=True, **arguments
            )
    except (ImportError, gymnasium.error.Error) as error:
        raise UsageError(f"Could not create {task}: {error}") from error


def _find_spec(name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    namespace, base, version = parse_env_id(env_id)
    if namespace in _EXTRAS:
        import_extra(*_EXTRAS[namespace], purpose=f"The task gym_{name}")
    if module:
        import_module(module)
    if version is None and (latest := find_highest_version(namespace, base)) is not None:
        env_id = f"{env_id}-v{latest}"
    if env_id not in gymnasium.registry:
        old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
        if env_id in getattr(old_registry, "env_specs", old_registry):
            raise UsageError(f"'{env_id}' is registered with the old gym package. {OLD_GYM_REMEDY}")
        raise UsageError(
            f"Gymnasium has no environment '{env_id}'. {suggest(env_id, gymnasium.registry)} "
            f"If importing a module registers it, write gym_MODULE:{env_id}."
        )
    return gymnasium.registry[env_id]
