"""Checks what users pass to an agent, and turns it into rows."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.config.values import Natural, Range, coerce
from tfwm.core.errors import UsageError, require_memory
from tfwm.core.masks import flatten_masks, masks_in
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.dataset import Dataset

Samples = Annotated[int, Range("from 1 to 100,000", 1, 100_000)]


def sort_source(source: Any) -> tuple[list[Any], list[Any]]:
    """The environments and the datasets in `source`, which is one of them or a list."""
    items = list(source) if isinstance(source, list | tuple) else [] if source is None else [source]

    def is_data(item: Any) -> bool:
        is_path = isinstance(item, str) and Path(item).expanduser().exists()
        return is_path or isinstance(item, Dataset | os.PathLike)

    return [item for item in items if not is_data(item)], list(filter(is_data, items))


def read_count(name: str, value: Any) -> int:
    return coerce(name, value, Natural)


def read_samples(samples: Any, bytes_each: int) -> int | None:
    if samples is None:
        return None
    samples = coerce("samples", samples, Samples)
    # A step holds the states that it leaves and those that it reaches.
    require_memory(2 * samples * bytes_each, f"{samples:,} samples", "Lower samples or the batch.")
    return samples


def read_observation(spaces: Spaces, observation: Any) -> tuple[Rows, tuple[int, ...]]:
    """Its columns, and the leading axes that they share."""
    observation = by_field(spaces.observation, observation)
    rows, leading = spaces.flatten_observation(observation), set()
    for key, leaf in spaces.observations.items():
        leading.add(rows[key].shape[: rows[key].ndim - len(leaf.shape)])
        require_finite(rows[key], f"observation {leaf.label}".strip())
        _require_inside(leaf, observation, "observation")
    if len(leading) > 1:
        raise UsageError(
            f"The observation's fields have different batch shapes: {sorted(leading)}."
        )
    return rows, leading.pop()


def read_action(spaces: Spaces, action: Any, name: str, leading: tuple[int, ...] | None) -> Array:
    """Raw and flat, with the `leading` axes if those are given."""
    action = by_field(spaces.action, action)
    flat = spaces.flatten_action(action)
    if leading is not None and flat.shape[:-1] != leading:
        raise UsageError(
            f"{name} has the leading shape {list(flat.shape[:-1])}; expected {list(leading)}."
        )
    require_finite(flat, name)
    for leaf in spaces.action:
        _require_inside(leaf, action, name)
    return flat


def read_context(policy: Policy, context: Any, rows: int | None = None) -> Array:
    """Float32 [C], or [rows, C] if each row has its own. A number is a context of one entry."""
    if policy.controller.context is None:
        raise UsageError(
            "context is for mppi.objective and mppi.constraint, and this agent has neither. Give "
            'one with tfwm.load(path, mppi={"objective": function}).'
        )
    try:
        values = np.atleast_1d(np.asarray(context, np.float32))
    except (TypeError, ValueError) as error:
        raise UsageError(f"context must be a vector of numbers: {error}") from error
    if values.shape[:-1] not in ((), (1,), (rows,)):
        each = f", or [{rows}, C] for each row's own" if rows else ""
        raise UsageError(f"context has the shape {list(values.shape)}; expected [C]{each}.")
    require_finite(values, "context")
    return values


def read_masks(spaces: Spaces, masks: Sequence[Any], leading: tuple[int, ...]) -> Array:
    """Bool [B, K], from `masks` that each have the `leading` axes, () or (B,)."""
    if not spaces.choices:
        raise UsageError("This agent takes no action_masks, as it has no discrete actions.")
    batches = [_by_row(mask, leading[0]) if leading else [mask] for mask in masks]
    return np.array([flatten_masks(spaces, row) for row in zip(*batches, strict=True)])


def observed_masks(observation: Any) -> list[Any]:
    """The masks in an observation or a batch of them, whether or not the networks see them."""
    if isinstance(observation, list | tuple):
        return [list(batch) for batch in zip(*map(masks_in, observation), strict=False)]
    return masks_in(observation)


def require_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        raise UsageError(f"The {name} holds NaN or infinity. Replace those values first.")


def _by_row(masks: Any, rows: int) -> list[Any]:
    """Each row's mask, from a sequence of them or from a dict or tuple of batches."""
    if masks is None:
        return [None] * rows
    if isinstance(masks, Mapping):
        parts = {key: _by_row(part, rows) for key, part in masks.items()}
        return [{key: part[row] for key, part in parts.items()} for row in range(rows)]
    if isinstance(masks, tuple) and _holds_batches(masks):
        return list(zip(*(_by_row(part, rows) for part in masks), strict=True))
    if isinstance(masks, list | tuple) or np.ndim(masks):
        if len(masks) == rows:
            return list(masks)
        if rows == 1:
            return [masks]
    raise UsageError(f"action_masks must hold one mask for each of the {rows} observations.")


def _holds_batches(masks: Any) -> bool:
    if isinstance(masks, Mapping | tuple):
        return any(map(_holds_batches, masks.values() if isinstance(masks, Mapping) else masks))
    return np.ndim(masks) > 1


def by_field(leaves: Sequence[Leaf], value: Any) -> Any:
    """A list of steps, each a dict or a tuple, as one dict or tuple of lists."""
    roots = [leaf.path[0] for leaf in leaves if leaf.path]
    if not roots or not isinstance(value, list | tuple) or not value:
        return value
    # A list may also stand for the tuple itself.
    if isinstance(roots[0], int) and (isinstance(value, tuple) or len(value) == int(roots[-1]) + 1):
        return value
    steps = [by_field(leaves, step) for step in value]
    fields: dict[Any, Any] = {}
    for leaf in leaves:
        with contextlib.suppress(LookupError, TypeError):  # Reading it then names what is missing.
            parent = functools.reduce(
                lambda x, part: x.setdefault(part, {}), leaf.path[:-1], fields
            )
            parent[leaf.path[-1]] = [leaf.pick(step) for step in steps]
    return fields


def _require_inside(leaf: Leaf, nest: Any, name: str) -> None:
    if leaf.stored_dtype == "float32":
        return
    if (wrong := leaf.outside(np.asarray(leaf.pick(nest)))).size:
        where = f"{name} {leaf.label}".strip()
        raise UsageError(f"The {where} holds {wrong[0]}, but its space has {leaf.allowed}.")
