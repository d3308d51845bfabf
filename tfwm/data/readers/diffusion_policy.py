"""Diffusion Policy: flat zarr arrays under `data`, and where each episode ends."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.data.boundaries import checked_lengths
from tfwm.data.episodes import Episodes
from tfwm.data.fields import Field
from tfwm.data.readers.containers import Container


def read(path: Path) -> Iterator[Episodes]:
    zarr = import_extra("zarr", "datasets", f"Reading {path}")
    opener = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    with contextlib.closing(opener(path, read_only=True)) as store:
        file = Container(path, zarr.open_group(store, mode="r"))
        actions, ends, fields = file["data/action"], file["meta/episode_ends"], file.tree("data")
        for field in (ends, *fields.values()):
            _refuse_pickle(field)
        lengths = checked_lengths(np.diff(ends.scalars(), prepend=0), ends, actions)
        del fields[("action",)]
        rewards = fields.pop(("reward",), None)
        observations = {key: _as_pixels(field) for key, field in fields.items()}
        yield Episodes(observations, {(): actions}, rewards, lengths, np.zeros(len(lengths), bool))


def _refuse_pickle(field: Field) -> None:
    if "pickle" in repr((field.array.filters, field.array.compressors)).lower():
        raise UsageError(f"{field} is pickled, which is unsafe to load. Save it as plain numbers.")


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
