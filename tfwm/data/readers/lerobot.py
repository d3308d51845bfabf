"""LeRobot v2 and v3: Parquet tables with a row for each step, and a video for each camera."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.data.episodes import Episodes, one_episode
from tfwm.data.fields import Field, FieldPath, Fields, reading
from tfwm.data.readers.frames import still_frames, video_frames

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where one episode is. `videos` gives each camera's file and start, in seconds."""

    index: int
    length: int
    table: Path
    videos: dict[str, tuple[Path, float]]


def read(path: Path) -> Iterator[Episodes]:
    with reading(path / "meta/info.json"):
        info = json.loads((path / "meta/info.json").read_bytes())
        version, features = info["codebase_version"], info["features"]
        cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    if not version.startswith(("v2", "v3")):
        raise UsageError(
            f"{path} is a LeRobot {version} dataset, and tfwm reads v2 and v3. "
            "Convert it with LeRobot's scripts."
        )
    with reading(f"the list of episodes in {path / 'meta'}"):
        entries = list((_list_v2 if version < "v3" else _list_v3)(path, info, cameras))
    for camera in list(cameras):
        if not any(entry.videos[camera][0].exists() for entry in entries):
            log.warning("%s has no videos for the camera '%s'. Leaving it out.", path, camera)
            cameras.remove(camera)

    read_table = functools.lru_cache(maxsize=1)(_read_table)  # In v3, episodes share a file.
    for entry in entries:
        table = read_table(entry.table)
        table = table.filter(_column(table, entry, "episode_index").scalars() == entry.index)
        with contextlib.ExitStack() as videos:
            observations = _observations(table, entry, features)
            for camera in cameras:
                video, start = entry.videos[camera]
                if not video.exists():
                    raise UsageError(f"{video}, which holds '{camera}', is missing.")
                # Half a frame early, so that rounding in the timestamp cannot skip one.
                frames = video_frames(video, camera, start - 0.5 / info["fps"], entry.length)
                observations[_path(camera)] = videos.enter_context(frames)
            yield _episode(table, entry, observations)


def _list_v2(path: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    for line in filter(bytes.strip, (path / "meta/episodes.jsonl").read_bytes().splitlines()):
        episode = json.loads(line)
        index = episode["episode_index"]
        place = {"episode_index": index, "episode_chunk": index // info["chunks_size"]}
        videos = {
            key: (path / info["video_path"].format(video_key=key, **place), 0.0) for key in cameras
        }
        yield Entry(index, episode["length"], path / info["data_path"].format(**place), videos)


def _list_v3(path: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    def locate(template: str, episode: dict[str, Any], prefix: str, **names: str) -> Path:
        place = {key: episode[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        return path / info[template].format(**place, **names)

    for file in sorted(path.glob("meta/episodes/*/*.parquet")):
        for episode in _read_table(file).to_pylist():
            videos = {
                key: (
                    locate("video_path", episode, f"videos/{key}", video_key=key),
                    episode[f"videos/{key}/from_timestamp"],
                )
                for key in cameras
            }
            length = episode["dataset_to_index"] - episode["dataset_from_index"]
            table = locate("data_path", episode, "data")
            yield Entry(episode["episode_index"], length, table, videos)


def _episode(table: Any, entry: Entry, observations: Fields) -> Episodes:
    def optional(name: str) -> Field | None:
        return _column(table, entry, name) if name in table.column_names else None

    def at_end(name: str) -> bool | None:
        return None if (field := optional(name)) is None else bool(field.flags()[-1:].any())

    actions = _column(table, entry, "action")
    actions.require_rows(entry.length, f"the length of episode {entry.index} in meta/")
    # `next.done` alone is set at every kind of ending.
    done, truncated = at_end("next.done"), at_end("next.truncated")
    terminated = at_end("next.success") if None in (done, truncated) else done and not truncated
    return Episodes(
        observations,
        {(): actions},
        optional("next.reward"),
        *one_episode(actions, bool(terminated)),
    )


def _observations(table: Any, entry: Entry, features: dict[str, Any]) -> Fields:
    fields = {}
    for name in table.column_names:
        dtype = features.get(name, {}).get("dtype")
        if not name.startswith("observation") or dtype in ("video", "string"):
            continue
        if dtype == "image":
            encoded = [image["bytes"] for image in table[name].to_pylist()]
            fields[_path(name)] = still_frames(entry.table, name, encoded)
        else:
            fields[_path(name)] = _column(table, entry, name)
    return fields


def _path(feature: str) -> FieldPath:
    return tuple(feature.split(".")[1:] if feature.startswith("observation.") else [feature])


def _read_table(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "datasets", f"Reading {path}")
    with reading(path), parquet.ParquetFile(path) as file:
        return file.read()


def _column(table: Any, entry: Entry, name: str) -> Field:
    """A column of numbers or of nested lists of them, as [rows, ...]."""
    if name not in table.column_names:
        raise UsageError(f"{entry.table} has no field '{name}', which its format requires.")
    values, shape = table[name].combine_chunks(), [len(table)]
    while hasattr(values.type, "value_type"):
        sizes = np.unique(values.value_lengths().fill_null(0))
        if len(sizes) > 1:
            raise UsageError(f"'{name}' in {entry.table} has rows of different lengths: {sizes}.")
        values, shape = values.flatten(), [*shape, int(sizes.max(initial=1))]
    return Field(entry.table, name, values.to_numpy(zero_copy_only=False).reshape(shape))
