"""Makes updates without waiting for them, so that the host can prepare the next."""

import collections
import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import tensorflow as tf

from tfwm.agents.assembly import Assembly, Draw
from tfwm.storage.metrics import Record

AHEAD = 8  # The most batches that wait on the device for their update.


class UpdateQueue:
    """Updates run in the order given, and their metrics stay on the device until `take`.

    Attributes:
        background: Whether a thread makes them. If not, only a device's own queue runs ahead.
    """

    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.background = assembly, False
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tfwm-updates")
        self._unread: collections.deque[Future[tf.Tensor]] = collections.deque()
        self._barrier: Future[None] | None = None

    def __len__(self) -> int:
        return len(self._unread)

    def put(self, draw: Draw) -> None:
        if self.background:  # The copy to the device happens here, while earlier updates run.
            draw = draw._replace(batches=tf.nest.map_structure(tf.identity, draw.batches))
        if len(self) >= AHEAD:
            self._unread[-AHEAD].result()
        self._unread.append(self._submit(self.assembly.start_update, draw))

    def put_barrier(self, function: Callable[[], None]) -> None:
        """Calls `function` after the updates so far, and before any later one."""
        self._barrier = self._submit(function)

    def pass_barrier(self) -> None:
        """Waits until that has happened."""
        if self._barrier:
            self._barrier.result()

    def take(self) -> list[Record]:
        """Waits for every update, and returns the metrics that have not been read."""
        records = [self.assembly.read_metrics(update.result()) for update in self._unread]
        self._unread.clear()
        return records

    def close(self) -> int:
        """Ends the thread after its present update. Returns how many were dropped or failed."""
        self._thread.shutdown(cancel_futures=True)
        made = [x for x in self._unread if not x.cancelled() and not x.exception()]
        dropped, self._unread = len(self) - len(made), collections.deque(made)
        return dropped

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self.background:
            return self._thread.submit(function, *arguments)
        if self._unread:
            self._unread[-1].result()
        self.pass_barrier()
        done: Future[Any] = Future()
        done.set_result(function(*arguments))
        return done
