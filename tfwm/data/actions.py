"""Puts recorded actions in the terms of a declared action space."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf, bounds
from tfwm.data.table import Table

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


def with_actions(table: Table, leaves: Sequence[Leaf], action: Array) -> Table:
    """The table with other actions, [stored rows, A], which are zero where episodes start."""
    action = action.astype(np.float32)
    action[table.columns["is_first"]] = 0
    spaces = dataclasses.replace(table.spaces, action=tuple(leaves))
    return dataclasses.replace(table.with_columns(action=action), spaces=spaces)


def decode_one_hot(table: Table, sizes: Sequence[int]) -> Array | None:
    """The choices, [stored rows, len(sizes)], if every action is one-hot groups of these sizes."""
    action = table.columns["action"]
    if action.shape[1] != sum(sizes) or not ((action == 0) | (action == 1)).all():
        return None
    groups = np.split(action, np.cumsum(sizes)[:-1], axis=1)
    if not all(((group.sum(axis=1) == 1) | table.columns["is_first"]).all() for group in groups):
        return None
    return np.stack([group.argmax(axis=1) for group in groups], axis=1)


def mark_normalized(table: Table) -> Table:
    """Recognises actions that are one-hot or in [-1, 1]. Any others stay as they are."""
    (leaf,) = table.spaces.action
    action = table.columns["action"]
    if leaf.size > 1 and (choices := decode_one_hot(table, [leaf.size])) is not None:
        leaf = Leaf((), "discrete", (), "int64", (0.0,), (leaf.size - 1.0,))
        table = with_actions(table, [leaf], choices)
    elif leaf.kind != "discrete" and np.abs(action).max() <= 1 + ROUNDING:
        ones = np.ones(leaf.size)
        table = with_actions(table, with_bounds([leaf], -ones, ones), action.clip(-1, 1))
    else:
        return table
    return dataclasses.replace(table, normalized_actions=True)


def fit_actions(table: Table, leaves: Sequence[Leaf], name: str, owner: str) -> Table:
    """The table with the action space `leaves` of `owner`, or a refusal with both shapes."""
    own = table.spaces.action
    low, high = bounds(leaves)
    discrete = np.concatenate([[leaf.kind == "discrete"] * leaf.size for leaf in leaves])
    action = table.columns["action"]
    if len(own) > 1 and [(a.path, a.size) for a in own] != [(b.path, b.size) for b in leaves]:
        raise action_mismatch(own, leaves, name, owner)
    if action.shape[1] != len(low):
        sizes = (high - low + 1).astype(int).tolist()
        if not discrete.all() or (choices := decode_one_hot(table, sizes)) is None:
            raise action_mismatch(own, leaves, name, owner)
        action = choices + low
    elif table.normalized_actions and own[0].kind == "discrete":
        if own[0].high != tuple(high - low):
            raise action_mismatch(own, leaves, name, owner)
        action = action + low
    elif table.normalized_actions:
        action = action * ((high - low) / 2) + (high + low) / 2

    taken = ~table.columns["is_first"][:, None]
    inside = action.clip(low, high)
    invalid = taken & discrete & (action != np.rint(inside))
    if invalid.any():
        row, index = np.argwhere(invalid)[0]
        raise action_mismatch(
            own,
            leaves,
            name,
            owner,
            f" {action[row, index]:g} is not a choice from {low[index]:g} to {high[index]:g}.",
        )
    outside = (taken & (np.abs(action - inside) > ROUNDING * (high - low))).any(axis=1)
    if outside.any():
        log.warning(
            "%.1f%% of the actions in %s lie outside the bounds of %s, and are clipped to them.",
            100 * outside.sum() / taken.sum(),
            name,
            owner,
        )
    return dataclasses.replace(with_actions(table, leaves, inside), normalized_actions=False)


def action_mismatch(
    own: Sequence[Leaf], wanted: Sequence[Leaf], name: str, owner: str, detail: str = ""
) -> UsageError:
    return UsageError(
        f"The action of {name} is ({outline(own)}), but that of {owner} is "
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
