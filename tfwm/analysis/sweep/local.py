"""Trains a sweep's runs on this machine, several at a time."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from tfwm.analysis.sweep.trial import Trial
from tfwm.train.signals import stop_signals

_RUN_BYTES = 3 * 2**30  # What a run on pixels takes, with a small replay.

log = logging.getLogger("tfwm")


class Slot(NamedTuple):
    """One run's share of the machine."""

    cores: list[int]
    variables: dict[str, str]


def share_machine(jobs: int | None, runs: int) -> list[Slot]:
    """By default a slot for each GPU, or else for each core, as far as the memory goes."""
    can_pin = hasattr(os, "sched_getaffinity")
    cores, gpus = sorted(os.sched_getaffinity(0)) if can_pin else [], _gpus()
    room = max(1, psutil.virtual_memory().available // _RUN_BYTES)
    count = min(runs, jobs or min(room, len(gpus or cores) or os.cpu_count() or 1))

    def share(items: Sequence[object], index: int) -> slice:
        start = index * len(items) // count
        return slice(start, max(start + 1, (index + 1) * len(items) // count))

    # One GPU each: a run that saw several would mirror itself over them.
    return [
        Slot(
            cores[share(cores, index)],
            {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {},
        )
        for index in range(count)
    ]


def run_locally(trials: Sequence[Trial], jobs: int | None) -> int:
    """Returns the exit status. A run that fails stops no other."""
    free, waiting = share_machine(jobs, len(trials)), list(trials)
    running: dict[subprocess.Popen[bytes], tuple[Trial, Slot]] = {}
    elsewhere: set[Trial] = set()
    statuses: list[int] = []
    log.info("Training %d at a time. Each run writes its output to its train.log.", len(free))
    with _noting_signals() as received:
        try:
            while (waiting or running) and not received:
                for trial in list(waiting):
                    if not free:
                        break
                    if trial.is_busy():  # Such as one that is still saving, after a kill.
                        if trial not in elsewhere:
                            log.info("Waiting for %s, which another process has.", trial.path)
                        elsewhere.add(trial)
                        continue
                    waiting.remove(trial)
                    if not (trial in elsewhere and trial.is_finished()):
                        slot = free.pop(0)
                        running[trial.start(*slot)] = trial, slot
                        log.info("Started %s", trial.path)
                time.sleep(0.2)
                for process in [x for x in running if x.poll() is not None and not received]:
                    trial, slot = running.pop(process)
                    free.append(slot)
                    statuses.append(process.returncode)
                    _announce(trial, process.returncode, len(waiting) + len(running))
        finally:
            for process in running:
                process.terminate()
            for process in running:
                process.wait()
    if received:
        log.info("The runs have saved. The same command resumes.")
        return 128 + received[0]
    if failures := [status for status in statuses if status]:
        log.error("%d of %d runs failed. The same command retries.", len(failures), len(trials))
        return 2 if failures == [2] * len(trials) else 1
    return 0


def _announce(trial: Trial, status: int, left: int) -> None:
    if not status:
        log.info("Finished %s (%d left)", trial.path, left)
    else:
        cause = trial.last_words() if status > 0 else f"Ended by {signal.Signals(-status).name}."
        log.error("Failed %s (%d left): %s\n  See %s", trial.path, left, cause, trial.log)


def _gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        for number in stop_signals():
            previous = signal.signal(number, lambda number, _: received.append(number))
            undo.callback(signal.signal, number, previous)
        yield received
