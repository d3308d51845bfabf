"""Refuses settings that cannot work together, before anything is built. No TensorFlow."""

import dataclasses
import logging
from collections.abc import Sequence, Sized

from tfwm.config.keys import Settings, to_settings
from tfwm.config.loading import defaults, suited_search
from tfwm.config.registry import (
    EXPLORERS,
    TASK_BEHAVIORS,
    method_of,
    methods_that,
    spell_behavior,
    spell_method,
)
from tfwm.config.schema import Config
from tfwm.config.sizes import check_sizes
from tfwm.core.errors import UsageError, squash
from tfwm.core.tasks import Task

PLANNER_FUNCTIONS = ("mppi.objective", "mppi.constraint")
PLANNER_KEYS = (*PLANNER_FUNCTIONS, "mppi.move_cost", "mppi.max_move")  # Each switches it on.

log = logging.getLogger("tfwm")


def can_decode(config: Config) -> bool:
    return method_of(config).decodes and config.world_model.objective == "reconstruction"


def planner_functions(config: Config) -> list[str]:
    """The keys of the objective and the constraint, of those that are set."""
    return [key for key in planner_keys(config) if key in PLANNER_FUNCTIONS]


def planner_keys(config: Config) -> list[str]:
    """Those that are set, of the keys that only the planner can honour."""
    return [key for key in PLANNER_KEYS if getattr(config.mppi, key.removeprefix("mppi."))]


def with_implied(stored: Config, changes: Settings) -> Settings:
    """`changes` to a trained agent, with what follows from adding or dropping the planner."""
    implied: Settings = {}
    given = [key for key in PLANNER_KEYS if _is_set(changes.get(key))]
    if squash(changes.get("behavior", "mppi")) != "mppi":
        if given:
            raise UsageError(_needs_planner(given[0], changes["behavior"]))
        if implied := dict.fromkeys(planner_keys(stored), ""):
            log.warning("%s ignores the agent's %s.", changes["behavior"], " and ".join(implied))
    elif given:
        implied = {"behavior": "mppi"}
        if stored.behavior not in ("actor_critic", "mppi"):  # The agent has no actor's weights.
            implied["mppi.guide"] = stored.behavior
    before = to_settings(stored)
    usual, suited = defaults() | suited_search(before), suited_search(before | changes)
    implied |= {key: value for key, value in suited.items() if before[key] == usual[key] != value}
    return implied | changes


def _is_set(value: object) -> bool:
    """For a value as the user gave it, which may be a function, a number or an array."""
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def check_behaviors(config: Config) -> Config:
    """Returns `config` with its parts' names in their stored spelling. It imports none of them."""
    behavior = spell_behavior(config.behavior, TASK_BEHAVIORS, "behavior")
    explorer = spell_behavior(config.expl_behavior, EXPLORERS, "expl_behavior")
    guides = ("actor_critic", "random") if config.mppi.objective else ("actor_critic",)
    spell_behavior(config.mppi.guide, guides, "mppi.guide")
    if planner_keys(config):
        if behavior not in ("actor_critic", "mppi"):
            raise UsageError(_needs_planner(planner_keys(config)[0], behavior))
        behavior = "mppi"
    if config.cost_limit != "none" and (config.mppi.objective or explorer != "greedy"):
        other = "mppi.objective" if config.mppi.objective else f"expl_behavior {explorer}"
        raise UsageError(
            f"cost_limit works through the task's reward, so {other} would ignore it. Drop that, "
            "or set cost_limit to none and give the planner an mppi.constraint."
        )
    method = spell_method(config.method)
    config = dataclasses.replace(config, method=method, behavior=behavior, expl_behavior=explorer)
    if ":" not in method:
        _check_method(config)
        check_sizes(config)
    if explorer == "plan2explore" and config.plan2explore.offset >= config.batch_length:
        raise UsageError(
            f"plan2explore.offset is {config.plan2explore.offset}; keep it below batch_length "
            f"({config.batch_length})."
        )
    return config


def _needs_planner(key: str, behavior: str) -> str:
    return f"{key} is for the planner, but behavior is {behavior}. Make it mppi, or drop {key}."


