"""Warns of settings that an agent never reads, and names those that it does. No TensorFlow."""

import logging
from collections.abc import Iterable

from tfwm.config.dynamics import choose_critic, choose_dynamics, only_reader
from tfwm.config.imports import named_code
from tfwm.config.keys import key_types
from tfwm.config.registry import EXPLORERS, TASK_BEHAVIORS, method_of
from tfwm.config.schema import Config
from tfwm.core.spaces import Spaces

_ALWAYS_READ = ("", "observation", "optimizer", "auto_discount")
_ENCODER = ("encoder", "encoder_args", "freeze_encoder", "share_encoder")  # For every method.
_READ_NO_CONFIG = (
    "task",
    "reward",
    "callbacks",
    "selector",
    "mppi.objective",
    "mppi.constraint",
)
_CHOOSERS = {"world_model.dynamics": choose_dynamics, "actor_critic.critic": choose_critic}
_SIZES = {"residual": "rssm.hidden", "rssm": "rssm.deter"}

log = logging.getLogger("tfwm")


def warn_of_unused(
    config: Config, keys: Iterable[str], spaces: Spaces, *, fixed_sources: bool = False
) -> None:
    """With `fixed_sources`, nothing is learned from but the config's own task or dataset."""
    width = sum(sum(x.choices) or x.size for x in (*spaces.observation, *spaces.action))
    for key in keys:
        if not is_read(config, key):
            name = key.rpartition(".")[2]
            twins = [x for x in key_types() if x.endswith(f".{name}") and is_read(config, x)]
            advice = " or ".join(twins) or f"the keys under {', '.join(_sections(config))}"
            log.warning("%s has no effect on this agent. Set %s.", key, advice)
        elif (reader := only_reader(key)) and not _has_own_parts(config):
            part, needed = reader
            chosen = _CHOOSERS[part](config, has_images=spaces.has_images, width=width)
            if chosen != needed:
                size = f", whose size is {_SIZES[chosen]}" if chosen in _SIZES else ""
                text = "%s has no effect on this agent. It is for %s %s, and this has %s%s."
                log.warning(text, key, part, needed, chosen, size)
        elif fixed_sources and key == "steps" and config.dataset and not config.online:
            log.warning("steps has no effect on a dataset unless online is true. Set updates.")
        elif fixed_sources and key == "updates" and not config.dataset:
            log.warning("updates has no effect without a dataset. Set steps.")


def is_read(config: Config, key: str) -> bool:
    """Whether `key` is in a section that the agent reads. A user's part may read any."""
    if _has_own_parts(config):
        return True
    method, (section, _, name) = method_of(config), key.rpartition(".")
    if key == "network.units" and method.reads("offline"):  # Each has a width in its own section.
        return False
    is_common = method.sections is None or section in _ALWAYS_READ or name in _ENCODER
    return is_common or section in _sections(config)


def _has_own_parts(config: Config) -> bool:
    is_ours = config.behavior in TASK_BEHAVIORS and config.expl_behavior in EXPLORERS
    return not is_ours or any(name not in _READ_NO_CONFIG for name, _ in named_code(config))


def _sections(config: Config) -> list[str]:
    behaviors = [x for x in (config.behavior, config.expl_behavior) if x != "actor_critic"]
    with_section = [x for x in behaviors if any(key.startswith(f"{x}.") for key in key_types())]
    return [*(method_of(config).sections or ()), *with_section]
