"""Cuts a log's rows into episodes, and joins its columns into vectors."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.boundaries import last_rows, lengths_between
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.fields import Field, Fields
from tfwm.datasets.readers.logs.names import Columns, Groups
from tfwm.datasets.readers.logs.numbers import decimal_mark, read_quantity
from tfwm.datasets.readers.logs.options import Options
from tfwm.datasets.readers.logs.steps import find_gaps
from tfwm.datasets.readers.logs.tables import LogTable, as_text
from tfwm.datasets.readers.logs.times import read_times

SAME_RATE = 1.2  # The greatest ratio between the periods of logs that are pooled.

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Recording:
    """A log as numbers, whatever it was written as, in the order of its N rows.

    Attributes:
        rows: [N], their numbers in the source.
        values: [N] or [N, D] float32 for each named quantity. NaN is a lost reading.
        labels: [N], a number for each label in the episode column.
        times: [N] float64, if a column holds them.
    """

    source: object
    rows: Array
    values: dict[str, Array]
    labels: Array
    times: Array | None


def from_tables(
    tables: Iterable[LogTable], columns: Columns, options: Options
) -> Iterator[Episodes]:
    periods: dict[float, object] = {}
    for table in tables:
        recording = _parse(table, columns, options)
        del table  # Its text takes several times the memory of the numbers.
        pyarrow.default_memory_pool().release_unused()
        order, is_end, period = _arrange(recording, " ".join(columns.time))
        if period:
            _require_one_machine(recording, order, columns)
            periods[period] = recording.source
            low, high = min(periods), max(periods)
            if high > SAME_RATE * low:
                raise UsageError(
                    f"{periods[low]} has steps of {low:.3g}, but {periods[high]} of {high:.3g}. "
                    "Each row counts as an equal step, so resample them to one rate."
                )
        yield _join(recording, order, is_end, columns)
    if periods:
        log.info(
            "The log's rows are %.3g apart in column '%s'.",
            np.mean([*periods]),
            " ".join(columns.time),
        )


def _parse(table: LogTable, columns: Columns, options: Options) -> Recording:
    decimal = options.decimal or decimal_mark(table, [*columns.quantities, *columns.time])
    values = {name: read_quantity(table, name, decimal, options) for name in columns.quantities}
    times = read_times(table, columns.time, decimal, options) if columns.time else None
    labels = _labels(table, columns.episode)
    return Recording(table.source, table.cells.index.to_numpy(), values, labels, times)


def _labels(table: LogTable, names: tuple[str, ...]) -> Array:
    """[N], a number for each label in order of appearance. People type one in several ways."""
    labels = np.zeros(len(table.cells), int)
    for name in names:
        cells = as_text(table.cells[name])
        table.refuse(cells, cells == "", "is not a label", "Give each row its episode's.")
        places, spellings = pd.factorize(cells)
        kinds, _ = pd.factorize(spellings.str.normalize("NFKC").str.casefold().str.rstrip("."))
        labels, _ = pd.factorize(labels * len(spellings) + kinds[places])
    return labels


def _arrange(recording: Recording, time: str) -> tuple[Array, Array, float | None]:
    """The rows in sequence [N], whether an episode ends after each [N - 1], and the period."""
    labels, times = recording.labels, recording.times
    if times is None:
        return np.arange(len(labels)), np.diff(labels) != 0, None
    order = np.argsort(labels, kind="stable")  # Several machines may take turns in one log.
    steps = np.diff(times[order])[np.diff(labels[order]) == 0]
    if (steps < 0).sum() > (steps > 0).sum():  # Newest first.
        order = order[::-1]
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
    for name in (name for names in columns.observation.values() for name in names):
        values = recording.values[name][order].astype(float)
        near, far = (np.nansum(np.abs(values[lag:] - values[:-lag])) for lag in (1, turns))
        if far < near / 2:
            raise UsageError(
                f"{recording.source} has {turns} rows for each time, and '{name}' zigzags. "
                "Name the column that tells the machines apart as episode."
            )


def _join(recording: Recording, order: Array, is_end: Array, columns: Columns) -> Episodes:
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
    return Episodes(observations, actions, rewards, lengths, never, disturbances=measured)


def _elements(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}[{i}]" for i in range(values.shape[1])]
