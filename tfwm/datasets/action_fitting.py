"""Puts recorded actions in the terms of a declared action space."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf, bounds
from tfwm.datasets.action_bounds import taken_actions
from tfwm.datasets.columns import COPY_SHARE, ColumnWriter, slabs
from tfwm.datasets.table import Table

ROUNDING = 1e-3

log = logging.getLogger("tfwm")


def with_bounds(leaves: Sequence[Leaf], low: Array, high: Array) -> tuple[Leaf, ...]:
    edges = np.cumsum([leaf.size for leaf in leaves])[:-1]
    return tuple(
        dataclasses.replace(leaf, low=tuple(lows.tolist()), high=tuple(highs.tolist()))
        for leaf, lows, highs in zip(
            leaves, np.split(low, edges), np.split(high, edges), strict=True
        )
    )


def with_actions(table: Table, leaves: Sequence[Leaf], convert: Callable[[Array], Array]) -> Table:
    """The table with its actions converted, [n, A] at a time. They stay zero at episode starts."""
    spaces = dataclasses.replace(table.spaces, action=tuple(leaves))
    action, is_first = table.columns["action"], table.columns["is_first"]
    writer = ColumnWriter((spaces.action_size,), "float32", COPY_SHARE)
    for slab in slabs(action.shape):
        writer.append(np.where(is_first[slab, None], 0, convert(action[slab])))
    return dataclasses.replace(table.with_columns(action=writer.finish()), spaces=spaces)


def is_one_hot(table: Table, sizes: Sequence[int]) -> bool:
    """Whether every action is one-hot groups of these sizes."""
    return table.spaces.action_size == sum(sizes) and all(
        ((group == 0) | (group == 1)).all() and (group.sum(axis=1) == 1).all()
        for action in taken_actions(table.columns)
        for group in _groups(action, sizes)
    )


def decode_one_hot(action: Array, sizes: Sequence[int]) -> Array:
    """The choices, [n, len(sizes)]."""
    return np.stack([group.argmax(axis=1) for group in _groups(action, sizes)], axis=1)


def _groups(action: Array, sizes: Sequence[int]) -> list[Array]:
    return np.split(action, np.cumsum(sizes)[:-1], axis=1)


def mark_normalized(table: Table) -> Table:
    """Recognises actions that are one-hot or in [-1, 1]. Any others stay as they are."""
    (leaf,) = table.spaces.action
    if leaf.size > 1 and is_one_hot(table, [leaf.size]):
        choice = Leaf((), "discrete", (), "int64", (0.0,), (leaf.size - 1.0,))
        table = with_actions(table, [choice], lambda action: decode_one_hot(action, [leaf.size]))
    elif leaf.kind != "discrete" and np.abs(leaf.low + leaf.high).max() <= 1 + ROUNDING:
        ones = np.ones(leaf.size)
        table = with_actions(table, with_bounds([leaf], -ones, ones), lambda a: a.clip(-1, 1))
    else:
        return table
    return dataclasses.replace(table, normalized_actions=True)


def fit_actions(table: Table, leaves: Sequence[Leaf], name: str, owner: str) -> Table:
    """The table with the action space `leaves` of `owner`, or a refusal with both shapes."""
    recorded = table.spaces.action
    low, high = bounds(leaves)
    discrete = np.concatenate([[leaf.kind == "discrete"] * leaf.size for leaf in leaves])
    if (convert := _conversion(table, leaves)) is None:
        raise action_mismatch(recorded, leaves, name, owner)

    steps, outside, changed = 0, 0, False
    for stored in taken_actions(table.columns):
        action = convert(stored)
        inside = action.clip(low, high)
        if (invalid := discrete & (action != np.rint(inside))).any():
            row, index = np.argwhere(invalid)[0]
            choices = f"{low[index]:g} to {high[index]:g}"
            detail = f" {action[row, index]:g} is not a choice from {choices}."
            raise action_mismatch(recorded, leaves, name, owner, detail)
        steps += len(action)
        outside += int((np.abs(action - inside) > ROUNDING * (high - low)).any(axis=1).sum())
        changed = changed or not np.array_equal(inside, stored)
    if outside:
        log.warning(
            "%.1f%% of the actions in %s (%d) lie outside the bounds of %s, and are clipped to "
            "them.",
            100 * outside / steps,
            name,
            outside,
            owner,
        )
    if changed:
        table = with_actions(table, leaves, lambda action: convert(action).clip(low, high))
    spaces = dataclasses.replace(table.spaces, action=tuple(leaves))
    return dataclasses.replace(table, spaces=spaces, normalized_actions=False)


def _conversion(table: Table, leaves: Sequence[Leaf]) -> Callable[[Array], Array] | None:
    """What puts stored actions in the units of `leaves`, if anything does."""
    recorded = table.spaces.action
    low, high = bounds(leaves)
    if len(recorded) > 1 and [(a.path, a.size) for a in recorded] != [
        (b.path, b.size) for b in leaves
    ]:
        return None
    if table.spaces.action_size != len(low):
        sizes = (high - low + 1).astype(int).tolist()
        if all(leaf.kind == "discrete" for leaf in leaves) and is_one_hot(table, sizes):
            return lambda action: decode_one_hot(action, sizes) + low
        return None
    if not table.normalized_actions:
        return lambda action: action
    if recorded[0].kind == "discrete":
        return (lambda action: action + low) if recorded[0].high == tuple(high - low) else None
    return lambda action: action * ((high - low) / 2) + (high + low) / 2


def action_mismatch(
    recorded: Sequence[Leaf], wanted: Sequence[Leaf], name: str, owner: str, detail: str = ""
) -> UsageError:
    return UsageError(
        f"The action of {name} is ({outline(recorded)}), but that of {owner} is "
        f"({outline(wanted)}).{detail} Use a dataset that was recorded for it."
    )


def outline(leaves: Sequence[Leaf]) -> str:
    """Leaves as a user reads them, with the range of a lone choice."""
    return ", ".join(
        f"{leaf} of {leaf.low[0]:g}..{leaf.high[0]:g}"
        if leaf.kind == "discrete" and leaf.size == 1
        else str(leaf)
        for leaf in leaves
    )
