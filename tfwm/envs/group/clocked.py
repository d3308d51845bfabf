"""A group that is stepped on a steady clock, as a real plant must be."""

import contextlib
import gc
import sys
import time
from collections.abc import Iterator
from typing import Any

from tfwm.core.rows import Array, Rows
from tfwm.envs.group.base import EnvGroup
from tfwm.envs.info import Info

_SWITCH_SECONDS = 1e-4


class ClockedGroup(EnvGroup):
    """Starts a step of `group` every 1 / `hz` seconds. Closing it closes `group`.

    Whatever the caller does between two steps comes out of the wait. A reset takes as long as it
    needs, and the next step is due a period after it.

    Attributes:
        lateness: Seconds by which the latest step missed its tick. None after a reset.
    """

    def __init__(self, group: EnvGroup, hz: float) -> None:
        self.spaces, self._group, self._period = group.spaces, group, 1 / hz
        self.first = group.first
        self.lateness: float | None = None
        self._due: float | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(group)

    def __len__(self) -> int:
        return len(self._group)

    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        if self._due is None:
            self._cleanup.enter_context(short_pauses())
        if self._due is None or len(seeds) == len(self):
            result = self._group.step(actions, seeds)
            self._due, self.lateness = time.perf_counter() + self._period, None
            return result
        time.sleep(max(self._due - time.perf_counter(), 0))
        self.lateness = max(time.perf_counter() - self._due, 0)
        # Small delays do not add up, and lost time is not made good by a rush of steps.
        self._due += self._period + (self.lateness if self.lateness > self._period / 2 else 0)
        return self._group.step(actions, seeds)

    def info(self, member: int) -> Info:
        return self._group.info(member)

    def render(self) -> Array | None:
        return self._group.render()

    def goal_reward(self) -> Any:
        return self._group.goal_reward()

    def close(self) -> None:
        self._cleanup.close()


@contextlib.contextmanager
def short_pauses() -> Iterator[None]:
    """Shortens the two waits that Python imposes on every thread.

    A busy thread keeps the GIL for 5 ms, each time that another wants it back. And a full garbage
    collection walks all of TensorFlow's modules and graphs, unless they are frozen.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        if not gc.get_freeze_count():  # Or someone else decides when to thaw.
            undo.callback(gc.unfreeze)
        gc.freeze()
        yield
