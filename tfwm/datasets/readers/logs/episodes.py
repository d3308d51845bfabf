"""Cuts a log's rows into episodes, and joins its columns into vectors."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.boundaries import last_rows, lengths_between
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.fields import Field, Fields
from tfwm.datasets.readers.logs.names import LISTED, Columns, Groups
from tfwm.datasets.readers.logs.options import Options
from tfwm.datasets.readers.logs.recording import Recording, parse, plain_labels, read_labels
from tfwm.datasets.readers.logs.resampling import resample
from tfwm.datasets.readers.logs.steps import find_gaps
from tfwm.datasets.readers.logs.tables import LogTable
from tfwm.datasets.table import SAME_RATE, SECONDS, Period

log = logging.getLogger("tfwm")


def from_tables(
    tables: Iterable[LogTable], columns: Columns, options: Options
) -> Iterator[Episodes]:
    if options.period and not columns.time:
        raise UsageError("period needs to know when each row was logged. Name that column as time.")
    if options.episodes and columns.episode:
        tables = _with_labels(tables, columns, options.episodes)
    recordings = _recordings(tables, columns, options)
    if options.period:
        recorded = list(recordings)
        for recording in recorded:
            _require_one_machine(recording, recording.in_sequence(), columns)
        steady = resample(recorded, columns, options.period)
        order, is_end, _ = _arrange(steady, "")
        period = Period(options.period, recorded[0].unit)
        parts = iter([_join(steady, order, is_end, columns, period)])
    else:
        parts = _episodes(recordings, columns)
    return _with_numbers(parts, options) if options.episodes and not columns.episode else parts


def _recordings(
    tables: Iterable[LogTable], columns: Columns, options: Options
) -> Iterator[Recording]:
    for table in tables:
        recording = parse(table, columns, options)
        del table  # Its text takes several times the memory of the numbers.
        pyarrow.default_memory_pool().release_unused()
        yield recording


def _episodes(recordings: Iterable[Recording], columns: Columns) -> Iterator[Episodes]:
    periods: dict[float, object] = {}
    for recording in recordings:
        order, is_end, period = _arrange(recording, " ".join(columns.time))
        if period:
            _require_one_machine(recording, order, columns)
            periods[period] = recording.source
            low, high = min(periods), max(periods)
            if high > SAME_RATE * low:
                raise UsageError(
                    f"{periods[low]} has steps of {low:.3g}, but {periods[high]} of {high:.3g}. "
                    "Each row counts as an equal step, so give the period to resample them to."
                )
        step = Period(period, recording.unit) if period else None
        yield _join(recording, order, is_end, columns, step)
    if periods:
        apart = f"{np.mean([*periods]):.3g}" + (" seconds" if recording.unit == SECONDS else "")
        log.info("The log's rows are %s apart in column '%s'.", apart, " ".join(columns.time))


def _with_labels(
    tables: Iterable[LogTable], columns: Columns, labels: Sequence[str]
) -> Iterator[LogTable]:
    """Only the rows that have these labels. The others' cells may hold anything."""
    wanted, seen = plain_labels(pd.Index(labels)), dict[str, None]()
    for table in tables:
        numbers, names = read_labels(table, columns)
        seen |= dict.fromkeys(names)
        if not names:  # It is joined to every episode.
            yield table
        elif (is_kept := pd.Index(names).isin(wanted)[numbers]).any():
            yield dataclasses.replace(table, cells=table.cells[is_kept])
        del table
    for label in wanted.difference(seen):
        raise UsageError(
            f"episodes has '{label}', which is not a label in '{' '.join(columns.episode)}'. The "
            f"labels are {', '.join(list(seen)[:LISTED])}{', ...' if len(seen) > LISTED else '.'}"
        )


def _with_numbers(parts: Iterable[Episodes], options: Options) -> Iterator[Episodes]:
    """Only the episodes that are chosen by number, so that the others set no bounds."""
    every = list(parts)
    counts = [len(part.lengths) for part in every]
    chosen = np.split(options.chosen_among(sum(counts)), np.cumsum(counts)[:-1])
    return (_only(part, keep) for part, keep in zip(every, chosen, strict=True) if keep.any())


