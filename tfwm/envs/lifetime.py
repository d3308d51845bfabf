"""Ties a worker, and the processes that its simulator starts, to the parent's life. POSIX only."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG = 1


def end_with(parent: int, *, started_by_main_thread: bool) -> None:
    """Called by a worker that leads its own process group, so that it leaves nothing running."""
    atexit.register(lambda: kill_all(descendants(os.getpid())))
    threading.Thread(target=_end_when_orphaned, args=[parent], daemon=True).start()
    # Linux reports the end of the thread that started us, and only the main one lasts.
    if sys.platform == "linux" and started_by_main_thread:
        _set_alarm_when_orphaned()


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
    time.sleep(1)  # One that is not stuck is closing its environment.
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
