"""Reads the settings and logs of runs, finished or not, without their checkpoints."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.config.keys import Settings, text_keys
from tfwm.core.config.legacy import stored_settings
from tfwm.core.config.loading import defaults
from tfwm.core.config.values import Names, coerce
from tfwm.core.config.yaml_files import plain, read_mapping
from tfwm.core.errors import UsageError, suggest
from tfwm.core.files import check_version
from tfwm.core.rows import Array
from tfwm.experiments.atari_scores import reference_scores
from tfwm.run.metrics import read_metrics, series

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
        content = plain(read_mapping(file, text_keys())) if file.is_file() else {}
        if "format_version" not in content:
            return None
        check_version(content.pop("format_version"), file)
        presets, chosen = content.pop("configs", []), content.pop("chosen", [])
        return cls(path, _unstated() | dict(_dotted(content)), presets, chosen)

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    @property
    def tasks(self) -> Names:
        return coerce("task", self.settings["task"], Names)

    @property
    def subject(self) -> str:
        """What it is scored on: its tasks, or else its datasets."""
        return "+".join(self.tasks or coerce("dataset", self.settings["dataset"], Names))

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
        found = list(_runs_below(Path(folder).expanduser()))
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


def _runs_below(folder: Path) -> Iterator[Run]:
    for parent, children, _ in os.walk(folder):
        run = Run.read(Path(parent))
        children[:] = [] if run else sorted(name for name in children if name[0] != ".")
        if run:
            yield run


@functools.cache
def _unstated() -> Settings:
    return dict(_dotted(plain(defaults() | stored_settings({}, ""))))


def _dotted(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
