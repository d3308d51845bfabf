"""The newest rows that the environments produced, in memory."""

import numpy as np

from tfwm.core.errors import UsageError, choose
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.core.spaces import Spaces
from tfwm.replay.hindsight import Hindsight
from tfwm.replay.lengths import Costs, Lengths
from tfwm.replay.windows import sample_windows

GROWTH = 1.1
GOAL_REACH = 32  # Rows beyond a window in which hindsight looks for goals.


class Replay:
    """A first-in, first-out ring of steps. A step is one row from each stream.

    Attributes:
        capacity: The most rows held, over all streams: a whole number of steps, at least one.
        added: The steps added so far, evicted ones included.
    """

    def __init__(self, spaces: Spaces, capacity: int, streams: int) -> None:
        if capacity < 1 or streams < 1:
            raise UsageError(
                f"A replay needs a capacity and a number of streams of at least 1, "
                f"but received {capacity} and {streams}."
            )
        self.spaces = spaces
        self.streams = streams
        self.capacity = max(capacity // streams, 1) * streams
        self.added = 0
        self._lengths, self.costs = Lengths(streams), Costs(streams)
        self.hindsight: Hindsight | None = None
        layouts = spaces.recorded_columns
        fields = [(key, dtype, shape) for key, (shape, dtype) in layouts.items()]
        # One block for all columns, so that it can grow in place and leave no holes in the heap.
        self._records = np.empty(0, np.dtype(fields, align=True))

    def __len__(self) -> int:
        return min(self.added * self.streams, self.capacity)

    @property
    def oldest(self) -> int:
        """The number of the oldest step still held."""
        return self.added - len(self) // self.streams

    @property
    def held(self) -> range:
        """The numbers of the rows still held, in order of arrival."""
        return range(self.oldest * self.streams, self.added * self.streams)

    def column(self, key: str, rows: Array) -> Array:
        key = choose(key, self.spaces.recorded_columns, "column")
        return self._records[key][rows % len(self._records)]

    def add(self, rows: Rows) -> None:
        """Copies in one step, [streams, ...]."""
        self.extend(index_rows(rows, np.newaxis))

    def extend(self, rows: Rows) -> None:
        """Copies in consecutive steps, [T, streams, ...]."""
        steps, rows = len(rows["is_first"]), self.spaces.with_signals(rows)
        kept = min(steps, self.capacity // self.streams)
        stop = self.added + steps
        self._grow(min(stop * self.streams, self.capacity))
        places = self._span(stop - kept, stop)
        for key, column in self._columns().items():
            column[places] = rows[key][steps - kept :]
        self.added = stop
        is_cut = (rows["reward"] != 0) | rows["action"].any(-1)  # A reset delivers nothing.
        self._lengths.extend(rows["is_first"], rows["is_terminal"], is_cut)
        if "cost" in self.spaces.signals:
            self.costs.extend(rows["is_first"], rows["is_last"], rows["cost"])

    def reserve(self, rows: int) -> None:
        """Makes room for `rows` in all, so that adding need not. Memory is used as it fills."""
        if (size := min(rows, self.capacity)) > len(self._records):
            records = np.empty(size, self._records.dtype)
            records[: len(self)] = self._records[: len(self)]
            self._records = records

    def read(self, start: int, stop: int) -> Rows:
        """A copy of the held steps from `start` to before `stop`, [T, streams, ...]."""
        return index_rows(self._columns(), self._span(start, stop))

    def sample(
        self, count: int, length: int, rng: np.random.Generator, starts: Array | None = None
    ) -> Rows:
        """Windows of consecutive rows, [count, length, ...]; see `tfwm.replay.windows`."""
        if not self.added:
            raise UsageError("The replay is empty. Collect some steps before sampling.")
        rows = sample_windows(
            self._columns(),
            lambda step, stream: self._locate(self.oldest + step, stream),
            (self.added - self.oldest, self.streams),
            count,
            length + (GOAL_REACH if self.hindsight else 0),
            rng,
            starts,
        )
        return self.hindsight(rows, length, rng) if self.hindsight else rows

    def _columns(self) -> Rows:
        return {key: self._records[key] for key in self._records.dtype.names or ()}

    def _locate(self, step: Array, stream: Array) -> Array:
        return (step * self.streams + stream) % len(self._records)

    def _span(self, start: int, stop: int) -> Array:
        return self._locate(np.arange(start, stop)[:, None], np.arange(self.streams))

    def _grow(self, rows: int) -> None:
        if rows > len(self._records):
            size = min(max(rows, int(len(self._records) * GROWTH)), self.capacity)
            # A realloc, which remaps a large block rather than holding two copies of it.
            self._records.resize(size, refcheck=False)
