"""A checkpoint is one .npz file: every variable by name, and a JSON header. No TensorFlow."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Literal

import numpy as np

from tfwm.config.keys import to_config
from tfwm.config.schema import Config
from tfwm.config.stored import storable, stored_settings
from tfwm.core.archives import read_archive
from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write
from tfwm.core.migrations import FORMAT_VERSION, upgrade_header, upgrade_weights
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.core.tasks import Task
from tfwm.storage.provenance import Provenance

SAVED_AGENT = "agent.npz"
BEST = "checkpoints/best.npz"

log = logging.getLogger("tfwm")


class DamagedCheckpointError(UsageError):
    pass


@dataclasses.dataclass
class Progress:
    """The counters that a checkpoint stores. Every random draw of a run follows from them.

    Attributes:
        frames: Simulator steps, action repeat included, over all environments and workers.
        decisions: Actions taken, likewise.
        rounds: Steps of the collector, in each of which every environment adds one row.
        earning: The decisions made since learning began. They are what earns updates.
        updates: All updates, including `offline_updates`.
        evaluated: The step of the last evaluation.
        epochs: The evaluation periods that have ended, which Keras's callbacks count.
        converged: Whether `updates: auto` has ended the updates on the dataset.
        replay_position: How much of the replay on disk belongs to this state.
    """

    frames: int = 0
    decisions: int = 0
    rounds: int = 0
    earning: int = 0
    updates: int = 0
    offline_updates: int = 0
    seconds: float = 0.0
    evaluated: int = 0
    best_return: float | None = None
    replay_position: int = 0
    epochs: int = 0
    converged: bool = False

    @property
    def step(self) -> int:
        """The axis of logs and evaluations: frames, after any updates on a dataset."""
        return self.offline_updates + self.frames


@dataclasses.dataclass
class Checkpoint:
    """`starts` holds a few real first observations [N, ...], for `Agent.as_env` to begin at."""

    config: Config
    tasks: tuple[Task, ...]
    progress: Progress
    weights: dict[str, Array]
    starts: Rows
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

    def write(self, path: Path) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "config": storable(self.config),
            "tasks": [{"name": name, "spaces": spaces.to_json()} for name, spaces in self.tasks],
            "progress": dataclasses.asdict(self.progress),
            "provenance": dataclasses.asdict(self.provenance),
        }
        arrays = {f"weights/{name}": value for name, value in self.weights.items()}
        arrays |= {f"starts/{name}": value for name, value in self.starts.items()}
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            arrays = read_archive(path)
            header = upgrade_header(json.loads(str(arrays["header"])), path)
            config = to_config(stored_settings(header["config"], str(path)))
            tasks = tuple(Task(t["name"], Spaces.from_json(t["spaces"])) for t in header["tasks"])
            progress = Progress(**header["progress"])
            provenance = Provenance(**header["provenance"])
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged ({error}).") from error
        weights, starts = (
            {key.removeprefix(group): x for key, x in arrays.items() if key.startswith(group)}
            for group in ("weights/", "starts/")
        )
        weights = upgrade_weights(weights, header["format_version"], path, header["tasks"])
        return cls(config, tasks, progress, weights, starts, provenance)


def save_agent(folder: Path, checkpoint: Checkpoint) -> None:
    if folder.is_file() or list_checkpoints(folder) or (folder / BEST).exists():
        kind = "a file" if folder.is_file() else "a run directory"
        raise UsageError(f"{folder} is {kind}. Save the agent in a folder of its own.")
    checkpoint.write(folder / SAVED_AGENT)


def checkpoint_path(run: Path, progress: Progress) -> Path:
    # The updates tell apart checkpoints from one burst, during which the step stands still.
    return run / "checkpoints" / f"step-{progress.step:012d}-{progress.updates:012d}.npz"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / "checkpoints").glob("step-*.npz"))


def read_latest(run: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole, or None if the run has saved none."""
    paths = list_checkpoints(run)
    for path in reversed(paths):
        try:
            return Checkpoint.read(path)
        except DamagedCheckpointError as error:
            if path == paths[0]:
                raise UsageError(f"{error} No other is whole; restore one from a copy.") from None
            log.warning("%s Falling back to the one before.", error)
    return None


def read_agent(
    source: str | os.PathLike[str], which: Literal["latest", "best"] = "latest"
) -> Checkpoint:
    """From a saved agent, a run directory or one of its checkpoint files."""
    path = Path(source).expanduser()
    if which not in ("latest", "best"):
        raise UsageError(f"checkpoint is '{which}'; choose latest or best.")
    if path.is_file() and path.suffix == ".npz":
        return Checkpoint.read(path)
    if (path / SAVED_AGENT).exists():
        return Checkpoint.read(path / SAVED_AGENT)
    has_best = (path / BEST).exists()
    if not has_best and not list_checkpoints(path):
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}. Give a run directory or a saved agent.")
    if which == "best" and not has_best:
        raise UsageError(f"{path} was never evaluated, so it has no best checkpoint. Use latest.")
    if which == "latest":
        if checkpoint := read_latest(path):
            return checkpoint
        log.warning("%s has only its best checkpoint left, so that is used.", path)
    return Checkpoint.read(path / BEST)
