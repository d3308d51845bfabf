"""Keeps a replay on disk, so that a run resumes with the data that it had."""

import collections
import logging
from collections.abc import Iterator
from pathlib import Path

from tfwm.core.rows import Rows, concatenate_rows, index_rows
from tfwm.replay.buffer import Replay
from tfwm.replay.chunks import Chunk, DamagedChunkError, list_chunks

CHUNK_BYTES = 32 * 2**20

log = logging.getLogger("tfwm")


class ReplayStore:
    """A folder of chunks with the steps of a replay.

    Args:
        prunes: Whether the chunks that it writes are deleted once the replay has evicted them.
            Those that it finds are never deleted.

    Attributes:
        position: The number of steps ever stored, over all resumptions of a run.
        recovered: The decisions that `restore` found beyond the position it was given.
    """

    def __init__(self, directory: Path, replay: Replay, *, prunes: bool = True) -> None:
        self.directory, self.replay, self.prunes = directory, replay, prunes
        self.position = self.recovered = 0
        self._flushed = 0  # What `replay.added` was at `position`.
        # Each chunk to prune, with the replay's number for the first step after it.
        self._chunks: collections.deque[tuple[Chunk, int]] = collections.deque()

    @property
    def must_flush(self) -> bool:
        """Whether one more step would evict one that is to be kept and is not on the disk."""
        replay = self.replay
        return (
            not self.prunes and (replay.added - self._flushed) * replay.streams >= replay.capacity
        )

    def flush(self) -> int:
        """Writes the new steps, prunes, and returns the position."""
        replay = self.replay
        offset = self.position - self._flushed
        for start, stop in _spans(replay, self._flushed):
            chunk = Chunk(self.directory, offset + start, offset + stop)
            chunk.write(replay.spaces, replay.read(start, stop))
            if self.prunes:
                self._chunks.append((chunk, stop))
            self.position, self._flushed = chunk.stop, stop
        while self._chunks and self._chunks[0][1] <= replay.oldest:
            self._chunks.popleft()[0].path.unlink(missing_ok=True)
        return self.position

    def switch_to(self, copy: Replay) -> None:
        """Goes on with a copy of the replay, whose rows so far need no second writing."""
        self.flush()
        self.replay, self._flushed = copy, copy.added
        self._chunks.clear()

    def restore(self, position: int) -> int:
        """Fills the empty replay from a folder that should reach `position`. Counts the rows."""
        for partial in self.directory.glob(".steps-*.partial"):
            partial.unlink()
        replay, chunks = self.replay, list_chunks(self.directory)
        later = sum(chunk.stop - chunk.start for chunk in chunks)
        spare: list[Rows] = []
        reached, gaps = 0, []
        for chunk in chunks:
            later -= chunk.stop - chunk.start
            is_evicted = later >= replay.capacity + replay.streams and chunk.stop <= position
            if is_evicted or (rows := self._read(chunk)) is None:
                continue
            self.recovered += int((~rows["is_first"][max(position - chunk.start, 0) :]).sum())
            if chunk.start != reached:
                gaps.append((reached, chunk.start, replay.added))
                rows["is_first"][0] = True
            if rows["is_first"].shape[1] != replay.streams:
                rows, spare = _redeal(rows, spare, replay.streams)
            replay.extend(rows)
            reached = chunk.stop
        if reached < position:
            gaps.append((reached, position, replay.added))
        self._report(gaps)
        self.position, self._flushed = max(position, reached), replay.added
        return len(replay)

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

    def _report(self, gaps: list[tuple[int, int, int]]) -> None:
        """Each gap has its first and last position, and the steps that the replay had before it."""
        full = len(self.replay) == self.replay.capacity
        missing = [f"{a} to {b}" for a, b, added in gaps if not full or added > self.replay.oldest]
        if missing:
            log.warning(
                "Steps %s of the replay are missing from %s. Resuming with the %d rows there.",
                ", ".join(missing),
                self.directory,
                len(self.replay),
            )


def copy_rows(source: Replay, target: Replay) -> None:
    """Adds what `source` holds to a replay with another number of streams."""
    spare: list[Rows] = []
    for span in _spans(source, 0):
        rows, spare = _redeal(source.read(*span), spare, target.streams)
        target.extend(rows)


def _spans(replay: Replay, first: int) -> Iterator[tuple[int, int]]:
    """The held steps from `first` on, cut to the size of chunks."""
    steps = max(CHUNK_BYTES // (replay.spaces.row_bytes * replay.streams), 1)
    for start in range(max(first, replay.oldest), replay.added, steps):
        yield start, min(start + steps, replay.added)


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
