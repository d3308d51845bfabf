"""Scores groups of runs after equal training, and says which differences the seeds support."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfwm.analysis import intervals
from tfwm.analysis.groups import Group, group_runs, without_repeats
from tfwm.analysis.intervals import Interval
from tfwm.analysis.runs import RETURNS, Run, choose_metric
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array

HUMAN_NORMALISED = "human-normalised score"
_DIRECTION = re.compile(
    r"(?:(?P<higher>return|reward|success|fps)"
    r"|(?P<lower>error|loss|cost|skipped|late_share|_ms|seconds))(?:/|$)"
)


@dataclasses.dataclass
class Result:
    """One group's row. Its fields are those of `tfwm compare --json`.

    Attributes:
        seeds: Over several tasks, the fewest that any has.
        interval: Of the mean.
        at: The frames, or offline updates, at which it was scored. None over several tasks.
        difference: The interval of its mean less the leader's, widened for the number of groups.
        verdict: `leads`, `behind`, `undecided` or `too few seeds`. None with nothing to compare,
            or if it is not known which way is better.
    """

    label: str
    settings: dict[str, Any]
    tasks: list[str]
    runs: list[str]
    seeds: int
    score: str
    mean: float
    interval: Interval | None
    iqm: float
    iqm_interval: Interval | None
    raw_mean: float
    enough_seeds: bool
    at: int | None
    difference: Interval | None = None
    verdict: str | None = None


@dataclasses.dataclass
class Comparison:
    """`axis` is what `at` counts: `frames` or `updates`."""

    metric: str
    axis: str
    groups: list[Result]
    over_tasks: list[Result]
    notes: list[str]


def compare(
    runs: Sequence[Run],
    metric: str | None,
    at: int | None,
    *,
    raw: bool,
    better: str | None = None,
    show_args: bool = False,
) -> Comparison:
    """Scores each task's runs at `at`, or else at the latest point that all of them reached.

    Args:
        better: `higher` or `lower`. By default the metric's name says which.
    """
    metric = choose_metric(runs, metric)
    if not better and (known := _DIRECTION.search(metric)):
        better = known.lastgroup
    collected = any(record.get("frames") for run in runs for record in run.records)
    scorer = _Scorer(metric, "frames" if collected else "updates", raw)
    runs = without_repeats(runs, metric)
    for subject in dict.fromkeys(run.subject for run in runs):
        scorer.read([run for run in runs if run.subject == subject], at)
    if not (scored := [run for run in runs if run in scorer.scores]):
        raise UsageError(f"No run has {metric} at {at or 0:,} {scorer.axis}. Give another --at.")
    groups = group_runs(scored, show_args=show_args)
    tables = [[x for x in groups if subject in x.by_task] for subject in scorer.points]
    overall = scorer.pool(scored, show_args) if len(tables) > 1 else []
    # The scores pick the leader, so any pair in a table could be the one that is judged.
    pairs = sum(math.comb(len(table), 2) for table in [*tables, overall])
    results = [result for table in tables for result in scorer.rank(table, better, pairs)]
    pooled = scorer.rank(overall, better, pairs)
    if pairs and not better:
        scorer.notes.append(f"For verdicts on {metric}, add --better higher or --better lower.")
    if any(not result.enough_seeds for result in pooled or results):
        scorer.notes.append(
            f"There are too few seeds to tell: with fewer than {intervals.FEWEST_SEEDS}, an "
            "interval misses the true value far more often than 1 time in 20."
        )
    return Comparison(metric, scorer.axis, results, pooled, scorer.notes)


def share_a_scale(runs: Sequence[Run], *, raw: bool) -> bool:
    """Whether returns on these tasks can be averaged as they are scored."""
    if not raw and all(run.atari_scores for run in runs):
        return True
    return all(run.subject.startswith("dmc_") and not run.settings["reward"] for run in runs)


class _Scorer:
    def __init__(self, metric: str, axis: str, raw: bool) -> None:
        self.metric, self.axis = metric, axis
        self.normalize = not raw and metric in RETURNS
        self.scores: dict[Run, float] = {}
        self.points: dict[str, int] = {}  # Where each task is scored.
        self.notes: list[str] = []

    def read(self, runs: Sequence[Run], at: int | None) -> None:
        """Scores one task's runs, between two logged points if need be."""
        curves = {run: run.curve(self.axis, self.metric) for run in runs}
        ends = {run: int(curve[0, -1]) for run, curve in curves.items() if curve.size}
        if at is None and ends:
            shortest = min(ends, key=ends.__getitem__)
            at = ends[shortest]
            if at < 0.99 * max(ends.values()):  # Episodes and action repeats overshoot a little.
                self.notes.append(
                    f"{shortest.path} ends at {at:,} {self.axis}, so the others are scored there. "
                    f"--at {max(ends.values())} compares those that went further."
                )
        for run, curve in curves.items():
            if at is not None and run in ends and 0.99 * curve[0, 0] <= at <= 1.01 * ends[run]:
                self.scores[run], self.points[run.subject] = float(np.interp(at, *curve)), at
            else:
                when = f"at {at:,} {self.axis}" if run in ends else "yet"
                self.notes.append(f"{run.path} is left out: it has no {self.metric} {when}.")

    def pool(self, runs: Sequence[Run], show_args: bool) -> list[Group]:
        """The settings that were run on every task."""
        groups = group_runs(runs, over_tasks=True, show_args=show_args)
        complete = [group for group in groups if len(group.by_task) == len(self.points)]
        if not complete:
            return []
        for group in groups:
            if group not in complete:
                self.notes.append(f"{group.label} lacks some tasks, so it has no score over all.")
        if self.metric in RETURNS and not share_a_scale(runs, raw=not self.normalize):
            self.notes.append("Over all tasks, the one with the largest returns weighs the most.")
        return complete

    def rank(self, groups: Sequence[Group], better: str | None, pairs: int) -> list[Result]:
        """Groups with the same tasks, the best first, each held against that one."""
        rows = [(self._result(group), self._strata(group)) for group in groups]
        rows.sort(key=lambda row: row[0].mean, reverse=better != "lower")
        for result, strata in rows[1:] if better else ():
            leader, best = rows[0]
            leader.verdict = "leads"
            result.difference = gap = intervals.difference_interval(strata, best, pairs)
            if gap and result.enough_seeds and leader.enough_seeds:
                result.verdict = "undecided" if gap[0] <= 0 <= gap[1] else "behind"
            else:
                result.verdict = "too few seeds"
        return [result for result, _ in rows]

    def _normalizes(self, group: Group) -> bool:
        return self.normalize and all(run.atari_scores for run in group.runs)

    def _strata(self, group: Group, *, raw: bool = False) -> list[Array]:
        strata = []
        for runs in group.by_task.values():
            zero, one = (not raw and self._normalizes(group) and runs[0].atari_scores) or (0, 1)
            strata.append((np.array([self.scores[run] for run in runs]) - zero) / (one - zero))
        return strata

    def _result(self, group: Group) -> Result:
        strata, tasks = self._strata(group), list(group.by_task)
        return Result(
            label=group.label,
            settings=group.settings,
            tasks=tasks,
            runs=[str(run.path) for run in group.runs],
            seeds=min(map(len, strata)),
            score=HUMAN_NORMALISED if self._normalizes(group) else self.metric,
            mean=float(intervals.mean(strata)),
            interval=intervals.interval(strata, intervals.mean),
            iqm=float(intervals.interquartile_mean(strata)),
            iqm_interval=intervals.interval(strata, intervals.interquartile_mean),
            raw_mean=float(intervals.mean(self._strata(group, raw=True))),
            enough_seeds=intervals.has_enough_seeds(strata),
            at=self.points[tasks[0]] if len(tasks) == 1 else None,
        )
