"""Puts recorded observations in the terms of a task's observation space."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf
from tfwm.data.action_fitting import outline
from tfwm.data.columns import map_column
from tfwm.data.table import Table


def fit_observations(table: Table, leaves: Sequence[Leaf], name: str, owner: str) -> Table:
    """The table with just the observation `leaves` of `owner`, or a refusal with both shapes."""
    own = table.spaces.observation
    columns = {key: table.columns[key] for key in table.columns.keys() - table.spaces.observations}
    stored = {field: table.columns[field.key("obs")] for field in own} | table.spares
    proper = [field for field in own if field.key("obs") not in table.extras]
    for leaf in leaves:
        field = _match(leaf, list(stored), alone=False)
        if len(leaves) == 1:
            field = field or _match(leaf, proper, alone=True) or _match(leaf, own, alone=True)
        if field is None:
            raise UsageError(
                f"The observation of {name} is ({outline(own)}), but that of {owner} is "
                f"({outline(leaves)}), and no one field matches ({leaf}). Use a dataset that was "
                "recorded for it, or leave out the fields that the dataset lacks."
            )
        where = f"The observation ({field}) of {name}"
        columns[leaf.key("obs")] = _recast(stored[field], leaf, where, owner)
    spaces = dataclasses.replace(table.spaces, observation=tuple(leaves))
    return dataclasses.replace(
        table, spaces=spaces, columns={key: columns[key] for key in spaces.columns}
    )


def _match(wanted: Leaf, fields: Sequence[Leaf], alone: bool) -> Leaf | None:
    """The field of the same name, or else the only one that a task's lone leaf could mean."""
    found = [field for field in fields if field.key("obs") == wanted.key("obs")]
    if not found and alone:
        # Two vectors with different names are different things, however alike their shapes.
        found = [
            field
            for field in fields
            if not (field.path and wanted.path) or field.kind == wanted.kind == "image"
        ]
    found = [field for field in found if _squeezed(field) == _squeezed(wanted)]
    return found[0] if len(found) == 1 else None


def _squeezed(leaf: Leaf) -> list[int]:
    return [size for size in leaf.shape if size != 1]


def _recast(column: Array, leaf: Leaf, where: str, owner: str) -> Array:
    if isinstance(column, np.ndarray):  # Frames that are still in their files are reshaped below.
        column = column.reshape(len(column), *leaf.shape)
    if (column.dtype, column.shape[1:]) == (
        leaf.stored_dtype,
        leaf.shape,
    ) and leaf.kind != "discrete":
        return column
    if leaf.stored_dtype == "float32":
        return map_column(column, lambda rows: rows, leaf.shape, "float32")
    low, high = (leaf.low, leaf.high) if leaf.kind == "discrete" else ((0,), (255,))

    def require_whole(rows: Array) -> Array:
        flat = rows.reshape(len(rows), -1)
        if (wrong := flat != np.rint(flat.clip(low, high))).any():
            raise UsageError(
                f"{where} holds {flat[wrong][0]:g}, but {owner} has whole numbers from "
                f"{min(low):g} to {max(high):g} there. Convert the dataset to those units."
            )
        return rows

    return map_column(column, require_whole, leaf.shape, leaf.stored_dtype)
