"""The settings whose value `auto` follows from the length of a task's episodes."""

from collections.abc import Sequence

from tfwm.config.schema import Config
from tfwm.core.spaces import Spaces
from tfwm.core.tasks import Task

DISCOUNT_RANGE = (0.95, 0.995)
_USUAL_LENGTH = 500  # Decisions, assumed where an episode has no known limit.


def discount(config: Config, spaces: Spaces) -> float:
    if config.discount != "auto":
        return config.discount
    length = spaces.episode_length or _USUAL_LENGTH
    horizon = max(length / 5, min(length, config.auto_discount.lookahead))
    return min(max(1 - 1 / horizon, DISCOUNT_RANGE[0]), DISCOUNT_RANGE[1])


def warm_up(config: Config, tasks: Sequence[Task]) -> tuple[int, int]:
    """The random frames before learning, and the updates right after them."""
    longest = max(task.spaces.episode_length or _USUAL_LENGTH for task in tasks)
    frames = max(1000, 5 * longest) * config.action_repeat
    prefill = frames if config.prefill == "auto" else config.prefill
    decisions = prefill // config.action_repeat
    return prefill, decisions if config.pretrain == "auto" else config.pretrain
