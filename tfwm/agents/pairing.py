"""Refuses settings that cannot work together, before anything is built. No TensorFlow."""

import dataclasses
from collections.abc import Sequence

from tfwm.agents.registry import EXPLORERS, TASK_BEHAVIORS, spell_behavior
from tfwm.core.config.schema import OFFLINE_METHODS, Config
from tfwm.core.errors import UsageError
from tfwm.core.tasks import Task


def check_behaviors(config: Config) -> Config:
    """Returns `config` with its behaviours' names in their stored spelling."""
    behavior = spell_behavior(config.behavior, TASK_BEHAVIORS, "behavior")
    explorer = spell_behavior(config.expl_behavior, EXPLORERS, "expl_behavior")
    if config.method in OFFLINE_METHODS and (behavior, explorer) != ("actor_critic", "greedy"):
        name = explorer if behavior == "actor_critic" else behavior
        raise UsageError(
            f"The behaviour {name} needs a world model, and {config.method} has none. Drop it, "
            "or use the default recipe or a dreamer preset."
        )
    if config.method == "tdmpc2" and explorer in ("plan2explore", "model_loss"):
        raise UsageError(
            f"{explorer} learns from the RSSM's latents and losses, which tdmpc2 does not have. "
            "Use it with the default recipe or a dreamer preset."
        )
    if explorer == "plan2explore" and config.plan2explore.offset >= config.batch_length:
        raise UsageError(
            f"plan2explore.offset is {config.plan2explore.offset}; keep it below batch_length "
            f"({config.batch_length})."
        )
    return dataclasses.replace(config, behavior=behavior, expl_behavior=explorer)


def check_tasks(config: Config, tasks: Sequence[Task]) -> None:
    if len(tasks) > 1:
        _check_multi_task(config, tasks)
    spaces = tasks[0].spaces
    if spaces.has_images and config.method != "tdmpc2":
        size = config.observation.image_size
        if size % 16 or (config.network.cnn == "unpadded" and size != 64):
            raise UsageError(
                f"observation.image_size is {size}; the {config.network.cnn} network needs "
                f"{'64' if config.network.cnn == 'unpadded' else 'a multiple of 16'}."
            )
    decodes = config.method == "rssm" and config.world_model.objective == "reconstruction"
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
    if config.method != "tdmpc2":
        raise UsageError(
            f"Only tdmpc2 learns several tasks at once, and {len(tasks)} were given. "
            "Add --configs tdmpc2, or give one task."
        )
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