def _check_method(config: Config) -> None:
    if planner_functions(config) and not (can_decode(config) and method_of(config).behaviors):
        raise UsageError(
            f"{planner_functions(config)[0]} judges predicted observations, and this agent has no "
            "world model with a decoder. Train the default recipe or a dreamer preset."
        )
    taken, behavior, explorer = method_of(config).behaviors, config.behavior, config.expl_behavior
    if not taken and (behavior, explorer) != ("actor_critic", "greedy"):
        name = explorer if behavior == "actor_critic" else behavior
        raise UsageError(
            f"The behaviour {name} needs a world model, and {config.method} has none. Drop it, "
            "or use the default recipe or a dreamer preset."
        )
    if taken and explorer in EXPLORERS and explorer not in taken:
        raise UsageError(
            f"{explorer} learns from the RSSM's latents and losses, which {config.method} does not "
            "have. Use it with the default recipe or a dreamer preset."
        )


def acts_on_rewards(config: Config) -> bool:
    """Whether the task behaviour has nothing to go by but the reward that the model learned."""
    return config.behavior in ("actor_critic", "mppi") and not config.mppi.objective


def require_purpose(config: Config, task: Task) -> None:
    if task.spaces.disturbances and not config.mppi.objective:
        raise UsageError(
            "This agent learned with measured disturbances, and only the planner can act on their "
            "forecast: an actor or a critic would take them for its own to set. Give it "
            "--mppi.objective path.py:name; imagine and as_env work as it is."
        )
    if acts_on_rewards(config) and not task.spaces.rewarded:
        raise UsageError(
            "This agent learned from data without rewards. It has a world model but nothing to aim "
            "for, so its actions would be arbitrary. Give it one with --mppi.objective "
            "path.py:name, or train it with a reward column or --reward; imagine and as_env "
            "work as it is."
        )


def check_tasks(config: Config, tasks: Sequence[Task]) -> None:
    _check_method(config)
    if len(tasks) > 1:
        _check_multi_task(config, tasks)
    decodes = can_decode(config)
    our_encoder = method_of(config).reads("network") and config.network.encoder == "auto"
    spaces = tasks[0].spaces
    if any(task.spaces.disturbances for task in tasks) and not decodes:
        raise UsageError(
            "Measured disturbances need a world model with a decoder, and this agent has none. "
            "Train the default recipe, or make those columns part of the observation."
        )
    if spaces.has_images and (our_encoder or decodes):
        size = config.observation.image_size
        if size % 16 or (config.network.cnn == "unpadded" and size != 64):
            raise UsageError(
                f"observation.image_size is {size}; the {config.network.cnn} network needs "
                f"{'64' if config.network.cnn == 'unpadded' else 'a multiple of 16'}."
            )
    if spaces.has_images and decodes and config.network.cnn == "pooled":
        for key, value, step in (
            ("rssm.deter", config.rssm.deter, 8),
            ("network.cnn_depth", config.network.cnn_depth, 2),
        ):
            if value % step:
                raise UsageError(
                    f"{key} is {value}; the pooled network's decoder needs a multiple of {step}."
                )
    if config.expl_behavior == "model_loss":
        model = config.world_model
        present = {
            "kl": True,
            "reward": True,
            "continue": model.continue_scale > 0,
            "image": decodes and spaces.has_images,
            "vector": decodes and any(leaf.kind != "image" for leaf in spaces.observation),
        }
        if not present[config.model_loss.target]:
            raise UsageError(
                f"model_loss.target is {config.model_loss.target}, a loss that this model lacks. "
                f"Choose from: {', '.join(name for name in present if present[name])}."
            )


def _check_multi_task(config: Config, tasks: Sequence[Task]) -> None:
    if not method_of(config).several_tasks:
        raise UsageError(
            f"Only {methods_that('several_tasks')} learns several tasks at once, and {len(tasks)} "
            "were given. Choose that method with --configs, or give one task."
        )
    if keys := planner_keys(config):
        raise UsageError(f"{keys[0]} is in one task's units, and there are several tasks. Drop it.")
    if len({task.name for task in tasks}) < len(tasks):
        raise UsageError("A task is named twice. Name each once; --envs runs several copies.")
    if config.batch_size < len(tasks):
        raise UsageError(
            f"batch_size is {config.batch_size}; {len(tasks)} tasks need one row each."
        )
    for name, spaces in tasks:
        if spaces.has_images or any(leaf.kind == "discrete" for leaf in spaces.action):
            raise UsageError(
                f"Several tasks need vector observations and continuous actions, but {name} has "
                f"{'images' if spaces.has_images else 'discrete actions'}. Train it on its own."
            )
