"""The imitation library's .npz: flat arrays, and the places at which to split them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.datasets.boundaries import checked_lengths, guess_terminated
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.readers.containers import open_npz


def read(path: Path) -> Iterator[Episodes]:
    with open_npz(path) as file:
        actions, splits, complete = file["acts"], file["indices"], file["terminal"]
        lengths = np.diff(splits.scalars(), prepend=0, append=len(actions))
        lengths = checked_lengths(lengths, splits, actions)
        complete.require_rows(len(lengths), "'indices'")
        yield Episodes(
            {(): file["obs"]},
            {(): actions},
            file.optional("rews"),
            lengths,
            complete.flags() & guess_terminated(lengths),  # `terminal` includes timeouts.
            includes_final=True,
            unfinished=~complete.flags(),
        )
