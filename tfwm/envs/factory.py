"""Makes the Gymnasium environment that a task's name stands for."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from tfwm.config.imports import import_callable
from tfwm.core.errors import UsageError
from tfwm.envs.arguments import (
    blaming_arguments,
    copy_containers,
    read_arguments,
    rendering_arguments,
)
from tfwm.envs.contract import exit_as_failure, require_env
from tfwm.envs.options import EnvOptions
from tfwm.envs.suites.atari import make_atari
from tfwm.envs.suites.control import make_control
from tfwm.envs.suites.crafter import make_crafter
from tfwm.envs.suites.graphics import explaining_opengl, prepare_mujoco, quieten_pygame
from tfwm.envs.suites.registered import make_registered

SUITES: dict[str, Callable[[str, EnvOptions], gymnasium.Env]] = {
    "dmc": make_control,
    "gym": make_registered,
    "atari": make_atari,
    "crafter": make_crafter,
}


@exit_as_failure()
@explaining_opengl()
def make_task(name: str, options: EnvOptions) -> gymnasium.Env:
    """The environment called `SUITE_TASK`, `path.py:Name` or `module:Name`; a step is a frame."""
    options = dataclasses.replace(options, task_args=copy_containers(options.task_args))
    suite, _, task = name.partition("_")
    # `gym_module:Name-v0` is a registered ID, but `gym_env.py:Name` is the user's file.
    if ":" in name and (suite != "gym" or ".py:" in name):
        prepare_mujoco(expected=options.wants_images)
        return construct(import_callable(name, "task"), options.task_args, name)
    if suite not in SUITES or not task:
        raise UsageError(f"Unknown task '{name}'. {_advice(name)}")
    return SUITES[suite](task, options)


@exit_as_failure()
@explaining_opengl()
def construct(
    constructor: Callable[..., Any], arguments: Mapping[str, Any], name: str
) -> gymnasium.Env:
    """Calls the user's class or function, which errors refer to as `name`."""
    quieten_pygame()
    prepare_mujoco()
    arguments = read_arguments(constructor, arguments, name)
    with blaming_arguments(arguments, name):
        return require_env(constructor(**{**rendering_arguments(constructor), **arguments}), name)


def _advice(name: str) -> str:
    if name in gymnasium.registry:
        return f"Did you mean 'gym_{name}'?"
    forms = (
        "Write dmc_DOMAIN_TASK, gym_ID, atari_GAME, crafter_reward, path.py:Name or module:Name."
    )
    suite, _, task = name.partition("_")
    nearest = difflib.get_close_matches(suite.lower(), SUITES, n=1)
    return f"Did you mean '{nearest[0]}_{task}'? {forms}" if nearest and task else forms
