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
            _refuse_short_chunks(field, path / field.name)
        lengths = checked_lengths(np.diff(ends.scalars(), prepend=0), ends, actions)
        del fields[("action",)]
        rewards = fields.pop(("reward",), None)
        observations = {key: _as_pixels(field) for key, field in fields.items()}
        yield Episodes(observations, {(): actions}, rewards, lengths, np.zeros(len(lengths), bool))


def _refuse_short_chunks(field: Field, folder: Path) -> None:
    """Blosc trusts the size in a chunk's header, so it decodes a truncated one into garbage."""
    if field.array.shards or "blosc" not in repr(field.array.compressors[-1:]).lower():
        return
    for chunk in folder.rglob("[0-9]*"):
        if chunk.is_file():
            with chunk.open("rb") as file:
                header = file.read(16)
            if chunk.stat().st_size < max(int.from_bytes(header[12:], "little"), 16):
                raise UsageError(f"{field} has a truncated chunk, {chunk}. Download it again.")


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
