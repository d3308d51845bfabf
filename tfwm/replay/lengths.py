"""How long the episodes in a stream of rows are, and what they cost."""

import collections

import numpy as np

from tfwm.core.rows import Array


class Lengths:
    """Follows `streams` of rows, and counts in decisions.

    Attributes:
        longest: Of all episodes, unfinished ones included.
        shortest_terminated: Of those that the task ended, and not a time limit.
    """

    def __init__(self, streams: int) -> None:
        self.longest, self.shortest_terminated = 0.0, np.inf
        self._age, self._is_cut = np.full(streams, -1), np.ones(streams, int)

    def extend(self, is_first: Array, is_terminal: Array, is_cut: Array | bool = False) -> None:
        """Takes in the flags of consecutive steps, [T, streams].

        `is_cut` marks the first rows of episodes whose real start was lost.
        """
        if not len(is_first):
            return
        time = np.arange(len(is_first))[:, None]
        age = time - np.maximum.accumulate(np.where(is_first, time, -1 - self._age))
        self._age = age[-1]
        self.longest = max(self.longest, float(age.max()))
        starts = np.where(is_first, 2 * time + is_cut, self._is_cut - 2)
        lost = np.maximum.accumulate(starts) % 2  # The flag of each row's latest start.
        self._is_cut = lost[-1]
        if (whole := is_terminal & (lost == 0)).any():
            self.shortest_terminated = min(self.shortest_terminated, float(age[whole].min()))


class Costs:
    """Follows `streams` of rows, and adds up each episode's costs."""

    def __init__(self, streams: int) -> None:
        self._running = np.zeros(streams)
        self._totals: collections.deque[float] = collections.deque(maxlen=max(5, streams))
        self._counts = False

    def watch(self) -> None:
        """Episodes that end before the first call do not count: no learned policy made them."""
        self._counts = True

    def mean(self) -> float:
        """Over the last few episodes, or NaN while none has ended."""
        return float(np.mean(self._totals)) if self._totals else np.nan

    def extend(self, is_first: Array, is_last: Array, cost: Array) -> None:
        """Takes in consecutive steps, [T, streams]."""
        for first, last, amount in zip(is_first, is_last, cost, strict=True):
            self._running = np.where(first, 0.0, self._running + amount)
            self._totals.extend(self._running[last & self._counts])
