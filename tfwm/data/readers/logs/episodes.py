"""Cuts a log's rows into episodes, and joins its columns into vectors."""

import logging

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.data.boundaries import last_rows, lengths_between
from tfwm.data.episodes import Episodes
from tfwm.data.fields import Field, Fields
from tfwm.data.readers.logs.names import Columns, Groups
from tfwm.data.readers.logs.numbers import read_quantity, require_one_decimal_mark
from tfwm.data.readers.logs.tables import LogTable
from tfwm.data.readers.logs.times import gaps, read_times, usual_step

MOST_GAPS = 1 / 3  # As a share of the rows. With more, the log has no steady rate.

log = logging.getLogger("tfwm")


def from_table(table: LogTable, columns: Columns) -> Episodes:
    """A row holds a reading, the action taken on it, and that action's reward."""
    require_one_decimal_mark(table, [*columns.quantities, *columns.time])
    values = {name: read_quantity(table, name) for name in columns.quantities}
    order, is_end = _arrange(table, columns)
    lengths = lengths_between(last_rows(np.append(is_end, True)))
    if lengths.max() < 2:
        raise UsageError(
            f"Every row of {table.path} is an episode of its own. For episode, name a column "
            "whose value stays the same through each episode."
        )

    def vectors(groups: Groups) -> Fields:
        fields = {}
        for path, names in groups.items():
            joined = np.column_stack([values[name] for name in names])[order]
            elements = tuple(x for name in names for x in _elements(name, values[name]))
            fields[path] = Field(table.path, ", ".join(names), joined, elements)
        return fields

    rewards = vectors({(): columns.reward})[()] if columns.reward else None
    never = np.zeros(len(lengths), bool)
    return Episodes(vectors(columns.observation), vectors(columns.action), rewards, lengths, never)


def _elements(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}[{i}]" for i in range(values.shape[1])]


def _arrange(table: LogTable, columns: Columns) -> tuple[Array, Array]:
    """The rows in sequence [N], and whether an episode ends between each two [N - 1]."""
    labels = _labels(table, columns.episode)
    if not columns.time:
        return np.arange(len(labels)), np.diff(labels) != 0

    times = read_times(table, columns.time)
    order = np.argsort(labels, kind="stable")  # Several machines may take turns in one log.
    steps = np.diff(times[order])[np.diff(labels[order]) == 0]
    if (steps < 0).sum() > (steps > 0).sum():  # Newest first.
        order = order[::-1]
    is_end = np.diff(labels[order]) != 0
    steps = np.where(is_end, np.nan, np.diff(times[order]))
    if not is_end.all():
        _report_steps(table, " ".join(columns.time), steps, table.cells.index[order[1:]].to_numpy())
    return order, is_end | gaps(steps)


def _labels(table: LogTable, names: tuple[str, ...]) -> Array:
    """[N], a number for each label in order of appearance. People type one in several ways."""
    spellings = []
    for name in names:
        cells = table.cells[name]
        table.refuse(name, cells.isna() | (cells == ""), "a label", "Give each row its episode's.")
        spellings.append(cells.astype(str).str.normalize("NFKC").str.casefold().str.rstrip("."))
    if not spellings:
        return np.zeros(len(table.cells), int)
    return np.asarray(table.cells.groupby(spellings, sort=False).ngroup())


def _report_steps(table: LogTable, name: str, steps: Array, rows: Array) -> None:
    """`steps` are the times that lead up to `rows`, and NaN where an episode starts anyway."""
    where, usual, is_gap = f"'{name}' in {table.path}", usual_step(steps), gaps(steps)
    if np.isnan(usual):
        raise UsageError(f"{where} never advances. Name the column that holds the time.")
    if is_gap.sum() > max(MOST_GAPS * len(steps), 3):
        raise UsageError(
            f"{where} jumps or goes back at {is_gap.sum():,} of {len(steps) + 1:,} rows, first at "
            f"row {rows[is_gap][0]}. Sort the log by time and resample it to a steady rate. If it "
            "holds several machines, name the column that tells them apart as episode."
        )
    if is_gap.any():
        log.warning(
            "%s has %d gap(s) among its steps of %g, first at row %d. Each starts an episode.",
            *(where, is_gap.sum(), usual, rows[is_gap][0]),
        )
    if (is_early := (steps >= 0) & (steps < usual / 2)).any():
        log.warning(
            "%s advances by under half its usual %g at %d row(s), first at row %d. Each still "
            "counts as a whole step; delete any that are repeats.",
            *(where, usual, is_early.sum(), rows[is_early][0]),
        )
