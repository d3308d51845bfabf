"""Turns recorded episodes into rows. The shift to the arrival convention is made here alone."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.action_bounds import extremes, plausible_extremes
from tfwm.datasets.action_fitting import fit_actions, mark_normalized, with_bounds
from tfwm.datasets.boundaries import time_limit
from tfwm.datasets.columns import ColumnWriter, column_writers, slabs
from tfwm.datasets.episodes import Episodes, first_field
from tfwm.datasets.fields import Field, FieldPath, Fields
from tfwm.datasets.frames import FrameColumn, is_large
from tfwm.datasets.table import Table
from tfwm.envs.gym_spaces import observation_leaf
from tfwm.envs.options import EnvOptions

_FLOATS = ("reward", "disturbance")  # Stored as such, whatever type they come in.

log = logging.getLogger("tfwm")


def assemble(parts: Iterable[Episodes], format: str, source: object, pixels: bool = True) -> Table:
    """Reads every part, one at a time.

    Args:
        parts: The episodes. The first part settles the spaces.
        format: The name of their format.
        source: Where they are, for messages.
        pixels: Whether to read byte images. If not, their columns are left out.
    """
    rest = iter(parts)
    if (first := next(rest, None)) is None:
        raise UsageError(f"{source} holds no episodes.")
    spaces = _describe(first, source)
    infos = _observation_leaves(first.infos, first.observation_leaves)
    leaves = spaces.observations | {leaf.key("info"): leaf for leaf in infos}
    layout = {key: (leaf.shape, leaf.stored_dtype) for key, leaf in leaves.items()}
    if first.disturbances is not None:
        layout["disturbance"] = (math.prod(first.disturbances.shape[1:]),), "float32"
    writers = column_writers(spaces, pixels, **layout, unfinished=((), "bool"))
    # Large frames stay in their files. Their columns only say which frame each row has.
    cameras: dict[str, list[tuple[Any, Array]]] = {
        key: [] for key, (field, _) in _observables(first, leaves).items() if is_large(field.array)
    }
    for part in itertools.chain([first], rest):
        _require_like(first, part)
        for key, (field, following) in _observables(part, leaves).items():
            if key in cameras:
                cameras[key].append((field.array, _frame_numbers(part, field)))
            elif key in writers:
                _write_observations(part, field, following, writers[key])
        _write_steps(part, spaces, writers)
    columns: dict[str, Any] = {
        key: FrameColumn.join(cameras[key], writer.dtype) if key in cameras else writer.finish()
        for key, writer in writers.items()
    }
    kept = {leaf: columns.pop(key) for leaf in infos if (key := leaf.key("info")) in columns}
    unfinished = columns.pop("unfinished")
    disturbances = columns.pop("disturbance", None)
    if unused := [x.label for x in infos if not x.categories and x.path not in first.observations]:
        log.warning(
            "Leaving out %s in %s (not observations), unless a task, an agent or "
            "dataset_args.observation names them.",
            ", ".join(map(repr, unused)),
            source,
        )

    if columns["is_first"].all():
        raise UsageError(f"{source} holds no steps.")
    is_known = bool(first.action_leaves) or len(first.action_bounds) == spaces.action_size
    low, high = extremes(columns) if is_known else plausible_extremes(columns, source)
    for index, name in enumerate(name for leaf in spaces.action for name in leaf.elements):
        low[index], high[index] = first.action_bounds.get(name, (low[index], high[index]))
    spaces = dataclasses.replace(
        spaces,
        action=with_bounds(spaces.action, low, high),
        episode_length=_limit(columns),
        bounds_from_data=not is_known,
    )
    has_rewards = first.rewards is not None
    table = Table(format, spaces, columns, has_rewards, unfinished, infos=kept, period=first.period)
    if first.action_leaves:
        table = fit_actions(table, first.action_leaves, str(source), "its action space")
    elif first.normalized_actions:
        table = mark_normalized(table)
    if first.disturbances is None:
        return table
    return _with_disturbances(table, disturbances, first.disturbances.elements)


def _with_disturbances(table: Table, values: Array, names: tuple[str, ...]) -> Table:
    """They follow the actions in one column, so that a world model sees them as further inputs."""
    leaf = Leaf((), "vector", values.shape[1:], "float32", elements=names)
    (leaf,) = with_bounds([leaf], *extremes(table.columns | {"action": values}))
    table = table.with_columns(action=np.hstack([table.columns["action"], values]))
    return dataclasses.replace(table, spaces=table.spaces.with_disturbance(leaf))


def _observables(part: Episodes, leaves: dict[str, Leaf]) -> dict[str, tuple[Field, Field | None]]:
    """The field behind each column of observations or infos, and any next observations."""
    following = part.next_observations or {}
    return {
        key: (part.infos[leaf.path], None)
        if key.startswith("info")
        else (part.observations[leaf.path], following.get(leaf.path))
        for key, leaf in leaves.items()
    }


def _observation_leaves(fields: Fields, declared: Sequence[Leaf]) -> list[Leaf]:
    by_path = {leaf.path: leaf for leaf in declared}
    leaves = []
    for path, field in fields.items():
        leaf = by_path.get(path)
        if leaf is None or leaf.shape != field.shape[1:]:
            dtype = "float32" if field.dtype == np.float16 else field.dtype.name
            leaf = observation_leaf(path, field.shape[1:], dtype, EnvOptions())
        leaves.append(dataclasses.replace(leaf, elements=field.elements))
    return leaves


def _describe(part: Episodes, source: object) -> Spaces:
    """The spaces, so far without action bounds."""
    observation = _observation_leaves(part.observations, part.observation_leaves)
    action = [
        Leaf(path, "vector", field.shape[1:], "float32", elements=field.elements)
        if field.dtype.kind == "f"
        else Leaf(path, "discrete", field.shape[1:], "int64")
        for path, field in part.actions.items()
    ]
    try:
        return Spaces(tuple(observation), tuple(action))
    except UsageError as error:
        raise UsageError(f"In {source}: {error}") from error


def _require_like(first: Episodes, part: Episodes) -> None:
    def outline(episodes: Episodes) -> dict[tuple[str, FieldPath], Field]:
        optional = {"reward": episodes.rewards, "disturbance": episodes.disturbances}
        return {
            **{("observation", path): field for path, field in episodes.observations.items()},
            **{("info", path): field for path, field in episodes.infos.items()},
            **{("action", path): field for path, field in episodes.actions.items()},
            **{(role, ()): field for role, field in optional.items() if field is not None},
        }

    expected, found = outline(first), outline(part)
    for key in sorted(expected.keys() ^ found.keys(), key=str):
        field, lacking = (expected[key], part) if key in expected else (found[key], first)
        raise UsageError(
            f"{field} has no counterpart beside {first_field(lacking.actions)}. "
            "Every episode must have the same fields."
        )
    for key, field in found.items():
        like = expected[key]
        narrows = like.dtype.kind != "f" and field.dtype.kind == "f" and key[0] not in _FLOATS
        if field.shape[1:] != like.shape[1:] or narrows:
            raise UsageError(
                f"{field} has rows of {field.dtype} {list(field.shape[1:])}, but {like} has "
                f"{like.dtype} {list(like.shape[1:])}. Every episode must have the same fields."
            )


def _write_steps(part: Episodes, spaces: Spaces, writers: dict[str, ColumnWriter]) -> None:
    """Adds N + E rows to the actions, the rewards and the flags."""
    _write_outcomes(part, [part.actions[leaf.path] for leaf in spaces.action], writers["action"])
    if part.disturbances is not None:
        _write_outcomes(part, [part.disturbances], writers["disturbance"])
    rewards = part.rewards
    if rewards is None:
        actions = first_field(part.actions)
        rewards = actions.found(np.broadcast_to(np.float32(0), len(actions)))
    _write_outcomes(part, [rewards.flattened()], writers["reward"])

    last = np.cumsum(part.lengths + 1) - 1
    has_final = part.includes_final or part.next_observations is not None
    flagged = {
        "is_first": last - part.lengths,
        "is_last": last,
        "is_terminal": last[part.terminated],
        "is_padding": last[~(part.terminated | has_final)],
    }
    for key, rows in flagged.items():
        column = np.zeros(int(part.lengths.sum()) + len(last), bool)
        column[rows] = True
        writers[key].append(column)
    unfinished = np.broadcast_to(part.unfinished, len(last))
    writers["unfinished"].append(unfinished.repeat(part.lengths + 1))


def _write_outcomes(part: Episodes, fields: Sequence[Field], writer: ColumnWriter) -> None:
    """Joins fields with a row for each action, and puts zeros before each episode's first."""
    steps = len(fields[0])
    writer.reserve(steps, fields[0])
    starts = np.cumsum(part.lengths) - part.lengths
    for slab in slabs((steps, *writer.shape)):
        count = slab.stop - slab.start
        values = [field.read(slab).reshape(count, -1) for field in fields]
        rows = np.concatenate(values, axis=1, dtype=np.float32)
        writer.append(np.insert(rows, _within(starts, slab), 0, axis=0))
    if empty := int((starts == steps).sum()):  # Closing episodes that have no action.
        writer.append(np.zeros((empty, *writer.shape)))


