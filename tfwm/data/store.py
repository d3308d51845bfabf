"""Keeps a replay on disk, so that a run resumes with the data that it had."""

import collections
import dataclasses
import logging
from pathlib import Path

from tfwm.core.rows import Rows, concatenate_rows, index_rows
from tfwm.data.chunks import Chunk, DamagedChunkError, list_chunks
from tfwm.data.replay import Replay

CHUNK_BYTES = 32 * 2**20

log = logging.getLogger("tfwm")


class ReplayStore:
    """A folder of chunks that mirrors a replay.

    A position is the number of steps ever added, over all resumptions of a run.
    """

    def __init__(self, directory: Path, replay: Replay) -> None:
        self.directory = directory
        self.replay = replay
        self._position = 0
        self._flushed = 0  # What `replay.added` was at `_position`.
        # Each chunk, with the replay's number for the first step after it.
        self._chunks: collections.deque[tuple[Chunk, int]] = collections.deque()

    def flush(self) -> int:
        """Writes the new steps, deletes wholly evicted chunks, and returns the position."""
        replay = self.replay
        offset = self._position - self._flushed
        steps = max(CHUNK_BYTES // (replay.spaces.row_bytes * replay.streams), 1)
        for start in range(max(self._flushed, replay.oldest), replay.added, steps):
            stop = min(start + steps, replay.added)
            chunk = Chunk(self.directory, offset + start, offset + stop)
            chunk.write(replay.spaces, replay.read(start, stop))
            self._chunks.append((chunk, stop))
            self._position, self._flushed = chunk.stop, stop
        while self._chunks and self._chunks[0][1] <= replay.oldest:
            self._chunks.popleft()[0].path.unlink(missing_ok=True)
        return self._position

    def restore(self, position: int) -> int:
        """Refills the empty replay up to `position`, forgets what came later, and counts rows."""
        for partial in self.directory.glob(".steps-*.partial"):
            partial.unlink()
        spare: list[Rows] = []
        reached, gaps = 0, []
        for chunk in list_chunks(self.directory):
            if chunk.start >= position:
                chunk.path.unlink()
                continue
            if (rows := self._read(chunk)) is None:
                continue
            if chunk.stop > position:
                chunk, rows = self._shorten(chunk, rows, position)
            if chunk.start != reached:
                gaps.append((reached, chunk.start))
                rows["is_first"][0] = True
            if rows["is_first"].shape[1] != self.replay.streams:
                rows, spare = _redeal(rows, spare, self.replay.streams)
            self.replay.extend(rows)
            # Spare rows go in with the next chunk, so this one must outlast them.
            waiting = sum(len(part["is_first"]) for part in spare)
            self._chunks.append((chunk, self.replay.added + waiting))
            reached = chunk.stop
        if reached < position:
            gaps.append((reached, position))
        self._report(gaps)
        self._position, self._flushed = position, self.replay.added
        return len(self.replay)

    def _read(self, chunk: Chunk) -> Rows | None:
        try:
            spaces, rows = chunk.read()
        except DamagedChunkError as error:
            # Set aside, so that the rest of the folder still reads as a dataset.
            aside = chunk.path.rename(chunk.path.with_suffix(".damaged"))
            log.warning("%s Skipping it; it is now %s.", error, aside.name)
            return None
        spaces.require_same(self.replay.spaces, str(chunk.path), "the task")
        return rows

    def _shorten(self, chunk: Chunk, rows: Rows, stop: int) -> tuple[Chunk, Rows]:
        shorter = dataclasses.replace(chunk, stop=stop)
        rows = index_rows(rows, slice(stop - chunk.start))
        chunk.path.unlink()  # First, so that a crash cannot leave the same rows in two files.
        shorter.write(self.replay.spaces, rows)
        return shorter, rows

    def _report(self, gaps: list[tuple[int, int]]) -> None:
        full = len(self.replay) == self.replay.capacity
        # Before a full replay's first chunk lies only what was evicted.
        missing = [f"{start} to {stop}" for start, stop in gaps if start or not full]
        if missing:
            log.warning(
                "Steps %s of the replay are missing from %s. Resuming with the %d rows there.",
                ", ".join(missing),
                self.directory,
                len(self.replay),
            )


def _redeal(rows: Rows, spare: list[Rows], streams: int) -> tuple[Rows, list[Rows]]:
    """Lays [T, S, ...] and earlier spare rows end to end, and cuts them into `streams` pieces.

    Returns:
        The pieces, [T', streams, ...], and the rows left over, of which there are fewer than
        `streams`. Every cut is marked as the start of an episode.
    """
    rows["is_first"][0] = True
    old_streams = [index_rows(rows, (slice(None), i)) for i in range(rows["is_first"].shape[1])]
    joined = concatenate_rows(spare + old_streams)
    steps = len(joined["is_first"]) // streams
    joined["is_first"][: steps * streams + 1 : max(steps, 1)] = True
    dealt = {
        key: column[: steps * streams].reshape(streams, steps, *column.shape[1:]).swapaxes(0, 1)
        for key, column in joined.items()
    }
    return dealt, [index_rows(joined, slice(steps * streams, None))]
