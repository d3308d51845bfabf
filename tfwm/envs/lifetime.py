"""Lets environments close, and ties workers and what they start to the parent's life."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TextIO

import psutil

CLOSE_SECONDS = 45  # For a `close` that nobody is watching. A Slurm sweep gives a minute's notice.
_PR_SET_PDEATHSIG = 1

_is_closing = threading.Event()


class _TolerantStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def tolerant_output() -> Iterator[None]:
    """Keeps a `print` to a closed terminal or pipe from ending a `close` halfway."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _TolerantStream(stream) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


def end_with(parent: int, *, started_by_main_thread: bool) -> None:
    """Called by a worker that leads its own process group, so that it leaves nothing running."""
    atexit.register(lambda: kill_all(descendants(os.getpid())))
    threading.Thread(target=_end_when_orphaned, args=[parent], daemon=True).start()
    # Linux reports the end of the thread that started us, and only the main one lasts.
    if sys.platform == "linux" and started_by_main_thread:
        _set_alarm_when_orphaned()


def begin_closing() -> None:
    """Called by a worker, which from now on has `CLOSE_SECONDS` whatever becomes of its parent."""
    _is_closing.set()
    for number in (signal.SIGUSR1, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    signal.alarm(CLOSE_SECONDS + 5)


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # It may be empty by now.
        os.killpg(leader, signal.SIGKILL)


def _end_when_orphaned(parent: int) -> NoReturn:
    """Ends a worker that is stuck in its simulator, where it cannot see the parent hang up."""
    while os.getppid() == parent:
        time.sleep(0.5)
    if not _is_closing.wait(1):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
    if _is_closing.wait(1):
        time.sleep(CLOSE_SECONDS)
    kill_all(descendants(os.getpid()))
    kill_group(os.getpid())
    os._exit(1)


def _set_alarm_when_orphaned() -> None:
    """Ends a worker whose simulator is stuck with the GIL, where no Python thread can run.

    The parent's death sends SIGQUIT, whose handler is C's `alarm`. A handler is given the
    signal's number, which is 3, so a fatal SIGALRM follows three seconds later.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGQUIT, libc.alarm)
    libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGQUIT))
