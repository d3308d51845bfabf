"""Warns of settings that an agent never reads, and names those that it does. No TensorFlow."""

import logging
from collections.abc import Collection, Iterable

from tfwm.agents.pairing import AIMS, has_aims
from tfwm.core.config.keys import key_types
from tfwm.core.config.schema import Config
from tfwm.core.imports import named_code
from tfwm.core.registry import EXPLORERS, TASK_BEHAVIORS, method_of

_ALWAYS_READ = ("", "observation", "optimizer", "auto_discount")
_ENCODER = ("encoder", "encoder_args", "freeze_encoder", "share_encoder")  # For every method.
_BEHAVIOR_SECTIONS = {
    "actor_critic": "behavior is actor_critic",
    "mppi": "behavior is mppi",
    "plan2explore": "expl_behavior is plan2explore",
    "model_loss": "expl_behavior is model_loss",
}
_SYNONYMS = ({"lr", "actor_lr", "critic_lr"}, {"deter", "latent"}, {"units", "hidden"})
_OWN_ARGUMENTS = ("method_args", "network.encoder_args", "world_model.dynamics_args")
_SEARCH = (
    *("spectral_norm", "rounds", "gradient_penalty", "acting_noise", "polish_rate", "polish_noise"),
    *("langevin_steps", "langevin_rate", "langevin_noise", "langevin_clip"),
)
_COLLECTION = ("steps", "prefill", "pretrain", "train_every", "replay_capacity", "envs")

log = logging.getLogger("tfwm")


def warn_of_unused(
    config: Config, keys: Iterable[str], *, has_images: bool, fixed_sources: bool = False
) -> None:
    """With `fixed_sources`, nothing is learned from but the config's own task or dataset."""
    if config.behavior not in TASK_BEHAVIORS or config.expl_behavior not in EXPLORERS:
        return  # A user's part may read anything.
    method = method_of(config)
    if method.sections is None or any(
        key not in ("task", "reward", "callbacks", *AIMS) for key, _ in named_code(config)
    ):
        return
    sections = _sections(config)
    switched_off = _switched_off(config, has_images=has_images, fixed_sources=fixed_sources)
    for key in keys:
        section = key.rpartition(".")[0]
        if (
            section in _BEHAVIOR_SECTIONS
            and section not in sections
            and method.reads("actor_critic")
        ):
            log.warning("%s has no effect unless %s.", key, _BEHAVIOR_SECTIONS[section])
        elif _is_foreign(config, key, sections):
            advice = _counterparts(config, key, sections)
            log.warning("%s has no effect on %s. Set %s.", key, config.method, advice)
        elif key in switched_off:
            log.warning("%s has no effect %s.", key, switched_off[key])


def _sections(config: Config) -> list[str]:
    """Those that the agent reads."""
    sections = list(method_of(config).sections or ())
    explores = config.expl_behavior in _BEHAVIOR_SECTIONS
    if config.behavior == "random" and not explores:
        sections = [name for name in sections if name != "actor_critic"]
    sections += ["mppi"] * (config.behavior == "mppi") + [config.expl_behavior] * explores
    return sections


def _is_foreign(config: Config, key: str, sections: Collection[str]) -> bool:
    section, _, name = key.rpartition(".")
    if key == "network.units" and method_of(config).reads("offline"):
        return True
    return section not in (*_ALWAYS_READ, *sections) and name not in _ENCODER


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
        (True, "on the built-in parts, which have sections", _OWN_ARGUMENTS),
        (not has_aims(config), "without mppi.objective or mppi.constraint", ["mppi.context"]),
        (not config.callbacks, "without callbacks", ["callback_args"]),
        (config.expl_behavior == "greedy", "unless expl_behavior is set", ["expl_until"]),
        (
            fixed_sources and not collects,
            "on a dataset unless online is true. Its budget is updates",
            [*_COLLECTION, "train_at", "overlap"],
        ),
        (
            fixed_sources and not (config.dataset and config.online),
            "without a dataset and online true",
            ["dataset_share"],
        ),
        (
            bool(config.control_hz) or config.train_at != "step",
            "with control_hz or train_at episode_end",
            ["overlap"],
        ),
        (
            fixed_sources and not config.dataset,
            "without a dataset. A task's budget is steps",
            ["updates", "holdout", "top_up", "online"],
        ),
        (
            method_of(config).reads("offline"),
            f"on {config.method}. Set offline.history or offline.chunk",
            ["batch_length"],
        ),
        (
            not method_of(config).needs_rewards,
            f"on {config.method}, which only imitates. idql learns from rewards",
            ["discount", "normalize_reward", "offline.reward_shift"],
        ),
        (
            not has_images,
            "without images. See observation.inputs",
            ["network.cnn", "network.cnn_depth", "world_model.image_scale", "tdmpc2.frames"],
        ),
        (
            "actor_critic" not in _sections(config) and config.behavior != "mppi",
            "without the actor-critic or the planner",
            ["smoothness"],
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
        (method_of(config).reads("ibc"), "on an energy", ["offline.relative"]),
        (config.idql.loss != "exponential", "unless idql.loss is exponential", ["idql.sharpness"]),
        (config.idql.loss == "exponential", "while idql.loss is exponential", ["idql.expectile"]),
        (
            config.ibc.optimizer != "ranking",
            "unless ibc.optimizer is ranking",
            [key for key in key_types() if key.startswith("proposal.")],
        ),
        (
            config.ibc.optimizer == "ranking",
            "while ibc.optimizer is ranking",
            [f"ibc.{name}" for name in _SEARCH],
        ),
    ]
    return {key: reason for applies, reason, keys in rules if applies for key in keys}
