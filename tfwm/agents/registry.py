"""Behaviours by name. The built-in ones are imported late, so that checking a name is quick."""

from collections.abc import Callable
from typing import Any

from tfwm.core.errors import UsageError, choose, squash
from tfwm.core.imports import import_callable

TASK_BEHAVIORS = ("actor_critic", "mppi", "random")
EXPLORERS = ("greedy", "plan2explore", "model_loss", "random")

_BUILT_IN = {
    "actor_critic": "tfwm.behaviors.actor_critic:ActorCritic",
    "plan2explore": "tfwm.behaviors.plan2explore:Plan2Explore",
    "model_loss": "tfwm.behaviors.model_loss:ModelLoss",
    "random": "tfwm.behaviors.random:Random",
}
_registered: dict[str, Callable[..., Any]] = {}


def register_behavior(name: str, behavior: Callable[..., Any]) -> None:
    """Makes `name` a value of the config keys `behavior` and `expl_behavior`.

    Args:
        behavior: Called as `behavior(scope, config, model)` to make a `tfwm.Behavior`. Its own
            settings are in `config.behavior_args`.
    """
    if ":" in name or squash(name) in map(squash, TASK_BEHAVIORS + EXPLORERS):
        raise UsageError(f"A behaviour cannot be called '{name}'. Choose another name.")
    _registered[name] = behavior


def spell_behavior(name: str, built_in: tuple[str, ...], key: str) -> str:
    """The stored spelling of a behaviour's name, which may also be `path.py:Name`."""
    return name if ":" in name else choose(name, [*built_in, *_registered], f"value of {key}")


def find_behavior(name: str) -> Callable[..., Any]:
    return _registered.get(name) or import_callable(_BUILT_IN.get(name, name), "behaviour")