def _only(part: Episodes, keep: Array) -> Episodes:
    def kept(field: Field) -> Field:
        return field.found(field.array[keep.repeat(part.lengths)])

    return dataclasses.replace(
        part,
        observations={path: kept(field) for path, field in part.observations.items()},
        actions={path: kept(field) for path, field in part.actions.items()},
        rewards=part.rewards and kept(part.rewards),
        disturbances=part.disturbances and kept(part.disturbances),
        lengths=part.lengths[keep],
        terminated=part.terminated[keep],
    )


def _arrange(recording: Recording, time: str) -> tuple[Array, Array, float | None]:
    """The rows in sequence [N], whether an episode ends after each [N - 1], and the period."""
    labels, times = recording.labels, recording.times
    if times is None:
        return np.arange(len(labels)), np.diff(labels) != 0, None
    order = recording.in_sequence()
    is_end = np.diff(labels[order]) != 0
    if is_end.all():
        return order, is_end, None
    steps = np.where(is_end, np.nan, np.diff(times[order]))
    is_gap, period = find_gaps(steps, recording.rows[order[1:]], f"'{time}' in {recording.source}")
    return order, is_end | is_gap, period


def _require_one_machine(recording: Recording, order: Array, columns: Columns) -> None:
    """Rows that share a stamp are several machines' if each is most like the one a stamp ago."""
    assert recording.times is not None
    turns = round(len(order) / (1 + np.count_nonzero(np.diff(recording.times[order]))))
    if turns < 2 or len(order) < 4 * turns:
        return
    for name in (name for name in columns.readings if name in recording.values):
        values = recording.values[name][order].astype(float)
        near, far = (np.nansum(np.abs(values[lag:] - values[:-lag])) for lag in (1, turns))
        if far < near / 2:
            raise UsageError(
                f"{recording.source} has {turns} rows for each time, and '{name}' zigzags. "
                "Name the column that tells the machines apart as episode."
            )


def _join(
    recording: Recording, order: Array, is_end: Array, columns: Columns, period: Period | None
) -> Episodes:
    """A row holds a reading, the action taken on it, and that action's reward."""
    source, values = recording.source, recording.values
    if is_end.all():
        raise UsageError(
            f"Every row of {source} is an episode of its own. For episode, name a column "
            "whose value stays the same through each episode."
        )
    lost = [np.isnan(column).reshape(len(order), -1).any(axis=1) for column in values.values()]
    is_lost = np.any(lost, axis=0)[order]
    if is_lost.all():
        raise UsageError(f"Every row of {source} has a missing value. Name other columns.")
    if is_lost.any():
        log.warning(
            "Leaving out %d row(s) of %s with a missing value, first row %d. Episodes end there.",
            *(is_lost.sum(), source, recording.rows[order][is_lost][0]),
        )
    lengths = lengths_between(last_rows(np.append(is_end | is_lost[1:], True)[~is_lost]))

    def vectors(groups: Groups) -> Fields:
        fields = {}
        for path, names in groups.items():
            joined = np.column_stack([values[name] for name in names])[order[~is_lost]]
            elements = tuple(x for name in names for x in _elements(name, values[name]))
            fields[path] = Field(source, ", ".join(names), joined, elements)
        return fields

    rewards, measured = (
        vectors({(): names})[()] if names else None
        for names in (columns.reward, columns.disturbance)
    )
    never = np.zeros(len(lengths), bool)
    observations, actions = vectors(columns.observation), vectors(columns.action)
    ranges = {
        element: ends
        for name, ends in columns.action_bounds.items()
        for element in _elements(name, values[name])
    }
    return Episodes(
        observations,
        actions,
        rewards,
        lengths,
        never,
        disturbances=measured,
        action_bounds=ranges,
        period=period,
    )


def _elements(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}[{i}]" for i in range(values.shape[1])]
