"""Reads action masks in the forms of Gymnasium and sb3-contrib.

Ours is bool [K]: a flag for each value of each choice, with the action's leaves sorted by path.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import MASK_KEYS, Leaf, Spaces, nest


@dataclasses.dataclass(frozen=True)
class ObservedMask:
    """With the columns `keys` flattened and joined as `x`, the mask is `x[index] != banned`."""

    keys: list[str]
    index: Array
    banned: Array


def masks_in(*holders: Any) -> list[Any]:
    """The masks that observations and infos hold."""
    found = [x.get(key) for x in holders if isinstance(x, Mapping) for key in MASK_KEYS]
    return [mask for mask in found if mask is not None]


def flatten_masks(spaces: Spaces, masks: Sequence[Any]) -> Array:
    """What all of `masks` allow, bool [K]. A choice with no value left is not masked."""
    allowed = np.ones(sum(spaces.choices), bool)
    for mask in masks:
        values, banned = _align(spaces, mask)
        if values.dtype.kind not in "biuf" or not (values >= 0).all():
            raise UsageError(f"The action mask holds {values}. Use 1 to allow and 0 to forbid.")
        allowed &= values != banned
    starts = np.cumsum([0, *spaces.choices[:-1]])
    return allowed | np.repeat(~np.logical_or.reduceat(allowed, starts), spaces.choices)


def observed_mask(spaces: Spaces) -> ObservedMask | None:
    """Where the observation's leaves hold a mask that fits the action, if they do."""
    for name in MASK_KEYS if spaces.choices else ():
        leaves = {k: x for k, x in spaces.observations.items() if x.path[:1] == (name,)}
        if leaves:
            edges = np.cumsum([leaf.size for leaf in leaves.values()])
            places = nest(list(leaves.values()), np.split(np.arange(edges[-1]), edges[:-1]), 1)
            try:
                return ObservedMask(list(leaves), *_align(spaces, places))
            except UsageError:  # An environment is refused for it when it is reset.
                return None
    return None


def _align(spaces: Spaces, mask: Any) -> tuple[Array, Array]:
    """For each of our flags, the entry of `mask` that decides it and the value that forbids it."""
    leaves = [spaces.action[i] for i in spaces.mask_order] or spaces.action
    parts, values, banned = _by_leaf(leaves, mask), [], []
    for leaf in filter(parts.__contains__, spaces.action):
        part, size = parts[leaf], sum(leaf.choices)
        is_binary = leaf.dtype == "int8" and size == 2 * leaf.size
        if part.size == size:
            values.append(part)
            banned.append(np.zeros(size))
        elif is_binary and part.size == leaf.size and part.dtype != bool:
            values.append(part.repeat(2))  # Gymnasium: 0 and 1 force that value, and 2 is free.
            banned.append(np.tile([1, 0], leaf.size))
        else:
            other = f", or {leaf.size} integers as MultiBinary.sample takes" if is_binary else ""
            raise UsageError(
                f"The action mask has {part.size} entries for ({leaf}), which needs {size}, one "
                f"for each value of each choice{other}."
            )
    return np.concatenate(values), np.concatenate(banned, dtype=np.float32)


def _by_leaf(leaves: Sequence[Leaf], mask: Any, depth: int = 0) -> dict[Leaf, Array]:
    """The flat part of `mask` for each discrete leaf. `leaves` share `depth` steps of a path."""
    discrete = [leaf for leaf in leaves if leaf.kind == "discrete"]
    if mask is None or not discrete:
        return {leaf: np.ones(sum(leaf.choices)) for leaf in discrete}
    members: dict[Any, list[Leaf]] = {}
    for leaf in leaves:
        if len(leaf.path) > depth:
            members.setdefault(leaf.path[depth], []).append(leaf)
    if 0 in members and _is_nested(mask) and len(mask) == len(members):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping):
        edges = np.cumsum([sum(leaf.choices) for leaf in discrete])[:-1]
        return dict(zip(discrete, np.split(_ravel(mask), edges), strict=True))
    if not members or any(leaf.path[depth] not in mask for leaf in discrete):
        raise UsageError(
            f"The action mask has the keys {list(mask)}, but the action has {list(members)}."
        )
    parts: dict[Leaf, Array] = {}
    for key, member in members.items():
        parts |= _by_leaf(member, mask.get(key), depth + 1)
    return parts


def _is_nested(mask: Any) -> bool:
    is_sequence = isinstance(mask, list | tuple) or getattr(mask, "dtype", None) == np.dtype(object)
    return is_sequence and not all(map(np.isscalar, mask))


def _ravel(mask: Any) -> Array:
    if not _is_nested(mask):
        return np.ravel(mask)
    parts = [_ravel(part) for part in mask if part is not None]
    return np.concatenate([np.zeros(0, bool), *parts])
