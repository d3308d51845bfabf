"""What a step in each input does to each reading, by a world model and by ARX. No TensorFlow.

Axes: K operating points, S futures from each, H steps ahead, D readings, A inputs.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfwm.analysis.open_loop import Imagine, imagine_after
from tfwm.analysis.prediction_error import CONTEXT
from tfwm.core.columns import entry_names, input_names
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.datasets.arx import fit_arx, vector_leaves
from tfwm.datasets.dataset import Dataset, find_segments, longest_segment, read_segments

POINTS, FUTURES = 8, 32
MOST_INPUTS = 24
HORIZONS = (32, 64, 128)
RISEN = 0.9  # The share of its peak that a response is to reach in its horizon's first half.
SAMPLED_ROWS = 2**16


@dataclasses.dataclass(frozen=True)
class StepResponse:
    """The change of the readings, in their own units, after one input rises by `size`.

    Attributes:
        futures: [K, S, H, D], by the world model.
        linear: [H, D], by ARX.
    """

    name: str
    size: float
    is_disturbance: bool
    futures: Array
    linear: Array

    @property
    def mean(self) -> Array:
        """[H, D]."""
        return self.futures.mean((0, 1))

    @property
    def band(self) -> Array:
        """[2, H, D]: holds 90% of the futures, once the operating points' differences are gone."""
        deviations = self.futures - self.futures.mean(1, keepdims=True)
        return self.mean + np.quantile(deviations, [0.05, 0.95], (0, 1))

    @property
    def agreement(self) -> float:
        """The share of the steps in which the band excludes zero, for the clearest reading."""
        low, high = self.band
        return float(((low > 0) | (high < 0)).mean(0).max())


@dataclasses.dataclass(frozen=True)
class StepTest:
    """The responses to the first `MOST_INPUTS` inputs that vary.

    Attributes:
        readings: [D] names.
        stds: [D], of the readings in the data.
        untested: The names of the other inputs.
    """

    readings: list[str]
    stds: Array
    responses: list[StepResponse]
    untested: list[str]


def step_test(imagine: Imagine, data: Dataset) -> StepTest:
    """Steps each input in turn at recorded operating points, with the others held.

    A response is the stepped future less the held one. They share their random numbers, so the
    plant's noise cancels, and the spread that remains is the model's doubt about the effect.
    """
    spaces, vectors = data.spaces, vector_leaves(data.spaces)
    context, keys = min(CONTEXT, longest_segment(data)), [*spaces.observations, "action"]
    if (linear := fit_arx(data, context)) is None:
        raise UsageError("The data has no two readings in a row that are quantities.")
    # Ending with the second row of a segment leaves out the blank action of an episode's start.
    sample = read_segments(data, find_segments(data, 2, SAMPLED_ROWS)[:, 1], keys)
    points = read_segments(data, find_segments(data, context, POINTS), keys)
    copies = index_rows(points, np.repeat(np.arange(len(points["action"])), FUTURES))

    def readings(rows: Rows, axes: int = 2) -> Array:
        parts = [rows[key].reshape(*rows[key].shape[:axes], -1) for key in vectors]
        return np.concatenate(parts, -1, dtype=np.float64)

    def by_model(seen: Rows, future: Array) -> Array:
        result = imagine_after(imagine, spaces, seen, future, seed=0)
        return readings(spaces.flatten_observation(result["observations"]))

    def by_arx(seen: Rows, future: Array) -> Array:
        return readings(linear.predict(seen, np.concatenate([seen["action"], future], 1)))

    sizes = {i: _step_size(x) for i, x in enumerate(sample["action"].T) if np.ptp(x)}
    sizes = dict(list(sizes.items())[:MOST_INPUTS])
    middle = (sample["action"].min(0) + sample["action"].max(0)) / 2

    def respond(predict: Callable[[Rows, Array], Array], seen: Rows) -> list[Array]:
        """[N, H, D] for each input. It steps towards the middle, and a step down is mirrored."""
        held = np.repeat(seen["action"][:, -1:], HORIZONS[-1], 1)
        signs, baseline, changes = np.where(held > middle, -1, 1), predict(seen, held), []
        for index, size in sizes.items():
            stepped = held.copy()
            stepped[..., index] += signs[..., index] * size
            changes.append(signs[..., index, None] * (predict(seen, stepped) - baseline))
        return changes

    stds, names = readings(sample, 1).std(0), input_names(spaces)
    lines = [x.mean(0) for x in respond(by_arx, points)]
    responses = []
    for (index, size), changes, line in zip(
        sizes.items(), respond(by_model, copies), lines, strict=True
    ):
        horizon = _horizon(line / np.where(stds > 0, stds, np.inf))
        futures = changes[:, :horizon].reshape(-1, FUTURES, horizon, len(stds))
        is_disturbance = index >= spaces.controls().action_size
        responses.append(StepResponse(names[index], size, is_disturbance, futures, line[:horizon]))
    return StepTest(
        [name for leaf in vectors.values() for name in entry_names(leaf, "observation")],
        stds,
        responses,
        untested=[name for index, name in enumerate(names) if index not in sizes],
    )


def _step_size(values: Array) -> float:
    """Their std, rounded down to one digit. An input with few levels moves by a whole one."""
    std = values.std(dtype=np.float64)
    digit = 10 ** np.floor(np.log10(std))
    return float(max(std // digit * digit, np.diff(np.unique(values)).min()))


def _horizon(response: Array) -> int:
    """The first of `HORIZONS` that shows a standardised `response` [H, D] level off."""
    sizes = np.abs(response).max(1)
    rise = np.argmax(sizes >= RISEN * sizes.max())
    return next((horizon for horizon in HORIZONS if rise < horizon / 2), HORIZONS[-1])
