"""Lengthens a short log with episodes of a linear model that is fitted to it.

In a few minutes of one trajectory, the readings alone tell the time, so a network memorises what
follows and ignores the actions. A linear model has too few weights to do that.
"""

import logging

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.data.arx import ARX, fit_arx, join_vectors, split_vectors
from tfwm.data.dataset import Dataset, merge
from tfwm.data.stretches import find_stretches, longest_stretch, read_stretches
from tfwm.data.table import Table

ORDER, HORIZON = 10, 30
LARGEST_ERROR = 0.25  # Of any reading over the horizon, in its own standard deviations.
LENGTH = 100  # Rows in an episode.
HOLD = 20  # Steps for which an action is kept, on average.

log = logging.getLogger("tfwm")


def top_up(dataset: Dataset, rows: int, seed: int) -> Dataset:
    """The dataset with about `rows` rows, or as it is unless a linear model predicts it well."""
    spaces, table, count = dataset.spaces, dataset._table, (rows - len(dataset)) // LENGTH
    if (
        count < 1
        or any(leaf.kind != "vector" for leaf in spaces.observation)
        or table.column("is_terminal").any()
        or longest_stretch(dataset) < ORDER + HORIZON
    ):
        return dataset
    model, rng = fit_arx(dataset, ORDER), np.random.default_rng(seed)
    places = find_stretches(dataset, ORDER + HORIZON, rows)
    real = read_stretches(dataset, places, [*spaces.observations, "action"])
    readings, actions = join_vectors(spaces, real), real["action"]
    if model is None or not _predicts_well(model, readings, actions):
        return dataset

    starts = rng.integers(len(readings), size=count)
    plans = np.concatenate([actions[starts, :ORDER], _held_actions(actions[:, 1:], count, rng)], 1)
    simulated = model.predict(readings[starts, :ORDER], plans, rng)
    # Far outside the log, a linear model is no more to be trusted than a network.
    low, high = readings.min((0, 1)), readings.max((0, 1))
    near = (np.abs(simulated - (low + high) / 2) <= high - low).all((1, 2))
    if not near.any():
        return dataset
    log.info(
        "The log is short, and a linear model predicts it well. Training also uses %s steps "
        "that this model simulates; top_up 0 turns that off.",
        f"{near.sum() * LENGTH:,}",
    )
    episodes = split_vectors(spaces, simulated[near]) | {"action": plans[near, ORDER:]}
    return merge([dataset, _as_dataset(table, episodes)])


def _predicts_well(model: ARX, readings: Array, actions: Array) -> bool:
    errors = model.predict(readings[:, :ORDER], actions) - readings[:, ORDER:]
    spread = readings.std((0, 1), dtype=np.float64)
    return bool(np.all(np.sqrt(np.mean(errors**2, (0, 1))) <= LARGEST_ERROR * spread))


def _held_actions(recorded: Array, count: int, rng: np.random.Generator) -> Array:
    """[count, LENGTH, A]. Each entry steps between values that it has in `recorded`, by itself."""
    values = recorded.reshape(-1, recorded.shape[-1])
    shape = (count, LENGTH, values.shape[1])
    drawn = values[rng.integers(len(values), size=shape), np.arange(shape[-1])]
    changes = np.arange(LENGTH)[:, None] * (rng.random(shape) < 1 / HOLD)
    return np.take_along_axis(drawn, np.maximum.accumulate(changes, axis=1), axis=1)


def _as_dataset(like: Table, episodes: Rows) -> Dataset:
    rows = like.spaces.blank_rows(*episodes["action"].shape[:2])
    for key, column in episodes.items():
        rows[key][:] = column
    rows["action"][:, 0], rows["is_first"][:, 0], rows["is_last"][:, -1] = 0, True, True
    columns = {key: column.reshape(-1, *column.shape[2:]) for key, column in rows.items()}
    return Dataset(Table("simulated", like.spaces, columns, has_rewards=False))
