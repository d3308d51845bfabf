"""Dreamer v1 and v2: an .npz file for each episode, whose row 0 is the reset."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.datasets.boundaries import ends_set
from tfwm.datasets.episodes import Episodes, one_episode, split_labels
from tfwm.datasets.fields import Fields
from tfwm.datasets.readers.containers import Container, holds_numbers, open_npz

BOOKKEEPING = {"action", "reward", "discount", "is_first", "is_last", "is_terminal", "logprob"}
# ExORL's and Crafter's recorders, each known by a key of its own, have a single observation.
SOLE_OBSERVATIONS = {"physics": "observation", "ainventory_health": "image"}
RESET = np.array([0])


def read(path: Path) -> Iterator[Episodes]:
    for episode in sorted(path.glob("[!.]*.npz")) if path.is_dir() else [path]:
        with open_npz(episode) as file:
            yield _episode(file)


def _episode(file: Container) -> Episodes:
    fields: Fields = {
        (name,): file[name]
        for name, array in file.root.items()
        if name not in BOOKKEEPING and not name.startswith("log_") and holds_numbers(array)
    }
    observations, infos = split_labels(fields)
    for key, name in SOLE_OBSERVATIONS.items():
        if key in file and (name,) in fields:
            observations, infos = {(name,): fields.pop((name,))}, fields
    action, reward = file["action"], file["reward"]
    action.require_beside(*observations.values(), *map(file.optional, sorted(BOOKKEEPING)))
    if "is_first" in file and file["is_first"].flags()[1:].any():
        raise UsageError(
            f"{file['is_first']} starts several episodes, as DreamerV3's replay does. "
            "Only files of one episode are read; pass other data to Dataset.from_arrays."
        )
    if "is_terminal" in file:
        terminated = ends_set(file["is_terminal"])
    else:
        terminated = "discount" in file and not file["discount"].flags()[-1:].all()
    action = action.without_rows(RESET)
    return Episodes(
        observations,
        {(): action},
        reward.without_rows(RESET),
        *one_episode(action, terminated),
        includes_final=True,
        normalized_actions=True,
        infos=infos,
        unfinished="is_last" in file and not ends_set(file["is_last"]),
    )