def _frame_numbers(part: Episodes, field: Field) -> Array:
    """Each row's frame. Without final observations, the last of each episode repeats."""
    numbers, last = np.arange(len(field)), np.cumsum(part.lengths) - 1
    return numbers if part.includes_final else np.insert(numbers, last, last)


def _write_observations(
    part: Episodes, field: Field, following: Field | None, writer: ColumnWriter
) -> None:
    last = np.cumsum(part.lengths) - 1
    writer.reserve(len(field), field)
    for slab in slabs(field.shape):
        rows = field.read(slab)
        if not part.includes_final:
            ends = _within(last, slab)
            finals = rows if following is None else following.read(slab)
            rows = np.insert(rows, ends + 1, finals[ends], axis=0)
        writer.append(rows)


def _within(rows: Array, slab: slice) -> Array:
    """Those of the ascending `rows` that are in a slab, counted from its start."""
    return rows[slice(*np.searchsorted(rows, [slab.start, slab.stop]))] - slab.start


def _limit(columns: Rows) -> int | None:
    """The time limit, if several episodes time out at a length that none exceeds."""
    last = np.flatnonzero(columns["is_last"])
    lengths = last - np.flatnonzero(columns["is_first"])
    limit = time_limit(lengths[~columns["is_terminal"][last]])
    return limit if limit == lengths.max() else None
