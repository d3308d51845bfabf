"""tfwm's own runs: the chunks that a `ReplayStore` wrote, for each task and worker."""

from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.columns import column_writers
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.fields import Field
from tfwm.datasets.readers.containers import numbered
from tfwm.datasets.table import Table
from tfwm.replay.chunks import Chunk, list_chunks


def find_tasks(path: Path) -> list[list[Chunk]]:
    """The chunks of each task under a run or its episodes folder; nothing for any other path."""
    if path.is_file():
        return [[chunk] for chunk in list_chunks(path.parent) if chunk.path == path]
    episodes = path / "episodes" if (path / "episodes").is_dir() else path
    tasks = [
        [chunk for folder in [task, *_folders(task, "worker-")] for chunk in list_chunks(folder)]
        for task in _folders(episodes, "task-") or [episodes]
    ]
    return tasks if any(tasks) else []


def read(chunks: list[Chunk], source: Path, pixels: bool) -> Table:
    """One task's rows. They are stored chunk by chunk, and `order` joins up each stream."""
    if not chunks:
        raise UsageError(f"One of the tasks in {source} has no stored episodes yet.")
    for chunk in chunks:
        require_content(chunk.path)
    spaces = chunks[0].read()[0]
    writers = column_writers(spaces, pixels, is_reset=((), "bool"))
    segments: list[list[Array]] = []  # Unbroken runs of chunks, as row numbers [T, streams].
    following = None
    for chunk in chunks:
        chunk_spaces, rows = chunk.read()
        chunk_spaces.require_same(spaces, str(chunk.path), str(chunks[0].path))
        steps, streams = rows["is_first"].shape
        rows["is_reset"] = rows["is_first"]
        if (chunk.directory, chunk.start, streams) != following:
            segments.append([])
            # Eviction and resumption cut episodes short, so a segment starts new ones.
            rows["is_first"] = rows["is_first"] | (np.arange(steps) == 0)[:, None]
        rows["action"] = np.where(rows["is_first"][..., None], 0, rows["action"])
        rows["reward"] = np.where(rows["is_first"], 0, rows["reward"])
        following = (chunk.directory, chunk.stop, streams)
        numbers = writers["is_first"].rows + np.arange(steps * streams)
        segments[-1].append(numbers.reshape(steps, streams))
        for key, writer in writers.items():
            values = Field(chunk.path, key, rows[key]).read()
            writer.append(values.reshape(-1, *writer.shape))
    columns = {key: writer.finish() for key, writer in writers.items()}
    order = np.concatenate([np.concatenate(segment).T.ravel() for segment in segments])

    is_first, is_last = columns["is_first"], columns["is_last"].copy()
    is_last[order] |= np.roll(is_first[order], -1)
    is_cut = (is_first != columns.pop("is_reset")) | (is_last != columns["is_last"])
    episodes = np.empty_like(order)
    episodes[order] = np.cumsum(is_first[order])
    unfinished = np.isin(episodes, episodes[is_cut])
    columns["is_last"] = is_last
    table = Table("tfwm", spaces, columns, has_rewards=True, order=order, unfinished=unfinished)
    has_steps = ~(is_first & is_last)[order]
    if not has_steps.any():
        raise UsageError(f"{source} holds no steps yet.")
    return table.subset(has_steps)


def _folders(parent: Path, prefix: str) -> list[Path]:
    return [parent / name for name in numbered((path.name for path in parent.iterdir()), prefix)]
