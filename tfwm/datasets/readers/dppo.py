"""DPPO: flat .npz arrays and the length of each episode."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.datasets.boundaries import checked_lengths
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.fields import Field, Fields
from tfwm.datasets.readers.containers import Container, open_npz


def read(path: Path) -> Iterator[Episodes]:
    with open_npz(path) as file:
        states, actions, terminals = file["states"], file["actions"], file.optional("terminals")
        states.require_beside(actions, terminals)
        lengths = checked_lengths(file["traj_lengths"].scalars(), file["traj_lengths"], actions)
        if os.path.lexists(sibling := path.with_name("normalization.npz")):
            with open_npz(sibling) as ranges:
                states = _unscaled(states, ranges, "obs")
                actions = _unscaled(actions, ranges, "action")
        observations: Fields = {(): states}
        if "images" in file:
            observations = {("states",): states, ("images",): file["images"]}
        is_terminal = np.zeros(len(actions), bool) if terminals is None else terminals.flags()
        terminated = is_terminal[np.cumsum(lengths) - 1]
        yield Episodes(observations, {(): actions}, file.optional("rewards"), lengths, terminated)


def _unscaled(field: Field, ranges: Container, prefix: str) -> Field:
    """A field that was scaled to [-1, 1], in the environment's units again."""
    low, high = (ranges[f"{prefix}_{end}"].read() for end in ("min", "max"))
    if not low.shape == high.shape == field.shape[1:]:
        raise UsageError(
            f"'{prefix}_min' and '{prefix}_max' in {ranges.path} have shapes {list(low.shape)} and "
            f"{list(high.shape)}, but {field} has rows of {list(field.shape[1:])}. "
            "Keep each dataset in a folder with its own normalization.npz."
        )
    return field.converted(lambda rows: (rows + 1) / 2 * (high - low + 1e-6) + low, "float32")
