"""Unbroken segments of a dataset's rows."""

from collections.abc import Iterable

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.data.dataset import Dataset


def longest_segment(dataset: Dataset) -> int:
    """The most real observations in one episode."""
    return int(_ages(dataset).max()) + 1


def find_segments(dataset: Dataset, length: int, most: int) -> Array:
    """[N, length] row numbers, evenly spread. No segment crosses a reset or ends in padding."""
    ends = np.flatnonzero(_ages(dataset) >= length - 1)
    chosen = np.linspace(0, len(ends) - 1, min(most, len(ends))).astype(int)
    return ends[chosen, None] + np.arange(1 - length, 1)


def read_segments(dataset: Dataset, rows: Array, keys: Iterable[str]) -> Rows:
    table = dataset._table
    return {key: table.columns[key][table.locate(rows)] for key in keys}


def _ages(dataset: Dataset) -> Array:
    """How many steps into its episode each row is; -1 for padding."""
    rows, column = np.arange(len(dataset)), dataset._table.column
    ages = rows - np.maximum.accumulate(np.where(column("is_first"), rows, 0))
    return np.where(column("is_padding"), -1, ages)
