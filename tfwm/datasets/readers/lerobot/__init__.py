"""LeRobot v2 and v3: Parquet tables with a row for each step, and a video for each camera."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.episodes import Episodes, first_field, one_episode
from tfwm.datasets.fields import Field, Fields, reading
from tfwm.datasets.frames import LazyFrames
from tfwm.datasets.paths import inside
from tfwm.datasets.readers.image_files import decode_image
from tfwm.datasets.readers.lerobot.cameras import Camera
from tfwm.datasets.readers.lerobot.features import ENDINGS, TASK, Roles, assign_roles
from tfwm.datasets.readers.lerobot.metadata import Entry, held_out_episodes, read_metadata
from tfwm.datasets.readers.parquet import ParquetRows, numeric_field, open_parquet

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    metadata = read_metadata(path)
    roles = assign_roles(metadata)
    cameras = [Camera(metadata, name) for name in metadata.cameras]
    listed = {entry.index for entry in metadata.entries}
    if held_out := held_out_episodes(metadata):
        log.info("Leaving out %d episodes in %s that are not for training.", len(held_out), path)
    training = [entry for entry in metadata.entries if entry.index not in held_out]
    for source, group in itertools.groupby(training, lambda entry: entry.table):
        entries = list(group)
        with open_parquet(source) as file:
            # A table may lack those that only say when or how an episode ends.
            optional = {"timestamp", "frame_index", *ENDINGS} - file.types.keys()
            columns = [name for name in roles.columns if name not in optional]
            _require_no_new_observations(file, roles, metadata.entries[0].table)
            selections = _rows(file, entries, listed)
            tables = file.take(columns, selections)
            for entry, rows, table in zip(entries, selections, tables, strict=True):
                yield _episode(path, entry, rows, table, roles, cameras)


def _require_no_new_observations(file: ParquetRows, roles: Roles, first: Path) -> None:
    for name in sorted(file.types.keys() - roles.known):
        if name.startswith(("observation", "next.reward")):
            raise UsageError(
                f"'{name}' in {file.path} has no counterpart in {first}. "
                "Every episode must have the same fields."
            )


def _rows(file: ParquetRows, entries: Sequence[Entry], listed: set[int]) -> list[Array]:
    """The numbers of each episode's rows in a file."""
    found: dict[int, list[Array]] = {}
    start = 0
    for batch in file.batches(["episode_index"]):
        indices = numeric_field(batch, "episode_index", file.path).scalars()
        for index in np.unique(indices):
            found.setdefault(int(index), []).append(start + np.flatnonzero(indices == index))
        start += len(batch)
    if unlisted := found.keys() - listed:
        log.warning(
            "Leaving out %d episode(s) in %s that meta/ does not list, such as episode %d.",
            len(unlisted),
            file.path,
            min(unlisted),
        )
    for entry in entries:
        if (count := sum(map(len, found.get(entry.index, [])))) != entry.length or not count:
            raise UsageError(
                f"Episode {entry.index} in {file.path} has {count:,} rows, but its length in "
                f"meta/ calls for {max(entry.length, 1):,}. "
                "Export the dataset again with matching lengths."
            )
    return [np.concatenate(found[entry.index]) for entry in entries]


def _episode(
    folder: Path, entry: Entry, rows: Array, table: Any, roles: Roles, cameras: Sequence[Camera]
) -> Episodes:
    def column(name: str) -> Field:
        if name in roles.images:
            return _images(folder, entry.table, name, rows, table[name][0].as_py())
        return numeric_field(table, name, entry.table)

    def scalars(name: str) -> Array | None:
        return column(name).scalars() if name in table.column_names else None

    paths = roles.observations | roles.infos
    fields = {name: column(name) for name in paths if name not in entry.clips}
    if roles.task:
        fields[TASK] = fields[TASK].flattened()
    infos: Fields = {}
    for camera in cameras:
        timestamps = scalars("timestamp")
        steps = scalars("frame_index") if timestamps is None else None
        steps = np.arange(len(table)) if steps is None else steps.astype(int)
        colour, depth = camera.frames(entry.clips[camera.name], steps, timestamps)
        fields[camera.name] = colour if depth is None else depth
        if depth is not None and camera.name in roles.observations:
            infos[paths[camera.name]] = colour  # Agents may have learned from it as a picture.

    observations = {path: fields[name] for name, path in roles.observations.items()}
    infos |= {path: fields[name] for name, path in roles.infos.items()}
    actions = {path: column(name) for name, path in roles.actions.items()}
    done, truncated, success = (
        None if (flags := scalars(name)) is None else bool(flags[-1]) for name in ENDINGS
    )
    # `next.done` alone is set at every kind of ending.
    terminated = success if None in (done, truncated) else done and not truncated
    return Episodes(
        observations,
        actions,
        column(roles.reward) if roles.reward else None,
        *one_episode(first_field(actions), bool(terminated)),
        observation_leaves=(roles.task,) if roles.task else (),
        infos=infos,
    )


def _images(folder: Path, source: Path, name: str, rows: Array, first: Any) -> Field:
    """Each of a table's `rows` holds an image file's bytes, or else its path."""
    what, root, table = f"'{name}' in {source}", folder.absolute(), source.absolute()

    def image(cell: dict[str, Any] | None) -> Array:
        if not cell or not (cell["bytes"] or cell.get("path")):
            raise UsageError(f"{what} has rows without an image. Fill them in.")
        if cell["bytes"]:
            return decode_image(cell["bytes"], what)
        require_content(file := inside(root, cell["path"], what))
        return decode_image(file.read_bytes(), what)

    def decode(numbers: Array, _: int | None) -> Iterator[Array]:
        with open_parquet(table) as file:
            yield from map(image, file.cells(name, rows[numbers]))

    with reading(what):
        sample = image(first)
    return Field(source, name, LazyFrames(what, (len(rows), *sample.shape), sample.dtype, decode))
