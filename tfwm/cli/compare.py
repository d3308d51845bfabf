"""`tfwm compare`: a table of groups of runs, or the same as JSON."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Sequence

from tfwm.analysis.comparison import Comparison, Result, compare
from tfwm.analysis.intervals import Interval
from tfwm.analysis.runs import find_runs
from tfwm.config.values import Natural, coerce
from tfwm.train.findings import figure


def show_comparison(args: argparse.Namespace) -> int:
    at = None if args.at is None else coerce("--at", args.at, Natural)
    options = {"raw": args.raw, "better": args.better, "show_args": args.show_args}
    comparison = compare(find_runs(args.runs), args.y, at, **options)
    print(json.dumps(dataclasses.asdict(comparison)) if args.json else _text(comparison))
    return 0


def _text(comparison: Comparison) -> str:
    blocks = []
    for tasks, group in itertools.groupby(comparison.groups, lambda result: result.tasks):
        results = list(group)
        title = f"{results[0].score} at {results[0].at:,} {comparison.axis}"
        blocks.append(_table(f"{tasks[0]}: {title}" if tasks[0] else title, results))
    if pooled := comparison.over_tasks:
        blocks.append(_table(f"Over {len(pooled[0].tasks)} tasks: {pooled[0].score}", pooled))
    return "\n\n".join([*blocks, "\n".join(comparison.notes)]).rstrip()


def _table(title: str, results: Sequence[Result]) -> str:
    rows = [["", "seeds", "mean", "95% interval", "IQM", "95% interval", ""]]
    for result in results:
        means = [figure(result.mean), _span(result.interval)]
        middles = [figure(result.iqm), _span(result.iqm_interval)]
        rows.append([result.label, str(result.seeds), *means, *middles, _verdict(result)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]] for row in rows
    )
    return "\n".join([title, *("  " + "  ".join(line).rstrip() for line in lines)])


def _verdict(result: Result) -> str:
    if result.verdict in ("behind", "undecided"):
        return f"{result.verdict}: differs by {_span(result.difference)}"
    return "too few seeds to tell" if result.verdict == "too few seeds" else result.verdict or ""


def _span(interval: Interval | None) -> str:
    return f"{figure(interval[0])} to {figure(interval[1])}" if interval else "-"
