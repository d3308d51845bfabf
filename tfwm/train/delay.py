"""Gives a simulator the latency that a policy was trained for."""

import collections

from tfwm.core.rows import Rows


class Delay:
    """Rows [B, ...] to those of `steps` calls ago, but none from before an episode's first."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._recent: collections.deque[Rows] = collections.deque(maxlen=steps + 1)

    def __call__(self, rows: Rows) -> Rows:
        if not self.steps:
            return rows
        self._recent.append({key: column.copy() for key, column in rows.items()})
        first = rows["is_first"]
        for old in self._recent:
            for key, column in old.items():
                column[first] = rows[key][first]
        return {key: column.copy() for key, column in self._recent[0].items()}
