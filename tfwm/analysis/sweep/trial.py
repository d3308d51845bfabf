"""One run of a sweep, and the process that trains it."""

import contextlib
import ctypes
import dataclasses
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from tfwm.core.errors import UsageError
from tfwm.core.files import writing
from tfwm.storage.directory import RunDirectory, Worker
from tfwm.storage.resuming import StoredRun

_PR_SET_PDEATHSIG = 1


def stored_run(path: Path) -> StoredRun | None:
    with contextlib.suppress(UsageError):  # A damaged run fails alone, when it is started.
        return StoredRun.read(path)
    return None


@dataclasses.dataclass(frozen=True)
class Trial:
    """`words` are the arguments of `tfwm train`; `frames` and `updates` are its budgets."""

    path: Path
    words: tuple[str, ...]
    frames: int
    updates: int

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def command(self) -> str:
        return shlex.join(["tfwm", "train", *self.words])

    def is_finished(self) -> bool:
        if not (run := stored_run(self.path)):
            return False
        progress = run.checkpoint.progress
        spent = progress.frames >= self.frames and progress.offline_updates >= self.updates
        return spent and progress.evaluated >= progress.step

    def is_busy(self) -> bool:
        """Whether some process is training it."""
        try:
            with RunDirectory(self.path, Worker()):
                return False
        except UsageError:
            return True

    def start(
        self, cores: Collection[int] = (), variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        """Trains in a new process, which saves and ends if this one is killed."""
        parent = os.getpid()

        def prepare() -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The sweep's handler would swallow it.
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            if os.getppid() != parent:  # It was killed before that took effect.
                os._exit(128 + signal.SIGTERM)
            # Slurm's warning of the time limit goes to every process, and is for the parent.
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            if cores:
                os.sched_setaffinity(0, cores)

        with writing(self.log):
            self.path.mkdir(parents=True, exist_ok=True)
            with self.log.open("a", encoding="utf-8", errors="replace") as output:
                print(f"$ {self.command}", file=output, flush=True)
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", "tfwm", "train", *self.words],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **(variables or {})},
                    preexec_fn=prepare if os.name == "posix" else None,
                )

    def last_words(self) -> str:
        """The end of its log, which says why it failed."""
        return self.log.read_text("utf-8", "replace").strip().splitlines()[-1]
