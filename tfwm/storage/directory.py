"""The files of one run, and the workers that share them, each under a lock. No TensorFlow."""

import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import filelock

from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write, writing
from tfwm.replay.buffer import Replay
from tfwm.replay.chunks import list_chunks
from tfwm.replay.store import ReplayStore
from tfwm.storage.checkpoints import (
    BEST,
    Checkpoint,
    DamagedCheckpointError,
    Progress,
    checkpoint_path,
    list_checkpoints,
)
from tfwm.storage.metrics import METRICS, MetricsWriter, read_metrics
from tfwm.storage.settings import write_settings

KEPT_CHECKPOINTS = 3

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Worker:
    """This process's place in a multi-worker job."""

    index: int = 0
    count: int = 1

    @property
    def is_chief(self) -> bool:
        return self.index == 0


def find_worker(config: Config) -> Worker:
    if config.strategy != "multi_worker":
        return Worker()
    try:
        job = json.loads(os.environ["TF_CONFIG"])
        chiefs, workers = (len(job["cluster"].get(role, [])) for role in ("chief", "worker"))
        index = int(job["task"]["index"]) + (chiefs if job["task"]["type"] == "worker" else 0)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"strategy is multi_worker, but TF_CONFIG is missing or malformed ({error!r}). Set it "
            'like {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", '
            '"index": 0}}.'
        ) from None
    if not 0 <= index < chiefs + workers:
        raise UsageError(f"TF_CONFIG names worker {index} of a cluster of {chiefs + workers}.")
    return Worker(index, chiefs + workers)


def require_usable(path: Path) -> None:
    """Refuses a path that is a file, or a folder whose files a new run would overwrite."""
    if path.exists() and not path.is_dir():
        raise UsageError(f"logdir is {path}, which is a file. Choose a folder.")
    names = ("episodes", "checkpoints", "metrics.jsonl", "agent.npz")
    taken = [name for name in names if (path / name).exists()]
    if taken and ("agent.npz" in taken or not (path / "config.yaml").exists()):
        raise UsageError(f"{path} holds {taken[-1]} but no run to resume. Choose another logdir.")
    if (path / BEST).exists() and not list_checkpoints(path):
        raise UsageError(
            f"{path} has only its best checkpoint left, which a new start would overwrite. Go on "
            f"from it in another logdir, with --init_from {path}."
        )


class RunDirectory:
    """Every worker keeps its own replay here. Only the chief writes anything else."""

    def __init__(self, path: Path, worker: Worker) -> None:
        self.path, self.worker = path, worker
        self.stores: list[ReplayStore] = []
        self.metrics: MetricsWriter | None = None
        self.saved: tuple[int, int] | None = None  # The step and updates of our last checkpoint.
        self._lock = filelock.FileLock(path / f".worker-{worker.index}.lock", blocking=False)

    def __enter__(self) -> "RunDirectory":
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise UsageError(
                    f"Another process is training in {self.path}. Stop it, or use another logdir."
                ) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def begin(
        self,
        config: Config,
        presets: Sequence[str],
        chosen: Iterable[str],
        progress: Progress,
    ) -> None:
        """Stores the config, and forgets what was logged after `progress`."""
        if not self.worker.is_chief:
            return
        write_settings(self.path, config, presets, chosen)
        if not list_checkpoints(self.path) and read_metrics(self.path):
            aside = self.path / time.strftime("metrics-%Y%m%d-%H%M%S.jsonl")
            log.warning("The run has no checkpoint and starts again. Its log moves to %s.", aside)
            (self.path / METRICS).rename(aside)
        self.metrics = MetricsWriter(self.path, progress.step)
        # The best may be newer than the checkpoint that the run goes on from.
        with contextlib.suppress(DamagedCheckpointError):
            best = Checkpoint.read(self.path / BEST).progress.best_return
            known = [score for score in (best, progress.best_return) if score is not None]
            progress.best_return = max(known, default=None)
        for path in list_checkpoints(self.path):
            if path > checkpoint_path(self.path, progress):  # Only damaged ones are newer.
                path.rename(path.with_suffix(".damaged"))
        for path in self.path.glob("checkpoints/.*.partial"):
            path.unlink()

    def keep_replays(self, replays: Sequence[Replay], position: int, *, prunes: bool) -> None:
        """Stores the steps of `replays` from now on. Empty ones are first filled from the disk."""
        self.stores = []
        aside = self.path / time.strftime("episodes-%Y%m%d-%H%M%S")
        for index, replay in enumerate(replays):
            folder = self.path / "episodes" / (f"task-{index}" if len(replays) > 1 else "")
            folder /= f"worker-{self.worker.index}" if self.worker.index else ""
            if not list_checkpoints(self.path):
                _move_chunks(folder, aside / folder.relative_to(self.path / "episodes"))
            store = ReplayStore(folder, replay, prunes=prunes)
            if len(replay):  # Collected elsewhere, so it goes after whatever is here.
                store.position = max((chunk.stop for chunk in list_chunks(folder)), default=0)
            else:
                store.restore(position)
            self.stores.append(store)

    def flush_replays(self, position: int) -> int:
        """Returns the position that they all reach. With none open, it stays `position`."""
        return max([store.flush() for store in self.stores], default=position)

    def save(self, checkpoint: Checkpoint, *, best: bool) -> None:
        if best:
            checkpoint.write(self.path / BEST)
        checkpoint.write(checkpoint_path(self.path, checkpoint.progress))
        for path in list_checkpoints(self.path)[:-KEPT_CHECKPOINTS]:
            path.unlink()

    def write_gif(self, name: str, step: int, gif: bytes) -> None:
        with atomic_write(self.path / "videos" / f"{name}-{step:09d}.gif") as file:
            file.write(gif)
        if self.metrics:
            self.metrics.write_gif(name, step, gif)


def _move_chunks(source: Path, target: Path) -> None:
    """Keeps the episodes of a run that has no checkpoint left, and so starts again."""
    if chunks := list_chunks(source):
        log.warning("The run has no checkpoint and starts again. Its episodes move to %s.", target)
        target.mkdir(parents=True, exist_ok=True)
        for chunk in chunks:
            chunk.path.rename(target / chunk.path.name)
