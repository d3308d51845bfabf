"""`tfwm plot`: learning curves, with runs that differ only in their seed drawn as one band."""

import collections
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.config.yaml_files import plain
from tfwm.core.errors import UsageError, choose, import_extra, suggest
from tfwm.core.files import atomic_write
from tfwm.core.rows import Array
from tfwm.run.metrics import read_metrics
from tfwm.run.settings import LOGGING, read_settings

_AXES = {name: (name, 1) for name in ("step", "frames", "updates")} | {"minutes": ("seconds", 60)}
_DEFAULT_KEYS = ("eval_return", "train_return", "held_out_error")
_SAME_CURVE = (*LOGGING, "seed", "steps", "jit", "strategy")
_MOST_KEYS = 5  # In a label.

log = logging.getLogger("tfwm")


def plot(runs: Sequence[str], out: str, x: str, y: str | None) -> int:
    x, path = choose(x, _AXES, "value of --x"), Path(out).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UsageError(f"--out is {out}; end it in .png, .svg, .pdf or .jpg.")
    groups = group_runs([Path(run).expanduser() for run in runs])
    logs = {run: read_metrics(run) for members in groups.values() for run in members}
    y = y or next((key for key in _DEFAULT_KEYS if _all_have(logs, key, 2)), "eval_return")

    figure = import_extra("matplotlib.figure", "plot", "tfwm plot").Figure((7, 4.2), layout="tight")
    axes, lines = figure.add_subplot(), []
    for members in groups.values():
        steps, values = align([_curve(run, logs[run], x, y) for run in members])
        lines += axes.plot(steps, values.mean(0), marker="." if len(steps) < 30 else None)
        axes.fill_between(
            steps, values.min(0), values.max(0), color=lines[-1].get_color(), alpha=0.2
        )
    # Names are users' text, so they must not be read as mathtext.
    for text in axes.legend(lines, list(groups)).get_texts():
        text.set_parse_math(False)
    axes.set_xlabel(x)
    axes.set_ylabel(y.replace("_", " "), parse_math=False)
    axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
    log.info("Wrote %s", path)
    return 0


def group_runs(runs: Sequence[Path]) -> dict[str, list[Path]]:
    """Runs that differ only in their seed, under a label that tells them from the others."""
    groups, titles, settings = collections.defaultdict(list), {}, {}
    for run in runs:
        if (stored := read_settings(run)) is None:
            raise UsageError(f"{run} is not a run directory: it has no config.yaml.")
        own = stored.settings
        # A dataset's budget also sets how the rates decay.
        ignored = (*_SAME_CURVE, *(() if own["dataset"] else ("updates",)))
        own = {name: plain(value) for name, value in own.items() if name not in ignored}
        groups[key := repr(own)].append(run)
        titles[key], settings[key] = (
            " ".join([*(own["task"] or own["dataset"]), *stored.presets]),
            own,
        )
    labelled = {}
    for key, members in groups.items():
        own, rivals = settings[key], [settings[k] for k in groups if titles[k] == titles[key]]
        differing = [name for name in own if any(other.get(name) != own[name] for other in rivals)]
        label = " ".join([titles[key], *(f"{name}={own[name]}" for name in differing)]).strip()
        if not label or len(differing) > _MOST_KEYS:
            label = str(members[0])
        seeds = f" ({len(members)} seeds, mean and range)" if len(members) > 1 else ""
        labelled[label + seeds] = members
    return labelled


def align(curves: Sequence[Array]) -> tuple[Array, Array]:
    """Curves [2, T] on the first one's points [P] that all reach, and their values [runs, P]."""
    end = min(curve[0, -1] for curve in curves)
    steps = np.unique(np.minimum(curves[0][0], end))
    return steps, np.array([np.interp(steps, *curve) for curve in curves])


def _all_have(logs: dict[Path, list[dict[str, Any]]], key: str, points: int) -> bool:
    return all(sum(key in record for record in records) >= points for records in logs.values())


def _curve(run: Path, records: list[dict[str, Any]], x: str, y: str) -> Array:
    key, unit = _AXES[x]
    points = [(record[key] / unit, record[y]) for record in records if record.get(y) is not None]
    if not points:
        known = {name for record in records for name in record}
        raise UsageError(
            f"{run} has not logged {y}. {suggest(y, known) if known else 'Wait for it.'}"
        )
    return np.transpose(points)
