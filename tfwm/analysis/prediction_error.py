"""How far off a world model is after many steps, beside two plain predictors. No TensorFlow."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfwm.analysis.open_loop import Imagine, imagine_after
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.arx import fit_arx
from tfwm.datasets.dataset import Dataset, find_segments, longest_segment, read_segments

PREDICTORS = ("model", "last_reading", "linear")
FIGURES = (*PREDICTORS, "coverage")
CONTEXT = 10  # Readings that are seen before predicting.
WINDOWS, SAMPLES = 256, 64
IMAGE_WINDOWS, IMAGE_SAMPLES = 16, 1
INTERVAL = 1.645  # Stds either side of the mean that hold 90% of a normal distribution.
BATCH_BYTES = 2**27

log = logging.getLogger("tfwm")


def prediction_error(
    imagine: Imagine,
    held_out: Dataset,
    training: Dataset | None,
    horizon: int = 30,
    seed: int = 0,
) -> dict[str, Any]:
    """The root-mean-square error of each field in its own units; for choices, the share wrong.

    Args:
        training: What the linear model is fitted to. Without it, there is none.

    Returns:
        `horizon`, `context`, `windows` and `prediction_error`. That has, for each field or named
        column, every predictor's error at the last step, and under `by_step` at all of them.
        Beside them, `coverage` is the share of readings inside the model's 90% interval.
    """
    spaces = held_out.spaces
    context, horizon = _fitting_lengths(held_out, horizon)
    most, samples = (IMAGE_WINDOWS, IMAGE_SAMPLES) if spaces.has_images else (WINDOWS, SAMPLES)
    windows = find_segments(held_out, context + horizon, most)
    linear = None if training is None else fit_arx(training, context)
    size = max(BATCH_BYTES // (spaces.row_bytes * (context + horizon)), 1)

    losses: dict[str, dict[str, list[Array]]] = {}
    for start in range(0, len(windows), size):
        rows = read_segments(
            held_out, windows[start : start + size], [*spaces.observations, "action"]
        )
        seen = index_rows(rows, np.s_[:, :context])
        future = rows["action"][:, context:]
        means, spreads = _imagine(imagine, spaces, seen, future, samples, seed + start)
        predictions = {
            "model": means,
            "last_reading": index_rows(seen, np.s_[:, -1:]),
            "linear": linear.predict(seen, rows["action"]) if linear else {},
        }
        for predictor, predicted in predictions.items():
            for key in spaces.observations.keys() & predicted:
                leaf, truth = spaces.observations[key], rows[key][:, context:]
                for name, loss in _by_name(leaf, _losses(leaf, predicted[key], truth)):
                    losses.setdefault(name, collections.defaultdict(list))[predictor].append(loss)
        for key, spread in spreads.items():
            inside = np.abs(means[key] - rows[key][:, context:]) <= INTERVAL * spread
            for name, share in _by_name(spaces.observations[key], inside):
                losses[name]["coverage"].append(share)

    errors = {
        name: _summarize(leaf, losses[name]) for leaf in spaces.observation for name in _names(leaf)
    }
    sizes = {"horizon": horizon, "context": context, "windows": len(windows)}
    return sizes | {"prediction_error": errors}


def error_table(result: dict[str, Any]) -> dict[str, dict[int, list[float | None]]]:
    """Of what `prediction_error` returned: each name's `FIGURES`, by steps ahead, for a few."""
    horizon = result["horizon"]
    return {
        name: {
            step: [error["by_step"].get(x, [None] * horizon)[step - 1] for x in FIGURES]
            for step in sorted({1, min(10, horizon), horizon})
        }
        for name, error in result["prediction_error"].items()
    }


def _fitting_lengths(held_out: Dataset, horizon: int) -> tuple[int, int]:
    if horizon < 1:
        raise UsageError(f"horizon is {horizon}; it must be 1 or more.")
    if (longest := longest_segment(held_out)) < 2:
        raise UsageError("The held-out data has no two readings in a row. Give --dataset PATH.")
    context = min(CONTEXT, max(longest - horizon, longest // 4, 1))
    if longest - context < horizon:
        horizon = longest - context
        log.warning("The held-out episodes are short, so the horizon is %d steps.", horizon)
    return context, horizon


def _imagine(
    imagine: Imagine, spaces: Spaces, seen: Rows, future: Array, samples: int, seed: int
) -> tuple[Rows, Rows]:
    """The mean of every field, and the spread of those that have an interval."""
    result = imagine_after(imagine, spaces, seen, future, samples=samples, seed=seed)
    spreads = {
        key: leaf.pick(result["observations_std"])
        for key, leaf in spaces.observations.items()
        if samples > 1 and leaf.kind == "vector"
    }
    return spaces.flatten_observation(result["observations"]), spreads


def _names(leaf: Leaf) -> list[str]:
    if not leaf.elements:
        return [leaf.label or "obs"]
    return [f"{leaf.label}/{name}" if leaf.path else name for name in leaf.elements]


def _losses(leaf: Leaf, predicted: Array, truth: Array) -> Array:
    """The squared error, or whether a choice is wrong."""
    if leaf.kind == "discrete":
        return predicted != truth
    return np.square(np.subtract(predicted, truth, dtype=np.result_type(predicted, "f4")))


def _by_name(leaf: Leaf, values: Array) -> Iterator[tuple[str, Array]]:
    """The mean [N, H] of `values` [N, H, ...] for each name."""
    names = _names(leaf)
    means = values.reshape(*values.shape[:2], len(names), -1).mean(-1, dtype=np.float64)
    return zip(names, np.moveaxis(means, -1, 0), strict=True)


def _summarize(leaf: Leaf, losses: dict[str, list[Array]]) -> dict[str, Any]:
    by_step = {}
    for predictor, parts in losses.items():
        mean = np.concatenate(parts).mean(0)
        errors = mean if leaf.kind == "discrete" or predictor == "coverage" else np.sqrt(mean)
        by_step[predictor] = [x if np.isfinite(x) else None for x in errors.tolist()]
    last = {name: by_step[name][-1] if name in by_step else None for name in FIGURES}
    return last | {"by_step": by_step}
