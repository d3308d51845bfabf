"""Reads the settings and logs of runs, finished or not. No TensorFlow."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.analysis.atari_scores import reference_scores
from tfwm.config.imports import CODE_KEYS
from tfwm.config.keys import Settings
from tfwm.config.loading import defaults
from tfwm.config.stored import read_run_config
from tfwm.config.values import Names, coerce
from tfwm.config.yaml_files import plain
from tfwm.core.errors import UsageError, suggest
from tfwm.core.rows import Array
from tfwm.storage.checkpoints import read_latest
from tfwm.storage.metrics import read_metrics, series
from tfwm.storage.provenance import Provenance

SCORES = ("eval_return", "train_return", "held_out_error")
RETURNS = SCORES[:2]


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A run directory.

    Attributes:
        settings: By dotted key, down into mappings such as `task_args`. They are not checked, so
            that a run whose agent cannot be built here can still be looked at.
        chosen: The keys that its user set.
    """

    path: Path
    settings: Settings
    presets: list[str]
    chosen: list[str]

    @classmethod
    def read(cls, path: Path) -> "Run | None":
        file = path / "config.yaml"
        if not (stored := file.is_file() and read_run_config(file)):
            return None
        return cls(path, _unstated() | dict(_dotted(stored.values)), stored.presets, stored.chosen)

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    @property
    def tasks(self) -> Names:
        return coerce("task", self.settings["task"], Names)

    @functools.cached_property
    def subject(self) -> str:
        """What it is scored on: its tasks, or else its datasets."""
        names, provenance = self._learned_from
        datasets = coerce("dataset", self.settings["dataset"], Names)
        return "+".join(self.tasks or provenance.environments or datasets or names) or str(
            self.path
        )

    @property
    def provenance(self) -> Provenance:
        """Empty for a run in a built-in task, and for one without a checkpoint."""
        return self._learned_from[1]

    @functools.cached_property
    def versions(self) -> dict[str, Any]:
        """The digests of its code and its data, where they are known."""
        provenance, callbacks = self.provenance, self.settings["callbacks"]
        code = {name: entry[1] for name, entry in provenance.code.items() if name not in callbacks}
        return code | ({"its data": provenance.data} if provenance.data else {})

    @functools.cached_property
    def _learned_from(self) -> tuple[list[str], Provenance]:
        """The names of its tasks, and their provenance. Checkpoints are read only if need be."""
        names_code = any(":" in str(self.settings.get(key)) for key in CODE_KEYS)
        with contextlib.suppress(UsageError):  # A damaged run still has a log.
            is_needed = names_code or self.settings["dataset"] or not self.tasks
            if is_needed and (latest := read_latest(self.path)):
                marks = [latest.provenance.data, [task.spaces.to_json() for task in latest.tasks]]
                mark = hashlib.sha256(repr(marks).encode()).hexdigest()[:6]
                return [f"{task.name} ({mark})" for task in latest.tasks], latest.provenance
        return [], Provenance()

    @property
    def atari_scores(self) -> tuple[float, float] | None:
        """Those of random and human play, if its returns are an Atari game's score."""
        return None if self.settings["reward"] else reference_scores(self.subject)

    def curve(self, x: str, y: str, *, normalize: bool = False) -> Array:
        """[2, T]. With `normalize`, 0 is random play and 1 is human."""
        points = series(self.records, x, y)
        if normalize and (scores := self.atari_scores):
            points[1] = (points[1] - scores[0]) / (scores[1] - scores[0])
        return points

    def was_chosen(self, key: str) -> bool:
        return key in self.chosen or key.partition(".")[0] in self.chosen


def find_runs(folders: Sequence[str]) -> list[Run]:
    """The runs that are `folders` or lie below them, each once."""
    runs: dict[Path, Run] = {}
    for folder in folders:
        found = list(_runs_below(Path(folder).expanduser(), set()))
        if not found:
            raise UsageError(f"{folder} is not a run directory, and holds none.")
        runs |= {run.path.resolve(): run for run in found}
    return list(runs.values())


def choose_metric(runs: Sequence[Run], name: str | None, points: int = 1) -> str:
    """`name`, or else the first kind of score of which some run has `points`."""
    known = {key for run in runs for record in run.records for key in record}
    if not (candidates := [key for key in ([name] if name else SCORES) if key in known]):
        advice = suggest(name, known) if name and known else "Wait for an episode to end."
        where = f"{runs[0].path} has not" if len(runs) == 1 else "None of the runs has"
        raise UsageError(f"{where} logged {name or 'a return'}. {advice}")

    def is_logged(key: str) -> bool:
        return any(run.curve("step", key).shape[1] >= points for run in runs)

    # A run that has yet to be evaluated must not turn a comparison over to training returns.
    return next((key for key in candidates if is_logged(key)), candidates[0])


def align(curves: Sequence[Array]) -> tuple[Array, Array]:
    """Curves [2, T] on the first one's points [P] that all span, and their values [runs, P]."""
    start, end = max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves)
    steps = np.unique(np.clip(curves[0][0], start, end))
    return steps, np.array([np.interp(steps, *curve) for curve in curves])


def is_argument(key: str) -> bool:
    """Whether a dotted key lies within `task_args` or its like, whose values may be secret."""
    return "_args." in key


def _runs_below(folder: Path, seen: set[Path]) -> Iterator[Run]:
    """Follows links, but enters no folder twice."""
    if not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)) or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if run := Run.read(folder):
        yield run
    else:
        for child in sorted(folder.glob("[!.]*")):
            yield from _runs_below(child, seen)


@functools.cache
def _unstated() -> Settings:
    return dict(_dotted(plain(defaults())))


def _dotted(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
