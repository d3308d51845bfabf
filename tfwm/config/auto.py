"""The settings whose value `auto` follows from a task's episodes and actions."""

from collections.abc import Sequence

from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.core.spaces import Spaces
from tfwm.core.tasks import Task

DISCOUNT_RANGE = (0.95, 0.995)
_USUAL_LENGTH = 500  # Decisions, assumed where an episode has no known limit.
LEAST_PREFILL, _MOST_PREFILL, _PREFILL_PER_AMOUNT = 1000, 10_000, 200  # Decisions.


def discount(config: Config, spaces: Spaces) -> float:
    if config.discount != "auto":
        return config.discount
    length = spaces.episode_length or _USUAL_LENGTH
    horizon = max(length / 5, min(length, config.auto_discount.lookahead))
    return min(max(1 - 1 / horizon, DISCOUNT_RANGE[0]), DISCOUNT_RANGE[1])


def warm_up(config: Config, tasks: Sequence[Task]) -> tuple[int, int]:
    """The random frames before learning, and the updates right after them."""
    if method_of(config).reads("tdmpc2"):
        wanted = 5 * max(task.spaces.episode_length or _USUAL_LENGTH for task in tasks)
    else:  # With many joints, a critic that starts on less data settles on a poor posture.
        amounts = max(int((~task.spaces.controls().is_choice).sum()) for task in tasks)
        wanted = min(_PREFILL_PER_AMOUNT * amounts, _MOST_PREFILL)
    frames = max(LEAST_PREFILL, wanted) * config.action_repeat
    prefill = frames if config.prefill == "auto" else config.prefill
    decisions = prefill // config.action_repeat
    return prefill, decisions if config.pretrain == "auto" else config.pretrain
