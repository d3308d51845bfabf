"""Methods and behaviours by name. Their code is imported late, so checking a name is quick."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tfwm.config.imports import import_callable
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError, choose, squash, suggest

Part = str | Callable[..., Any]
"""A class or function, or its `module:Name`."""


@dataclasses.dataclass(frozen=True)
class Method:
    """All that the rest of the toolkit knows of a way to learn.

    Attributes:
        learner: Called as `learner(scope, config, shapes)` to make a `tfwm.Learner`.
        needs_rewards: Whether data without rewards is refused.
        needs_dataset: Whether it must start from recorded data.
        collects: Whether it gains from acting in an environment.
        decodes: Whether its learner's `model` predicts observations, for `imagine` and `as_env`.
        several_tasks: Whether it learns each task or dataset as a task of its own.
        behaviors: The built-in behaviours that it takes, each with the one that is then made.
            Empty for a method without a world model.
        sections: The config sections that it reads, the main one first. None if that is unknown.
        history: `(config, has_images)` to the number of observations that it sees at once.
    """

    learner: Part
    needs_rewards: bool = True
    needs_dataset: bool = False
    collects: bool = True
    decodes: bool = False
    several_tasks: bool = False
    behaviors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    sections: tuple[str, ...] | None = None
    history: Callable[[Config, bool], int] = lambda config, has_images: 1

    def reads(self, section: str) -> bool:
        return section in (self.sections or ())


_methods: dict[str, Method] = {}
_behaviors: dict[str, Part] = {}
TASK_BEHAVIORS = ("actor_critic", "mppi", "random")
EXPLORERS = ("greedy", "plan2explore", "model_loss", "random")


def register_method(name: str, learner: Part, **facts: Any) -> None:
    """Makes `name` a value of the config key `method`.

    Args:
        learner: Called as `learner(scope, config, shapes)` to make a `tfwm.Learner`. Its own
            settings are in `config.method_args`.
        **facts: Any of `needs_rewards` and `collects` (true by default), `needs_dataset`, `decodes`
            and `several_tasks` (false), `sections` and `history`. They may also be attributes of
            the learner's class.
    """
    _require_free(name, _BUILT_IN_METHODS, "method")
    _methods[name] = _record(learner, facts)


def register_behavior(name: str, behavior: Part) -> None:
    """Makes `name` a value of the config keys `behavior` and `expl_behavior`.

    Args:
        behavior: Called as `behavior(scope, config, model)` to make a `tfwm.Behavior`. Its own
            settings are in `config.behavior_args`.
    """
    _require_free(name, _BUILT_IN_BEHAVIORS, "behaviour")
    _behaviors[name] = behavior


def spell_method(name: str) -> str:
    """The stored spelling of a method's name, which may also be `path.py:Name`."""
    return name if ":" in name else choose(name, _methods, "value of method")


def spell_behavior(name: str, built_in: tuple[str, ...], key: str) -> str:
    """Likewise for a behaviour, of which only some of the built-in ones suit each `key`."""
    registered = [known for known in _behaviors if known not in _BUILT_IN_BEHAVIORS]
    return name if ":" in name else choose(name, [*built_in, *registered], f"value of {key}")


def method_of(config: Config) -> Method:
    """This imports a user's method, so any check of trust comes first."""
    name = spell_method(config.method)
    return _record(import_callable(name, "method"), {}) if ":" in name else _methods[name]


def methods_that(fact: str, value: bool = True) -> str:
    """Their names, for a message."""
    return " or ".join(name for name, method in _methods.items() if getattr(method, fact) == value)


def find_learner(config: Config) -> Callable[..., Any]:
    return _load(method_of(config).learner, "method")


def find_behavior(config: Config, name: str) -> Callable[..., Any]:
    name = method_of(config).behaviors.get(name, name)
    return _load(_behaviors.get(name, name), "behaviour")


def _load(part: Part, what: str) -> Callable[..., Any]:
    return import_callable(part, what) if isinstance(part, str) else part


def _record(learner: Part, facts: Mapping[str, Any]) -> Method:
    known = [field.name for field in dataclasses.fields(Method)][1:]
    for name in facts.keys() - known:
        raise UsageError(f"A method has no fact '{name}'. {suggest(name, known)}")
    declared = {name: getattr(learner, name) for name in known if hasattr(learner, name)}
    return Method(learner, **{**declared, **facts})


def _require_free(name: str, taken: tuple[str, ...], what: str) -> None:
    if ":" in name or squash(name) in map(squash, taken):
        raise UsageError(f"A {what} cannot be called '{name}'. Choose another name.")


def _register_offline(
    name: str, learner: str, sections: tuple[str, ...], *, imitates: bool
) -> None:
    register_method(
        name,
        f"tfwm.offline.{learner}",
        needs_rewards=not imitates,
        needs_dataset=True,
        collects=not imitates,
        sections=(*sections, "offline", "network"),
        history=lambda config, has_images: config.offline.history,
    )


_BUILT_IN_METHODS: tuple[str, ...] = ()
_BUILT_IN_BEHAVIORS: tuple[str, ...] = ()

register_behavior("actor_critic", "tfwm.behaviors.actor_critic:make_actor_critic")
register_behavior("q_prior", "tfwm.behaviors.q_prior:QPrior")
register_behavior("mppi", "tfwm.behaviors.mppi:make_planner")
register_behavior("plan2explore", "tfwm.behaviors.plan2explore:Plan2Explore")
register_behavior("model_loss", "tfwm.behaviors.model_loss:ModelLoss")
register_behavior("random", "tfwm.behaviors.random:Random")

register_method(
    "rssm",
    "tfwm.agents.model_based:make_dreamer",
    decodes=True,
    behaviors={name: name for name in (*TASK_BEHAVIORS, *EXPLORERS)},
    sections=("world_model", "rssm", "network", "actor_critic"),
)
register_method(
    "tdmpc2",
    "tfwm.agents.model_based:make_tdmpc2",
    several_tasks=True,
    behaviors={name: name for name in (*TASK_BEHAVIORS, "greedy")} | {"actor_critic": "q_prior"},
    sections=("tdmpc2",),
    history=lambda config, has_images: config.tdmpc2.frames if has_images else 1,
)
_register_offline("diffusion_bc", "cloning:DiffusionBC", ("diffusion",), imitates=True)
_register_offline("flow_bc", "cloning:FlowBC", ("flow",), imitates=True)
_register_offline("idql", "idql:IDQL", ("diffusion", "idql"), imitates=False)
_register_offline("q_chunking", "q_chunking:QChunking", ("flow", "q_chunking"), imitates=False)
_register_offline("ibc", "ibc:make_ibc", ("ibc", "proposal"), imitates=True)

_BUILT_IN_METHODS = tuple(_methods)
_BUILT_IN_BEHAVIORS = (*_behaviors, "greedy")
