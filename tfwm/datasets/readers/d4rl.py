"""D4RL: flat HDF5 arrays with one row for each step."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from tfwm.datasets.boundaries import time_limit
from tfwm.datasets.episodes import Episodes, from_transitions
from tfwm.datasets.readers.containers import open_hdf5

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    with open_hdf5(path) as file:
        episodes = from_transitions(
            file.tree("observations"),
            {(): file["actions"]},
            file.optional("rewards"),
            file["terminals"],
            file.optional("timeouts"),
            file.tree("next_observations") if "next_observations" in file else None,
        )
        terminated, lone = episodes.terminated, episodes.lengths == 1
        if not lone.all() and (repeats := int((terminated[:-1] & (terminated & lone)[1:]).sum())):
            log.warning(
                "%d 'terminals' in %s directly follow another, and each is an episode of one "
                "step, as D4RL has it. If they only repeat an ending, use Dataset.from_arrays.",
                repeats,
                path,
            )
        if "timeouts" not in file:
            # Such files flag the time limit as a termination too.
            in_time = episodes.lengths != time_limit(episodes.lengths)
            episodes = dataclasses.replace(episodes, terminated=episodes.terminated & in_time)
        yield episodes
