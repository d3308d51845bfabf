"""Diffusion Policy: flat zarr arrays under `data`, and where each episode ends."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.datasets.boundaries import checked_lengths
from tfwm.datasets.episodes import Episodes, split_labels
from tfwm.datasets.fields import Field


def read(path: Path) -> Iterator[Episodes]:
    import_extra("zarr", "datasets", f"Reading {path}")
    from tfwm.datasets.readers.zarr_stores import open_zarr

    with open_zarr(path) as file:
        actions, ends, fields = file["data/action"], file["meta/episode_ends"], file.tree("data")
        lengths = checked_lengths(np.diff(ends.scalars(), prepend=0), ends, actions)
        del fields[("action",)]
        rewards = fields.pop(("reward",), None) or fields.pop(("rewards",), None)
        observations, infos = split_labels({key: _as_pixels(x) for key, x in fields.items()})
        terminated = np.zeros(len(lengths), bool)
        yield Episodes(observations, {(): actions}, rewards, lengths, terminated, infos=infos)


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
