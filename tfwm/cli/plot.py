"""`tfwm plot`: learning curves, with runs that differ only in their seed drawn as one band."""

import argparse
import logging
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.analysis.comparison import HUMAN_NORMALISED, share_a_scale
from tfwm.analysis.groups import Group, group_runs, without_repeats
from tfwm.analysis.intervals import STATISTICS, Statistic, has_enough_seeds, interval
from tfwm.analysis.runs import RETURNS, Run, align, choose_metric, find_runs
from tfwm.core.errors import UsageError, choose, import_extra
from tfwm.core.files import atomic_write
from tfwm.core.rows import Array

_AXES = {name: (name, 1) for name in ("step", "frames", "updates")} | {"minutes": ("seconds", 60)}
_RESAMPLES = 2000  # At each point.
_DASHES = ("-", "--", ":", "-.")  # For when the ten colours run out.

log = logging.getLogger("tfwm")


def plot(args: argparse.Namespace) -> int:
    x, path = choose(args.x, _AXES, "value of --x"), Path(args.out).expanduser()
    stat = choose(args.stat, STATISTICS, "value of --stat")
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UsageError(f"--out is {args.out}; end it in .png, .svg, .pdf or .jpg.")
    runs = find_runs(args.runs)
    y, (key, unit) = choose_metric(runs, args.y, points=2), _AXES[x]
    runs = _with_curves(without_repeats(runs, y), key, y)
    normalize = not args.raw and y in RETURNS and all(run.atari_scores for run in runs)
    groups = group_runs(runs, over_tasks=args.over_tasks, show_args=args.show_args)
    if args.over_tasks:
        _check_tasks(groups, runs, y in RETURNS and not share_a_scale(runs, raw=args.raw))

    size = (7, 4 + 0.22 * len(groups))
    figure = import_extra("matplotlib.figure", "plot", "tfwm plot").Figure(
        size, layout="constrained"
    )
    axes, lines, labels = figure.add_subplot(), [], []
    for index, group in enumerate(groups):
        tasks = group.by_task.values()
        steps, values = align([r.curve(key, y, normalize=normalize) for x in tasks for r in x])
        strata = np.split(values, np.cumsum([len(seeds) for seeds in tasks])[:-1])
        lines.append(_draw(axes, index, steps / unit, strata, STATISTICS[stat]))
        labels.append(group.label + _seeds(strata))
    # Names are users' text, so they must not be read as mathtext.
    legend = figure.legend(lines, labels, loc="outside lower left", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    if any(len(seeds) > 1 for group in groups for seeds in group.by_task.values()):
        title = f"{'Mean' if stat == 'mean' else 'Interquartile mean'} and 95% bootstrap interval"
        axes.set_title(title, fontsize=10, loc="left")
    axes.set_xlabel(x)
    axes.set_ylabel(HUMAN_NORMALISED if normalize else y.replace("_", " "), parse_math=False)
    axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")
    log.info("Wrote %s", path)
    return 0


def _with_curves(runs: list[Run], x: str, y: str) -> list[Run]:
    drawn = [run for run in runs if run.curve(x, y).size]
    if not drawn:
        raise UsageError(f"No run has a finite {y}. Choose another --y.")
    for run in runs:
        if run not in drawn:
            log.warning("Leaving out %s, which has not logged %s.", run.path, y)
    return drawn


def _check_tasks(groups: list[Group], runs: list[Run], scales_differ: bool) -> None:
    tasks = {run.subject for run in runs}
    for group in groups:
        if missing := sorted(tasks - set(group.by_task)):
            raise UsageError(
                f"--over_tasks needs every setting on every task, but {group.label} lacks "
                f"{missing[0]}. Name fewer runs, or drop the flag."
            )
    if scales_differ and len(tasks) > 1:
        log.warning("The task with the largest returns weighs the most.")


def _draw(axes: Any, index: int, steps: Array, strata: list[Array], statistic: Statistic) -> Any:
    """`strata` holds each task's values [seeds, P]. Returns the line."""
    style = {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % len(_DASHES)]}
    centre = statistic([values.T for values in strata])
    (line,) = axes.plot(steps, centre, marker="." if len(steps) < 30 else None, **style)
    if min(map(len, strata)) > 1:
        points = zip(*(values.T for values in strata), strict=True)
        band = np.array([interval(point, statistic, _RESAMPLES) for point in points])
        axes.fill_between(steps, *band.T, color=style["color"], alpha=0.2, linewidth=0)
    return line


def _seeds(strata: list[Array]) -> str:
    if (seeds := min(map(len, strata))) == 1:
        return " (1 seed)"
    return f" ({seeds} seeds{'' if has_enough_seeds(strata) else ', too few to trust the band'})"
