"""Averages figures by name."""

import collections
import math

from tfwm.run.listeners import Record


class Means:
    """Averages the values added under each name. Counts of skipped updates keep their latest."""

    def __init__(self) -> None:
        self._totals: Record = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)

    def add(self, record: Record) -> None:
        for name, value in record.items():
            if not math.isfinite(value):  # From an update that was skipped.
                continue
            keep = not name.endswith("/skipped")
            self._totals[name] = value + self._totals[name] if keep else value
            self._counts[name] = self._counts[name] * keep + 1

    def take(self) -> Record:
        means = {name: total / self._counts[name] for name, total in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return means
