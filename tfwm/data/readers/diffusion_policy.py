"""Diffusion Policy: flat zarr arrays under `data`, and where each episode ends."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.data.boundaries import checked_lengths
from tfwm.data.episodes import Episodes
from tfwm.data.fields import Field
from tfwm.data.readers.zarr_stores import open_zarr


def read(path: Path) -> Iterator[Episodes]:
    with open_zarr(path, ("data", "meta/episode_ends")) as file:
        actions, ends, fields = file["data/action"], file["meta/episode_ends"], file.tree("data")
        lengths = checked_lengths(np.diff(ends.scalars(), prepend=0), ends, actions)
        del fields[("action",)]
        rewards = fields.pop(("reward",), None)
        observations = {key: _as_pixels(field) for key, field in fields.items()}
        yield Episodes(observations, {(): actions}, rewards, lengths, np.zeros(len(lengths), bool))


def _as_pixels(field: Field) -> Field:
    """Bytes for images that are floats on a scale of 0 to 255, as Push-T's are."""

    def are_bytes(rows: Array) -> bool:
        return bool((rows == np.rint(rows.clip(0, 255))).all())

    def to_bytes(rows: Array) -> Array:
        if not are_bytes(rows):
            raise UsageError(f"{field} starts as pixels from 0 to 255, but goes on otherwise.")
        return rows.astype(np.uint8)

    if field.dtype.kind != "f" or field.shape[3:] != (3,):
        return field
    first = field.read(slice(0, 1))
    return field.converted(to_bytes, "uint8") if are_bytes(first) and (first > 1).any() else field
