"""A task as an agent remembers it."""

from collections.abc import Sequence
from typing import NamedTuple

from tfwm.core.errors import UsageError, choose
from tfwm.core.spaces import Spaces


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
