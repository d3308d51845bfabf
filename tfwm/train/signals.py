"""Turns the signals that would end the process into a stop that closes and saves. No TensorFlow.

What a signal does depends on the section of code that the main thread is in:

    stoppable          it raises KeyboardInterrupt at once
    deferred           it is noted, for the training loop to stop where it can save
    environment_call   it is noted, and a call that hangs is interrupted
    close              it is noted, and only a very long `close` is interrupted
    saving             it is noted
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfwm.envs.lifetime import CLOSE_SECONDS, tolerant_output

CALL_SECONDS = 3.0  # How long a step or a reset may go on after a signal.
HURRIED_CLOSE_SECONDS = 10.0  # How long `close` may go on after a second Ctrl-C.
_HURRIED_SECONDS = 1.0  # Likewise for an update or a callback.

_ABANDONED = {
    "call": "The environment does not answer, so it is interrupted.",
    "closing": "The environment's close() is abandoned, so the plant MAY NOT BE SAFE. Check it.",
}

log = logging.getLogger("tfwm")


@dataclasses.dataclass
class _Section:
    kind: str
    since: float = dataclasses.field(default_factory=time.monotonic)
    is_overdue: bool = False
    was_interrupted: bool = False


class _Guard:
    """Handles signals in the main thread, and watches from another that the main one gets on."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.section = _Section("stoppable")
        self.last_resorts: list[Callable[[], None]] = []
        self.original = {number: signal.getsignal(number) for number in stop_signals()}
        self._heard: list[int] = []  # By the watching thread.
        self._heard_at, self._own_signals = 0.0, 0

    def handle(self, number: int, _: object) -> None:
        is_first, section = self.received is None, self.section
        self.received = self.received or number
        if section.is_overdue or (is_first and section.kind == "stoppable"):
            section.is_overdue = False
            raise KeyboardInterrupt

    def watch(self, reader: socket.socket) -> None:
        """Python writes each signal's number to `reader` at once, even while no handler can run."""
        while True:
            reader.settimeout(0.1 if self._heard else None)
            with contextlib.suppress(TimeoutError):
                if not (byte := reader.recv(1)):
                    return
                self._hear(byte[0])
            section = self.section
            if time.monotonic() - max(section.since, self._heard_at) > self._patience(section):
                self._interrupt(section)

    def _hear(self, number: int) -> None:
        if number == signal.SIGTERM and self._own_signals:
            self._own_signals -= 1
        elif number in self.original:
            was_hurried = self._is_hurried
            self._heard.append(number)
            if len(self._heard) == 1:
                self._heard_at = time.monotonic()
                log.warning("Stopping on %s: closing and saving.", signal.Signals(number).name)
            elif self._is_hurried and not was_hurried:
                self._heard_at = time.monotonic()
                log.warning(
                    "Hurrying: the steps are still saved, and close() gets %.0f more seconds.",
                    HURRIED_CLOSE_SECONDS,
                )

    @property
    def _is_hurried(self) -> bool:
        return signal.SIGINT in self._heard[1:]

    @property
    def _must_end(self) -> bool:
        """After a single Ctrl-C, someone is there to decide how long to wait."""
        return self._heard != [signal.SIGINT]

    def _patience(self, section: _Section) -> float:
        if not self._heard or section.kind == "saving":
            return math.inf
        is_deaf = section.kind == "stoppable" and not self.received  # It is in native code.
        if section.kind == "call" or section.was_interrupted or is_deaf:
            return CALL_SECONDS
        if self._is_hurried:
            return HURRIED_CLOSE_SECONDS if section.kind == "closing" else _HURRIED_SECONDS
        return CLOSE_SECONDS if section.kind == "closing" and self._must_end else math.inf

    def _interrupt(self, section: _Section) -> None:
        # Ctrl-C alone never ends a process, such as a notebook's, that is only busy compiling.
        is_fatal = section.kind == "stoppable" and set(self._heard) != {signal.SIGINT}
        if section.was_interrupted and self._must_end and (is_fatal or section.kind in _ABANDONED):
            self._end_process()
        if section.kind in _ABANDONED and not section.was_interrupted:
            log.warning(_ABANDONED[section.kind])
        section.since, section.is_overdue, section.was_interrupted = time.monotonic(), True, True
        self._own_signals += 1
        if hasattr(signal, "pthread_kill"):  # Only that wakes a thread from a system call.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    def _end_process(self) -> None:
        """Native code never lets Python raise, so other threads do what the main one would."""
        threads = [threading.Thread(target=function) for function in self.last_resorts]
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        log.warning("A call never returned, so the process ends. Check that any plant is safe.")
        os._exit(128 + self._heard[0])


