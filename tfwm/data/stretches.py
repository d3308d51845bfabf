"""Unbroken stretches of a dataset's rows, and the linear model that is fitted to them."""

from collections.abc import Iterable

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.data.dataset import Dataset


def longest_stretch(dataset: Dataset) -> int:
    """The most real observations in one episode."""
    return int(_ages(dataset).max()) + 1


def find_stretches(dataset: Dataset, length: int, most: int) -> Array:
    """[N, length] row numbers, evenly spread. No stretch crosses a reset or ends in padding."""
    ends = np.flatnonzero(_ages(dataset) >= length - 1)
    chosen = np.linspace(0, len(ends) - 1, min(most, len(ends))).astype(int)
    return ends[chosen, None] + np.arange(1 - length, 1)


def read_stretches(dataset: Dataset, rows: Array, keys: Iterable[str]) -> Rows:
    table = dataset._table
    return {key: table.columns[key][table.locate(rows)] for key in keys}


def _ages(dataset: Dataset) -> Array:
    """How many steps into its episode each row is; -1 for padding."""
    rows, column = np.arange(len(dataset)), dataset._table.column
    ages = rows - np.maximum.accumulate(np.where(column("is_first"), rows, 0))
    return np.where(column("is_padding"), -1, ages)


RIDGE = 1e-6  # Per example, on standardised inputs: it only settles those that are collinear.
EXAMPLES_PER_WEIGHT = 10


class ARX:
    """The change to the next reading, by least squares from the last `order` readings and actions.

    Readings are [N, T, D]. Actions are [N, T, A], each the one that led to the reading beside it.
    """

    def __init__(self, readings: Array, actions: Array) -> None:
        """Fits the last step of each stretch, with as high an order as their number supports."""
        count, length, size = readings.shape
        supported = count // (EXAMPLES_PER_WEIGHT * (size + actions.shape[-1]))
        self.order = int(np.clip(supported, 1, length - 1))
        inputs = self._inputs(readings[:, :-1], actions)
        changes = readings[:, -1].astype(np.float64) - readings[:, -2]
        self._mean, self._drift = inputs.mean(0), changes.mean(0)
        self._scale = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(0), np.inf)
        inputs = (inputs - self._mean) / self._scale
        gram = inputs.T @ inputs + RIDGE * count * np.eye(inputs.shape[1])
        self._weights = np.linalg.solve(gram, inputs.T @ (changes - self._drift))

    def predict(self, readings: Array, actions: Array) -> Array:
        """[N, H, D] from readings [N, T, D] and actions [N, T + H, A], fed its own output."""
        seen = readings.shape[1]
        for time in range(seen, actions.shape[1]):
            inputs = (self._inputs(readings, actions[:, : time + 1]) - self._mean) / self._scale
            following = readings[:, -1] + self._drift + inputs @ self._weights
            readings = np.concatenate([readings, following[:, None]], axis=1)
        return readings[:, seen:]

    def _inputs(self, readings: Array, actions: Array) -> Array:
        recent = [x[:, -self.order :].reshape(len(x), -1) for x in (readings, actions)]
        return np.concatenate(recent, axis=1, dtype=np.float64)
