"""A task as an agent remembers it, and the settings that follow from its episodes' length."""

from collections.abc import Sequence
from typing import NamedTuple

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError, choose
from tfwm.core.spaces import Spaces

DISCOUNT_RANGE = (0.95, 0.995)
_USUAL_LENGTH = 500  # Decisions, assumed where an episode has no known limit.


class Task(NamedTuple):
    name: str
    spaces: Spaces


def find_task(tasks: Sequence[Task], name: str | None) -> int:
    """The index of the task called `name`, which an agent with one task does not need."""
    names = [task.name for task in tasks]
    if len(tasks) == 1:
        return 0
    if name is None:
        raise UsageError(f"This agent has several tasks. Name one of: {', '.join(names)}.")
    return names.index(choose(name, names, "task"))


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
