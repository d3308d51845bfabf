"""What `meta/` says: the features, and where each episode's rows and frames are."""

import bisect
import collections
import dataclasses
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfwm.core.errors import UsageError
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.fields import reading
from tfwm.datasets.paths import inside
from tfwm.datasets.readers.parquet import open_parquet

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Clip:
    """The part of a video file that is one episode's, in seconds."""

    path: Path
    start: float = 0.0
    stop: float = math.inf


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where one episode is. `clips` has one for each camera."""

    index: int
    length: int
    table: Path
    clips: dict[str, Clip]


@dataclasses.dataclass(frozen=True)
class Metadata:
    """A dataset's `info.json` and its episodes. `cameras` are the features that have videos."""

    folder: Path
    info: dict[str, Any]
    cameras: list[str]
    entries: list[Entry]


def read_metadata(folder: Path) -> Metadata:
    with reading(file := folder / "meta/info.json"):
        require_content(file)
        info = json.loads(file.read_bytes())
        version, features = info["codebase_version"], info["features"]
        cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    if not version.startswith(("v2", "v3")):
        raise UsageError(
            f"{folder} is a LeRobot {version} dataset, and tfwm reads v2 and v3. "
            "Convert it with LeRobot's scripts."
        )
    if (storage := info.get("storage_format")) == "lance":
        raise UsageError(f"{folder} is stored as '{storage}', and tfwm reads LeRobot's Parquet.")
    with reading(f"the list of episodes in {folder / 'meta'}"):
        entries = list((_list_v2 if version < "v3" else _list_v3)(folder, info, cameras))
    if not entries:
        raise UsageError(f"{folder / 'meta'} lists no episodes. Its download may be incomplete.")
    for camera in list(cameras):
        videos = [entry.clips[camera].path for entry in entries]
        if not any(map(Path.exists, videos)):
            links = ", only links to missing files" if any(map(Path.is_symlink, videos)) else ""
            log.warning(
                "%s has no videos for the camera '%s'%s. Leaving it out.", folder, camera, links
            )
            cameras.remove(camera)
    metadata = Metadata(folder, info, cameras, entries)
    _compare_totals(metadata)
    return metadata


def held_out_episodes(metadata: Metadata) -> set[int]:
    """Those in another split than `train`, where that is one. A split reads as in `0:80`."""
    with reading(f"'splits' in {metadata.folder / 'meta/info.json'}"):
        splits = metadata.info.get("splits") or {}
        if "train" not in splits or len(splits) == 1:
            return set()
        spans = {name: range(*map(int, span.split(":"))) for name, span in splits.items()}
    others = (entry.index for entry in metadata.entries if entry.index not in spans["train"])
    return {index for index in others if any(index in span for span in spans.values())}


def task_texts(folder: Path) -> dict[int, str | None]:
    """What each `task_index` stands for. In v3 the text is the table's index, of any name."""
    rows: list[dict[str, Any]] = []
    with reading(f"the list of tasks in {folder / 'meta'}"):
        if os.path.lexists(path := folder / "meta/tasks.parquet"):
            rows = _read_table(path)
        elif os.path.lexists(path := folder / "meta/tasks.jsonl"):
            rows = _read_lines(path)
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with reading(path):
        require_content(path)
        return list(map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())))


def _read_table(path: Path) -> list[dict[str, Any]]:
    with open_parquet(path) as file:
        names = [name for name in file.types if not name.startswith("stats/")]
        return [row for batch in file.batches(names) for row in batch.to_pylist()]


def _locate(folder: Path, info: dict[str, Any], template: str, **names: Any) -> Path:
    source = f"'{template}' in {folder / 'meta/info.json'}"
    try:
        name = info[template].format(**names)
    except (AttributeError, LookupError, ValueError) as error:
        raise UsageError(
            f"{source} is {info.get(template)!r}, but must be a path whose only placeholders are "
            f"{', '.join(names)}."
        ) from error
    return inside(folder, name, source)


def _list_v2(folder: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    for episode in _read_lines(folder / "meta/episodes.jsonl"):
        index = episode["episode_index"]
        place = {"episode_index": index, "episode_chunk": index // info["chunks_size"]}
        clips = {
            key: Clip(_locate(folder, info, "video_path", video_key=key, **place))
            for key in cameras
        }
        yield Entry(index, episode["length"], _locate(folder, info, "data_path", **place), clips)


def _list_v3(folder: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    def locate(template: str, episode: dict[str, Any], prefix: str, **names: str) -> Path:
        place = {key: episode[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        return _locate(folder, info, template, **place, **names)

    tables = sorted(folder.glob("meta/episodes/*/*.parquet"))
    episodes = [row for path in tables for row in _read_table(path)]
    clips = {
        key: _clips(
            [locate("video_path", row, f"videos/{key}", video_key=key) for row in episodes],
            [row[f"videos/{key}/from_timestamp"] for row in episodes],
            [row.get(f"videos/{key}/to_timestamp") or 0.0 for row in episodes],
        )
        for key in cameras
    }
    for number, episode in enumerate(episodes):
        yield Entry(
            episode["episode_index"],
            episode["dataset_to_index"] - episode["dataset_from_index"],
            locate("data_path", episode, "data"),
            {key: clips[key][number] for key in cameras},
        )


def _clips(paths: list[Path], starts: list[float], stops: list[float]) -> list[Clip]:
    """LeRobot reads on past an episode's stated end, so only the next episode's start limits it."""
    file_starts: dict[Path, list[float]] = collections.defaultdict(lambda: [math.inf])
    for path, start in zip(paths, starts, strict=True):
        bisect.insort(file_starts[path], start)
    return [
        Clip(path, start, max(stop, file_starts[path][bisect.bisect(file_starts[path], start)]))
        for path, start, stop in zip(paths, starts, stops, strict=True)
    ]


def _compare_totals(metadata: Metadata) -> None:
    folder, info, entries = metadata.folder, metadata.info, metadata.entries
    found = {
        "total_episodes": len(entries),
        "total_frames": sum(entry.length for entry in entries),
        "total_videos": len(entries) * len(metadata.cameras),
    }
    wrong = [
        f"{key} is {info[key]}, not {count}"
        for key, count in found.items()
        if info.get(key) not in (None, count)
    ]
    if wrong:
        log.warning(
            "The totals in %s disagree with the episodes that are listed and read: %s.",
            folder / "meta/info.json",
            "; ".join(wrong),
        )
    if unlisted := set(folder.glob("data/*/*.parquet")) - {entry.table for entry in entries}:
        log.warning(
            "Leaving out %d file(s) such as %s, in which meta/ lists no episode.",
            len(unlisted),
            min(unlisted),
        )
