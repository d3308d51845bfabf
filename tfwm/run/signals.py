"""Turns Ctrl-C and a scheduler's SIGTERM into a request to stop at the next safe point."""

import signal
import threading
from typing import Any

from tfwm.run.listeners import Listener


class StopSignals(Listener):
    """While entered, signals are only noted, except that a second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def wants_stop(self) -> bool:
        return self.received is not None

    def _note(self, number: int, _: object) -> None:
        self.received = number
        signal.signal(signal.SIGINT, self._previous[signal.SIGINT])
