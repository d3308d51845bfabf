"""stable-baselines' expert .npz: flat arrays with a flag on each episode's first row."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.datasets.boundaries import guess_terminated, last_rows, lengths_between
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.readers.containers import open_npz


def read(path: Path) -> Iterator[Episodes]:
    with open_npz(path) as file:
        if file.member("obs").dtype.kind in "SU":
            raise UsageError(
                f"'obs' in {path} holds the names of image files, not pixels. "
                "Load the images and pass them to Dataset.from_arrays."
            )
        actions, starts = file["actions"], file["episode_starts"]
        actions.require_beside(starts)
        if actions.dtype.kind != "f" and actions.shape[1:] == (1,):
            actions = actions.flattened()
        lengths = lengths_between(last_rows(np.roll(starts.flags(), -1)))
        rewards, terminated = file.optional("rewards"), guess_terminated(lengths)
        yield Episodes({(): file["obs"]}, {(): actions}, rewards, lengths, terminated)