_guard: _Guard | None = None


def stop_signals() -> list[int]:
    """Those that ask a process to end. SIGHUP does not under nohup, which ignores it."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
    numbers = {name: getattr(signal, name) for name in names if hasattr(signal, name)}
    if "SIGHUP" in numbers and signal.getsignal(numbers["SIGHUP"]) == signal.SIG_IGN:
        del numbers["SIGHUP"]
    return list(numbers.values())


def received() -> int | None:
    """The first signal that has asked for a stop."""
    return _guard.received if _guard else None


@contextlib.contextmanager
def stoppable(*, resend: bool = True) -> Iterator[None]:
    """Handles the signals, if this is the main thread. It may be nested.

    Args:
        resend: Whether a signal takes its usual course once the outermost block is left.
    """
    global _guard
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if _guard:
        with _handling(_guard), _section("stoppable"):
            yield
        return
    guard, raised = _Guard(), False
    try:
        with _watching(guard), _handling(guard):
            _guard = guard
            yield
    except KeyboardInterrupt:
        raised = signal.getsignal(guard.received or signal.SIGINT) is signal.default_int_handler
        raise
    finally:
        _guard = None
        if guard.received and resend and not raised:
            signal.raise_signal(guard.received)


@contextlib.contextmanager
def environment_call() -> Iterator[None]:
    """Marks a call that may never return, and that can be abandoned without harm."""
    with _section("call") as outer:
        yield
    if outer == "stoppable" and received():
        raise KeyboardInterrupt


def close(function: Callable[[], None]) -> None:
    """Calls a `function` that closes an environment."""
    with _section("closing"), tolerant_output():
        function()


@contextlib.contextmanager
def last_resort(function: Callable[[], None]) -> Iterator[None]:
    """Has another thread call `function` if the process must end while an environment hangs."""
    functions = _guard.last_resorts if _guard else []
    functions.append(function)
    try:
        yield
    finally:
        functions.remove(function)


@contextlib.contextmanager
def _section(kind: str) -> Iterator[str | None]:
    """Yields the kind of the enclosing one."""
    if not (guard := _guard) or threading.current_thread() is not threading.main_thread():
        yield None
        return
    outer, guard.section = guard.section.kind, _Section(kind)
    try:
        yield outer
    finally:
        guard.section = _Section(outer)


deferred = functools.partial(_section, "deferred")
saving = functools.partial(_section, "saving")


@contextlib.contextmanager
def _handling(guard: _Guard) -> Iterator[None]:
    previous = {number: signal.signal(number, guard.handle) for number in guard.original}
    try:
        yield
    finally:
        _set_handlers(previous)


@contextlib.contextmanager
def _watching(guard: _Guard) -> Iterator[None]:
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        watcher = threading.Thread(target=guard.watch, args=(reader,), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            writer.shutdown(socket.SHUT_WR)
            watcher.join()


def _set_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        # None stands for a handler that native code set, which Python cannot put back.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _release_child() -> None:
    """A process that a simulator forks must neither ignore its signals nor report them to us."""
    global _guard
    if _guard:
        _set_handlers(_guard.original)
        signal.set_wakeup_fd(-1)
        _guard = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_child)
