"""A log's named columns as numbers."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.numbers import decimal_mark, read_quantity
from tfwm.datasets.readers.logs.options import Options
from tfwm.datasets.readers.logs.tables import LogTable, as_text
from tfwm.datasets.readers.logs.times import read_times

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Recording:
    """A log as numbers, whatever it was written as, in the order of its N rows.

    Attributes:
        rows: [N], their numbers in the source.
        values: [N] or [N, D] float32 for each named quantity that it has. NaN is a lost reading.
        labels: [N], a number for each label in the episode column.
        times: [N] float64, if a column holds them.
        label_names: The label behind each number, if it has an episode column.
        unit: Of the times; see `Period`.
    """

    source: object
    rows: Array
    values: dict[str, Array]
    labels: Array
    times: Array | None
    label_names: Sequence[str] = ()
    unit: str = ""

    def in_sequence(self) -> Array:
        """[N], the rows of each label together and oldest first. Machines may take turns."""
        assert self.times is not None
        order = np.argsort(self.labels, kind="stable")
        steps = np.diff(self.times[order])[np.diff(self.labels[order]) == 0]
        return order[::-1] if (steps < 0).sum() > (steps > 0).sum() else order


def parse(table: LogTable, columns: Columns, options: Options) -> Recording:
    quantities, time = table.having(columns.quantities), table.having(columns.time)
    decimal = options.decimal or decimal_mark(table, [*quantities, *time])
    values = {name: read_quantity(table, name, decimal, options) for name in quantities}
    for name in values.keys() & columns.action_bounds.keys():
        values[name] = _saturated(values[name], *columns.action_bounds[name], name, table.source)
    times, unit = read_times(table, time, decimal, options) if time else (None, "")
    labels, names = read_labels(table, columns)
    return Recording(table.source, table.cells.index.to_numpy(), values, labels, times, names, unit)


def read_labels(table: LogTable, columns: Columns) -> tuple[Array, list[str]]:
    """[N], a number for each label in order of appearance, and the label behind each."""
    labels, texts = np.zeros(len(table.cells), int), [""]
    for name in (names := table.having(columns.episode)):
        cells = as_text(table.cells[name])
        table.refuse(cells, cells == "", "is not a label", "Give each row its episode's.")
        places, spellings = pd.factorize(cells)
        kinds, words = pd.factorize(plain_labels(spellings))
        labels, pairs = pd.factorize(labels * len(words) + kinds[places])
        texts = [f"{texts[x // len(words)]} {words[x % len(words)]}".lstrip() for x in pairs]
    return labels, texts if names else []


def plain_labels(labels: pd.Index) -> pd.Index:
    """People type a label in several ways, and a column of floats has 3.0 for 3."""
    words = labels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    return words.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def _saturated(values: Array, low: float, high: float, name: str, source: object) -> Array:
    """What the actuator did, where a controller's output went beyond its range."""
    outside = ((values < np.float32(low)) | (values > np.float32(high))).sum()
    problem = f"of the values of '{name}' in {source} lie outside [{low:g}, {high:g}]"
    if (share := outside / max(np.isfinite(values).sum(), 1)) > 0.5:
        raise UsageError(
            f"{share:.0%} {problem}: they go from {np.nanmin(values):g} to "
            f"{np.nanmax(values):g}. Give action_bounds in the column's own units."
        )
    if outside:
        log.warning("%d %s, and are clipped to those action_bounds.", outside, problem)
    return values.clip(low, high)
