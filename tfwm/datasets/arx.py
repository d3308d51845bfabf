"""A linear model of a dataset's vectors: autoregressive, with the actions as inputs (ARX)."""

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.dataset import Dataset, find_segments, longest_segment, read_segments

FITTED_VALUES = 2**24
RIDGE = 1e-6  # Per example, on standardised inputs: it only settles those that are collinear.
EXAMPLES_PER_WEIGHT = 10


class ARX:
    """The change to the next reading, by least squares from the last `order` readings and actions.

    Rows are [N, T, ...], and their vectors are joined into readings [N, T, D]. Actions are
    [N, T, A], each the one that led to the reading beside it.
    """

    def __init__(self, vectors: dict[str, Leaf], rows: Rows) -> None:
        """Fits the last step of each segment, with as high an order as their number supports."""
        self._vectors = vectors
        readings, actions = self._readings(rows), rows["action"]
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

    def predict(self, rows: Rows, actions: Array) -> Rows:
        """Vectors [N, H, ...] after `rows` under `actions` [N, T + H, A], fed its own output."""
        readings = self._readings(rows)
        seen = readings.shape[1]
        for time in range(seen, actions.shape[1]):
            inputs = (self._inputs(readings, actions[:, : time + 1]) - self._mean) / self._scale
            following = readings[:, -1] + self._drift + inputs @ self._weights
            readings = np.concatenate([readings, following[:, None]], axis=1)
        edges = np.cumsum([leaf.size for leaf in self._vectors.values()])[:-1]
        parts = zip(self._vectors.items(), np.split(readings[:, seen:], edges, -1), strict=True)
        return {key: part.reshape(*part.shape[:2], *leaf.shape) for (key, leaf), part in parts}

    def _readings(self, rows: Rows) -> Array:
        parts = [rows[key].reshape(*rows["action"].shape[:2], -1) for key in self._vectors]
        return np.concatenate(parts, axis=-1)

    def _inputs(self, readings: Array, actions: Array) -> Array:
        recent = [x[:, -self.order :].reshape(len(x), -1) for x in (readings, actions)]
        return np.concatenate(recent, axis=1, dtype=np.float64)


def fit_arx(dataset: Dataset, most_order: int) -> ARX | None:
    """None if it has no vectors, or no two readings in a row."""
    spaces = dataset.spaces
    vectors, length = vector_leaves(spaces), min(most_order + 1, longest_segment(dataset))
    if not vectors or length < 2:
        return None
    values = length * (sum(leaf.size for leaf in vectors.values()) + spaces.action_size)
    segments = find_segments(dataset, length, max(FITTED_VALUES // values, 1))
    return ARX(vectors, read_segments(dataset, segments, [*vectors, "action"]))


def vector_leaves(spaces: Spaces) -> dict[str, Leaf]:
    return {key: leaf for key, leaf in spaces.observations.items() if leaf.kind == "vector"}
