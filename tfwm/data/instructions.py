"""Fields that say which task an episode shows: a number for its text, or an embedding of it."""

from collections.abc import Mapping

from tfwm.core.spaces import Leaf
from tfwm.data.fields import FieldPath

MOST_TASKS = 1024  # Each is an input of the network.


def task_leaf(path: FieldPath, texts: Mapping[int, str]) -> Leaf:
    """A choice among the tasks with these numbers. Numbers between them have no text."""
    low, high = min(texts), max(texts)
    categories = tuple(texts.get(number, "") for number in range(low, high + 1))
    return Leaf(path, "discrete", (), "int64", (float(low),), (float(high),), categories=categories)


def task_numbers(leaf: Leaf) -> dict[str, int]:
    return {text: number for number, text in enumerate(leaf.categories, int(leaf.low[0])) if text}


def is_instruction(leaf: Leaf) -> bool:
    return bool(leaf.categories) or leaf.label.endswith("language_embedding")
