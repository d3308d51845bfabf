"""Submits a sweep's runs to Slurm, as a job array that requeues itself at the time limit."""

import getpass
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfwm.analysis.sweep.trial import Trial
from tfwm.core.errors import RunError, UsageError, import_extra
from tfwm.core.files import atomic_write

DEFAULT_TIME = "4:00:00"
_WARNING_SECONDS = 120  # Before the time limit, for the run to save in.
_FEWEST_MINUTES = 5  # Slurm may warn a minute early, and a run takes up to one to start.
_MOST_REQUEUES = 100
_JOB_FILE = "slurm_job"

log = logging.getLogger("tfwm")


class Job:
    """What submitit calls on the node. The run has its own process, which SIGTERM makes save."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        self._process = process = self.trial.start()
        # `wait` would hold a lock that `checkpoint` needs, since that runs in a signal handler.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        if process.wait():
            raise RunError(f"{self.trial.last_words()} See {self.trial.log}")

    def checkpoint(self) -> Any:
        """Called shortly before the time limit. Returns what to run once requeued."""
        from submitit.helpers import DelayedSubmission

        if self._process:
            self._process.terminate()
            self._process.wait()
        return DelayedSubmission(Job(self.trial))


class Cluster:
    """`options` are sbatch's, without their dashes. Making one writes nothing."""

    def __init__(self, options: Mapping[str, str | bool]) -> None:
        self._options = {key.replace("-", "_"): value for key, value in options.items()}
        self._minutes = read_minutes(str(self._options.pop("time", DEFAULT_TIME)))
        self._submitit = import_extra("submitit", "slurm", "--slurm")
        if not shutil.which("sbatch"):
            raise UsageError("--slurm needs Slurm's sbatch. Run this on the cluster's login node.")

    def submit(self, trials: Sequence[Trial], folder: Path, jobs: int | None) -> int:
        """Submits those that are not in the queue, and returns the exit status."""
        queue = _queue()
        wanted = [trial for trial in trials if _job_of(trial) not in queue]
        if len(wanted) < len(trials):
            log.info("%d are already in Slurm's queue.", len(trials) - len(wanted))
        if not wanted:
            return 0
        python = shlex.join([sys.executable, "-P"])  # Nothing is imported from the working folder.
        executor = self._submitit.SlurmExecutor(folder / ".slurm", _MOST_REQUEUES, python=python)
        cpus = self._options.get("cpus_per_task")
        executor.update_parameters(
            job_name="tfwm",
            time=self._minutes,
            signal_delay_s=_WARNING_SECONDS,
            array_parallelism=jobs or len(wanted),
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={cpus}"] if cpus else [],  # Slurm 22.05 forgets it.
            additional_parameters={"requeue": True, **self._options},
        )
        try:
            submitted = executor.submit_array([Job(trial) for trial in wanted])
        except self._submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the jobs; check --slurm. {error}".strip()) from None
        for trial, job in zip(wanted, submitted, strict=True):
            again = f" again, after job {last}," if (last := _job_of(trial)) else ""
            with atomic_write(trial.path / _JOB_FILE) as file:
                file.write(job.job_id.encode())
            log.info("Submitted %s%s as job %s", trial.path, again, job.job_id)
        log.info("The same command says how far they are, and submits again any that failed.")
        return 0


def read_minutes(time: str) -> int:
    """Any of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not found:
        raise UsageError(f"--slurm has time={time}. Give minutes, or a time such as 12:00:00.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(found[1] or 0) + sum(map(math.prod, zip(parts, units, strict=False)))
    if seconds < 60 * _FEWEST_MINUTES:
        raise UsageError(
            f"--slurm has time={time}, which leaves a run no time to start and save. "
            f"Give {_FEWEST_MINUTES} minutes or more."
        )
    return math.ceil(seconds / 60)


def _queue() -> set[str]:
    """The user's jobs that are waiting or running."""
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise RunError(f"Could not read Slurm's queue. {answer.stderr.strip()}")
    return set(answer.stdout.split())


def _job_of(trial: Trial) -> str:
    file = trial.path / _JOB_FILE
    return file.read_text() if file.exists() else ""
