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
    """Raw and flat, without disturbances. It has the `leading` axes if those are given."""
    spaces = spaces.controls()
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


def read_context(policy: Policy, context: Any, batch: tuple[int, ...] | None) -> Array:
    """Float32 [B, C] or [B, H, C], where B may be 1. A number is a context of one entry.

    Args:
        batch: The observation's leading axes, or None if the context is for whole episodes.
    """
    if policy.controller.context is None:
        raise UsageError(
            "context is for mppi.objective and mppi.constraint, and this agent has neither. Give "
            'one with tfwm.load(path, mppi={"objective": function}).'
        )
    values = _read_numbers(context, "context")
    if batch is None or not policy.planning.horizon:
        rows = batch[0] if batch else 1
        if values.shape[:-1] not in ((), (1,), (rows,)):
            each = f", or [{rows}, C] for each row's own" if batch else ""
            raise UsageError(f"context has the shape {list(values.shape)}; expected [C]{each}.")
        return np.atleast_2d(values)
    values = values.reshape(_shape_by_step(values.shape, "context", "C", batch))
    return values if np.ndim(context) == len(batch) + 2 else values[:, 0]


def read_forecast(spaces: Spaces, forecast: Any, batch: tuple[Any, ...]) -> Array:
    """Float32 [B, H, D] from the disturbances to come, where B may be 1 and D may be 0."""
    if not require_disturbances(spaces, forecast, "forecast"):
        return np.zeros([1, 1, 0], np.float32)
    values = _read_numbers(forecast, "forecast")
    return values.reshape(forecast_shape(spaces, values.shape, batch))


def read_disturbances(spaces: Spaces, disturbances: Any, leading: tuple[int, ...]) -> Array:
    """Float32 [*leading, D]: those that acted beside each past action."""
    require_disturbances(spaces, disturbances, "disturbances")
    values, expected = _read_numbers(disturbances, "disturbances"), [*leading, spaces.disturbances]
    if list(values.shape) != expected:
        raise UsageError(
            f"disturbances has the shape {list(values.shape)}; expected {expected}, a row beside "
            "each of actions."
        )
    return values


def require_disturbances(spaces: Spaces, value: Any, name: str) -> bool:
    """Whether the agent has any. It refuses a `value` that is missing then, or needless else."""
    if spaces.disturbance and value is None:
        raise UsageError(
            f"This agent learned with measured disturbances, so it needs {name}: a row for each "
            f"step, with {_disturbance_names(spaces)}."
        )
    if not spaces.disturbance and value is not None:
        raise UsageError(
            f"{name} is for measured disturbances, and this agent has none. Drop it, or name "
            "their columns when you train, with load_dataset(..., disturbance=[...])."
        )
    return value is not None


def forecast_shape(spaces: Spaces, shape: Sequence[Any], batch: tuple[Any, ...]) -> list[Any]:
    """That of a forecast with all three axes."""
    if shape[-1] != spaces.disturbances:
        raise UsageError(
            f"forecast has the shape {list(shape)}; expected {[*batch, 'H', spaces.disturbances]}: "
            f"a row for each step, with {_disturbance_names(spaces)}."
        )
    return _shape_by_step(shape, "forecast", spaces.disturbances, batch)


def _shape_by_step(
    shape: Sequence[Any], name: str, width: int | str, batch: tuple[Any, ...]
) -> list[Any]:
    """[B or 1, H, width], for a `shape` that may lack H, or B and H. None is an unknown size."""
    *leading, last = shape
    rows, steps = leading[: len(batch)], leading[len(batch) :]
    fits = rows in ([], [1], [*batch]) or None in (*rows, *batch)
    if not fits or len(steps) > 1 or steps == [0]:
        shared = f", or [1, H, {width}] for all rows" if batch else ""
        forms = (", ".join(map(str, [*batch, *axes, width])) for axes in ([], ["H"]))
        raise UsageError(
            f"{name} has the shape {list(shape)}; expected [{next(forms)}], or [{next(forms)}] "
            f"with a row for each step{shared}."
        )
    return [*(rows or [1]), *(steps or [1]), last]


def _disturbance_names(spaces: Spaces) -> str:
    names = spaces.disturbance.elements if spaces.disturbance else ()
    return ", ".join(names) or f"{spaces.disturbances} number(s)"


def _read_numbers(value: Any, name: str) -> Array:
    try:
        values = np.atleast_1d(np.asarray(value, np.float32))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be an array of numbers: {error}") from error
    require_finite(values, name)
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


def with_forecast(actions: Array, forecast: Array) -> Array:
    """Plans [B, P, H, E] beside the disturbances [B or 1, T, D], whose last row is held."""
    rows = np.take(forecast, range(actions.shape[2]), 1, mode="clip")[:, None]
    rows = np.broadcast_to(rows, [*actions.shape[:-1], rows.shape[-1]])
    return np.concatenate([actions, rows], -1)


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
