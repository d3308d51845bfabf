"""robomimic: an HDF5 group for each demonstration."""

from collections.abc import Iterator
from pathlib import Path

from tfwm.core.errors import UsageError
from tfwm.data.episodes import Episodes, one_episode
from tfwm.data.readers.containers import numbered, open_hdf5


def read(path: Path) -> Iterator[Episodes]:
    with open_hdf5(path) as file:
        for name in numbered(file.member("data"), "demo_"):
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
