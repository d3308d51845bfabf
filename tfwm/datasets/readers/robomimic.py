"""robomimic: an HDF5 group for each demonstration."""

import logging
from collections.abc import Iterator
from pathlib import Path

from tfwm.core.errors import UsageError
from tfwm.datasets.episodes import Episodes, one_episode
from tfwm.datasets.fields import reading
from tfwm.datasets.readers.containers import Container, numbered, open_hdf5

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    with open_hdf5(path) as file:
        for name in _training_demos(file):
            demo = f"data/{name}"
            if f"{demo}/obs" not in file:
                raise UsageError(
                    f"{path} has no field '{demo}/obs', so it is a raw recording. "
                    "Extract observations with robomimic's dataset_states_to_obs.py."
                )
            actions = file[f"{demo}/actions"]
            following = f"{demo}/next_obs"
            # `dones` may mark success, the last row, or both, so no episode counts as terminated.
            yield Episodes(
                file.tree(f"{demo}/obs"),
                {(): actions},
                file.optional(f"{demo}/rewards"),
                *one_episode(actions),
                next_observations=file.tree(following) if following in file else None,
            )


def _training_demos(file: Container) -> list[str]:
    def mask(name: str) -> set[str]:
        with reading(f"'{name}' in {file.path}"):
            return set(file.member(name).asstr()[()]) if name in file else set()

    demos = numbered(file.member("data"), "demo_")
    training = mask("mask/train") or set(demos) - mask("mask/valid")
    if others := len(set(demos) - training):
        log.info("Leaving out %d demos in %s that are not for training.", others, file.path)
    return [name for name in demos if name in training]
