"""Warns of settings that an agent never reads, and names those that it does. No TensorFlow."""

import logging
from collections.abc import Collection, Iterable

from tfwm.agents.registry import EXPLORERS, TASK_BEHAVIORS
from tfwm.core.config.keys import key_types
from tfwm.core.config.schema import OFFLINE_METHODS, Config

_OWN_SECTIONS = {  # The one to suggest first comes first.
    "rssm": ("world_model", "rssm", "network"),
    "tdmpc2": ("tdmpc2",),
    "diffusion_bc": ("diffusion", "offline", "network"),
    "idql": ("diffusion", "idql", "offline", "network"),
    "ibc": ("ibc", "offline", "network"),
}
_BEHAVIOR_SECTIONS = {
    "actor_critic": "behavior is actor_critic",
    "mppi": "behavior is mppi",
    "plan2explore": "expl_behavior is plan2explore",
    "model_loss": "expl_behavior is model_loss",
}
_SYNONYMS = ({"lr", "actor_lr", "critic_lr"}, {"deter", "latent"}, {"units", "hidden"})
_COLLECTION = ("steps", "prefill", "pretrain", "train_every", "replay_capacity", "envs")

log = logging.getLogger("tfwm")


def warn_of_unused(
    config: Config, keys: Iterable[str], *, has_images: bool, fixed_sources: bool = False
) -> None:
    """With `fixed_sources`, nothing is learned from but the config's own task or dataset."""
    if config.behavior not in TASK_BEHAVIORS or config.expl_behavior not in EXPLORERS:
        return  # A user's behaviour may read anything.
    sections = _sections(config)
    switched_off = _switched_off(config, has_images=has_images, fixed_sources=fixed_sources)
    for key in keys:
        section = key.rpartition(".")[0]
        if section in _BEHAVIOR_SECTIONS and section not in sections and config.method == "rssm":
            log.warning("%s has no effect unless %s.", key, _BEHAVIOR_SECTIONS[section])
        elif _is_foreign(config, key, sections):
            advice = _counterparts(config, key, sections)
            log.warning("%s has no effect on %s. Set %s.", key, config.method, advice)
        elif key in switched_off:
            log.warning("%s has no effect %s.", key, switched_off[key])


def _sections(config: Config) -> list[str]:
    """Those that the agent reads."""
    sections = list(_OWN_SECTIONS[config.method])
    explores = config.expl_behavior in _BEHAVIOR_SECTIONS
    if config.method == "rssm" and (config.behavior != "random" or explores):
        sections.append("actor_critic")
    sections += ["mppi"] * (config.behavior == "mppi") + [config.expl_behavior] * explores
    return sections


def _is_foreign(config: Config, key: str, sections: Collection[str]) -> bool:
    owned = {*_BEHAVIOR_SECTIONS, *(name for names in _OWN_SECTIONS.values() for name in names)}
    if key == "network.units" and config.method in OFFLINE_METHODS:
        return True
    return key.rpartition(".")[0] in owned.difference(sections)


def _counterparts(config: Config, key: str, sections: list[str]) -> str:
    name = key.rpartition(".")[2]
    alike = next((names for names in _SYNONYMS if name in names), set())
    for names in ([name], sorted(alike)):
        found = [f"{section}.{other}" for section in sections for other in names]
        found = [k for k in found if k in key_types() and not _is_foreign(config, k, sections)]
        if found:
            return " or ".join(found)
    return f"the keys under {' and '.join(sections)}"


def _switched_off(config: Config, *, has_images: bool, fixed_sources: bool) -> dict[str, str]:
    """The keys that another setting makes idle, each with the end of a sentence on why."""
    model, actor = config.world_model, config.actor_critic
    collects = config.online or not config.dataset
    rules: list[tuple[bool, str, Iterable[str]]] = [
        (True, "on the built-in behaviours, which have sections", ["behavior_args"]),
        (config.expl_behavior == "greedy", "unless expl_behavior is set", ["expl_until"]),
        (
            fixed_sources and not collects,
            "on a dataset unless online is true. Its budget is updates",
            _COLLECTION,
        ),
        (
            fixed_sources and not config.dataset,
            "without a dataset. A task's budget is steps",
            ["updates", "holdout", "online"],
        ),
        (
            config.method in OFFLINE_METHODS,
            f"on {config.method}. Set offline.history or offline.chunk",
            ["batch_length"],
        ),
        (
            config.method in ("diffusion_bc", "ibc"),
            f"on {config.method}, which only imitates. idql learns from rewards",
            ["discount", "normalize_reward"],
        ),
        (
            not has_images,
            "without images. See observation.inputs",
            ["network.cnn", "network.cnn_depth", "world_model.image_scale", "tdmpc2.frames"],
        ),
        (not config.rssm.classes, "while rssm.classes is 0", ["rssm.unimix"]),
        (
            model.objective == "barlow",
            "while world_model.objective is barlow. Set world_model.barlow_scale",
            [f"world_model.{name}" for name in ("decoder_layers", "image_scale", "vector_scale")],
        ),
        (
            model.objective != "barlow",
            "unless world_model.objective is barlow",
            ["world_model.barlow_scale"],
        ),
        (
            actor.slow_critic == "none",
            "while actor_critic.slow_critic is none",
            ["actor_critic.slow_rate", "actor_critic.slow_every"],
        ),
        (
            config.diffusion.sampler != "ddim",
            "unless diffusion.sampler is ddim",
            ["diffusion.ddim_steps"],
        ),
    ]
    return {key: reason for applies, reason, keys in rules if applies for key in keys}
