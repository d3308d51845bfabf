"""Turns recorded episodes into rows. The shift to the arrival convention is made here alone."""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.data.actions import fit_actions, mark_normalized, with_bounds
from tfwm.data.boundaries import time_limit
from tfwm.data.columns import ColumnWriter, slabs
from tfwm.data.episodes import Episodes, first_field
from tfwm.data.fields import Field, FieldPath
from tfwm.data.table import Table
from tfwm.envs.options import EnvOptions
from tfwm.envs.spaces import observation_leaf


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
    writers = column_writers(spaces, pixels)
    for part in itertools.chain([first], rest):
        _require_like(first, part)
        for key, column in _small_columns(part, spaces).items():
            writers[key].append(column)
        for key, leaf in spaces.observations.items():
            if key in writers:
                _write_observations(part, leaf.path, writers[key])
    columns = {key: writer.finish() for key, writer in writers.items()}

    taken = ~columns["is_first"][:, None]
    if not taken.any():
        raise UsageError(f"{source} holds no steps.")
    low = columns["action"].min(axis=0, where=taken, initial=np.inf)
    high = columns["action"].max(axis=0, where=taken, initial=-np.inf)
    spaces = dataclasses.replace(
        spaces, action=with_bounds(spaces.action, low, high), episode_length=_limit(columns)
    )
    table = Table(format, spaces, columns, has_rewards=first.rewards is not None)
    if first.action_leaves:
        return fit_actions(table, first.action_leaves, str(source), "its action space")
    return mark_normalized(table) if first.normalized_actions else table


def column_writers(spaces: Spaces, pixels: bool = True) -> dict[str, ColumnWriter]:
    return {
        key: ColumnWriter(shape, dtype)
        for key, (shape, dtype) in spaces.columns.items()
        if pixels or dtype != "uint8"
    }


def _describe(part: Episodes, source: object) -> Spaces:
    """The spaces, so far without action bounds."""
    declared = {leaf.path: leaf for leaf in part.observation_leaves}
    observation = []
    for path, field in part.observations.items():
        leaf = declared.get(path)
        if leaf is None or leaf.shape != field.shape[1:]:
            dtype = "float32" if field.dtype == np.float16 else field.dtype.name
            leaf = observation_leaf(path, field.shape[1:], dtype, EnvOptions())
        observation.append(leaf)
    action = [
        Leaf(path, "vector", field.shape[1:], "float32")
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
        return {
            **{("observation", path): field for path, field in episodes.observations.items()},
            **{("action", path): field for path, field in episodes.actions.items()},
            **({} if episodes.rewards is None else {("reward", ()): episodes.rewards}),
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
        narrows = like.dtype.kind != "f" and field.dtype.kind == "f" and key[0] != "reward"
        if field.shape[1:] != like.shape[1:] or narrows:
            raise UsageError(
                f"{field} has rows of {field.dtype} {list(field.shape[1:])}, but {like} has "
                f"{like.dtype} {list(like.shape[1:])}. Every episode must have the same fields."
            )


def _small_columns(part: Episodes, spaces: Spaces) -> Rows:
    """Every column but the observations, N + E rows each."""
    steps = int(part.lengths.sum())
    starts = np.cumsum(part.lengths) - part.lengths
    first = starts + np.arange(len(starts))
    last = first + part.lengths

    def flag(rows: Array) -> Array:
        column = np.zeros(steps + len(starts), bool)
        column[rows] = True
        return column

    leaves = [part.actions[leaf.path].read().reshape(steps, leaf.size) for leaf in spaces.action]
    rewards = np.zeros(steps, np.float32) if part.rewards is None else part.rewards.scalars()
    has_final = part.includes_final or part.next_observations is not None
    return {
        "action": np.insert(np.concatenate(leaves, axis=1, dtype=np.float32), starts, 0, axis=0),
        "reward": np.insert(rewards, starts, 0),
        "is_first": flag(first),
        "is_last": flag(last),
        "is_terminal": flag(last[part.terminated]),
        "is_padding": flag(last[~(part.terminated | has_final)]),
    }


def _write_observations(part: Episodes, path: FieldPath, writer: ColumnWriter) -> None:
    field = part.observations[path]
    writer.require_room(len(field), str(field))
    last = np.cumsum(part.lengths) - 1
    for slab in slabs(field.shape):
        rows = field.read(slab)
        if not part.includes_final:
            ends = last[slice(*np.searchsorted(last, [slab.start, slab.stop]))] - slab.start
            finals = part.next_observations[path].read(slab) if part.next_observations else rows
            rows = np.insert(rows, ends + 1, finals[ends], axis=0)
        writer.append(rows)


def _limit(columns: Rows) -> int | None:
    """The time limit, if several episodes time out at a length that none exceeds."""
    last = np.flatnonzero(columns["is_last"])
    lengths = last - np.flatnonzero(columns["is_first"])
    limit = time_limit(lengths[~columns["is_terminal"][last]])
    return limit if limit == lengths.max() else None
