"""Puts recorded observations in the terms of a task's observation space."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf
from tfwm.datasets.action_fitting import outline
from tfwm.datasets.columns import map_column
from tfwm.datasets.fields import FieldPath
from tfwm.datasets.table import Table

MOST_TASKS = 1024  # Each is an input of the network.


def task_leaf(path: FieldPath, texts: Mapping[int, str]) -> Leaf:
    """A choice among the tasks with these numbers. Numbers between them have no text."""
    low, high = min(texts), max(texts)
    categories = tuple(texts.get(number, "") for number in range(low, high + 1))
    return Leaf(path, "discrete", (), "int64", (float(low),), (float(high),), categories=categories)


def task_numbers(leaf: Leaf) -> dict[str, int]:
    return {text: number for number, text in enumerate(leaf.categories, int(leaf.low[0])) if text}


def is_instruction(leaf: Leaf) -> bool:
    """Whether it says which task an episode shows: a number for its text, or an embedding of it."""
    return bool(leaf.categories) or leaf.label.endswith("language_embedding")


def fit_observations(table: Table, leaves: Sequence[Leaf], name: str, owner: str) -> Table:
    """The table with just the observation `leaves` of `owner`, or a refusal with both shapes."""
    observed, stored = table.spaces.observation, table.fields
    infos = dict(table.infos)
    columns = {key: table.columns[key] for key in table.columns.keys() - table.spaces.observations}
    for leaf in leaves:
        if (field := _match(leaf, table, alone=len(leaves) == 1)) is None:
            raise UsageError(
                f"The observation of {name} is ({outline(observed)}), but that of {owner} is "
                f"({outline(leaves)}), and no one field matches ({leaf}). Use a dataset that was "
                "recorded for it, or leave out the fields that the dataset lacks."
            )
        where = f"The observation ({field}) of {name}"
        column = stored[field]
        infos.pop(field, None)
        if field.categories and leaf.categories:
            column = _renumbered(column, field, leaf, name, owner)
        columns[leaf.key("obs")] = _recast(column, leaf, where, owner)
    spaces = dataclasses.replace(table.spaces, observation=tuple(leaves))
    columns = {key: columns[key] for key in spaces.columns}
    return dataclasses.replace(table, spaces=spaces, columns=columns, infos=infos)


def _match(wanted: Leaf, table: Table, alone: bool) -> Leaf | None:
    """The field of the same name, or else the only observation that a lone leaf could mean."""
    found = [field for field in table.fields if field.key("obs") == wanted.key("obs")]
    if not found and alone:
        # Two vectors with different names are different things, however alike their shapes.
        found = [
            field
            for field in table.spaces.observation
            if not (field.path and wanted.path) or field.kind == wanted.kind == "image"
        ]
    found = [field for field in found if _squeezed(field) == _squeezed(wanted)]
    found = [field for field in found if not is_instruction(field)] or found
    return found[0] if len(found) == 1 else None


def _renumbered(column: Array, field: Leaf, leaf: Leaf, name: str, owner: str) -> Array:
    """A column of tasks, with the number that `leaf` has for each one's text."""
    numbers = task_numbers(leaf)
    for text in task_numbers(field).keys() - numbers.keys():
        raise UsageError(
            f"{name} shows the task {text!r}, but {owner} knows only {list(numbers)}. "
            "Train a new agent on all the datasets together."
        )
    replacements = np.array([numbers.get(text, -1) for text in field.categories], np.int32)
    return replacements[column - int(field.low[0])]


def _squeezed(leaf: Leaf) -> list[int]:
    return [size for size in leaf.shape if size != 1]


def _recast(column: Array, leaf: Leaf, where: str, owner: str) -> Array:
    if isinstance(column, np.ndarray):  # Frames that are still in their files are reshaped below.
        column = column.reshape(len(column), *leaf.shape)
    has_range = leaf.kind == "discrete" or leaf.pixel_range != (0, 255)
    if column.dtype == leaf.stored_dtype and column.shape[1:] == leaf.shape and not has_range:
        return column

    def checked(rows: Array) -> Array:
        if len(wrong := leaf.outside(rows.reshape(len(rows), *leaf.shape))):
            raise UsageError(
                f"{where} holds {wrong[0]:g}, but {owner} has {leaf.allowed} there. "
                "Convert the dataset to those units."
            )
        return rows

    return map_column(column, checked, leaf.shape, leaf.stored_dtype)
