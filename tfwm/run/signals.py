"""Turns Ctrl-C and a scheduler's SIGTERM into a stop at which everything is saved."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfwm.run.listeners import Listener

PATIENCE = 3.0  # Seconds that an environment's call may go on after a signal.
_NUMBERS = (signal.SIGINT, signal.SIGTERM)

_calls: dict[int, float] = {}  # When each thread that is inside an environment went in.

log = logging.getLogger("tfwm")


class Stop(BaseException):
    """Leaves the loop at a point where everything is consistent and can be saved."""


@contextlib.contextmanager
def environment_call() -> Iterator[None]:
    """Marks a call that may never return, and that can be abandoned without harm."""
    _calls[threading.get_ident()] = time.monotonic()
    try:
        yield
    finally:
        del _calls[threading.get_ident()]


class StopSignals(Listener):
    """While entered, signals are only noted, except that a second Ctrl-C stops at once.

    An environment that hangs is left by raising `Stop` in it. Native code never lets Python do
    that, so after SIGTERM a thread calls `save` and ends the process.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self.received: int | None = None
        self._save, self._thread = save, threading.get_ident()
        self._previous: dict[int, Any] = {}
        self._abandons, self._left = False, threading.Event()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in _NUMBERS:
            self._previous[number] = signal.signal(number, self._note)
            self._undo.callback(signal.signal, number, self._previous[number])
        # Python writes each signal's number here at once, even while no handler can run.
        reader, writer = socket.socketpair()
        self._undo.enter_context(writer).setblocking(False)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        threading.Thread(target=self._watch, args=(reader,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._undo.close()

    def wants_stop(self) -> bool:
        return self.received is not None

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number
        signal.signal(signal.SIGINT, self._previous[signal.SIGINT])
        if self._abandons and self._thread in _calls:
            raise Stop

    def _watch(self, reader: socket.socket) -> None:
        with reader:
            while (byte := reader.recv(1)) and byte[0] not in _NUMBERS:
                pass
        if not (byte and hasattr(signal, "pthread_kill") and self._hangs()):
            return
        log.warning("The environment does not answer, so the run stops without it.")
        self._abandons = True
        signal.pthread_kill(self._thread, signal.SIGTERM)
        if byte[0] == signal.SIGTERM and self._hangs():
            try:
                self._save()
            finally:
                os._exit(128 + signal.SIGTERM)

    def _hangs(self) -> bool:
        """Waits until one call has lasted `PATIENCE` from now on, or else until training ends."""
        start = time.monotonic()
        while not self._left.wait(0.1):
            now = time.monotonic()
            if now - max(start, _calls.get(self._thread, now)) > PATIENCE:
                return True
        return False
