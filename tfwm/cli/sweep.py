"""`tfwm sweep`. Every run's settings are checked before the first one starts."""

import logging
import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfwm.analysis.runs import Run
from tfwm.analysis.sweep.local import run_locally
from tfwm.analysis.sweep.slurm import Cluster
from tfwm.analysis.sweep.trial import Trial, stored_run
from tfwm.cli.flags import parse_flags
from tfwm.cli.grid import combinations, read_grid
from tfwm.config.keys import flatten
from tfwm.config.loading import load_config
from tfwm.config.validation import check_behaviors
from tfwm.config.values import Count, Length, coerce
from tfwm.core.errors import UsageError
from tfwm.storage.directory import RunDirectory, Worker
from tfwm.storage.resuming import Request
from tfwm.storage.trust import require_trusted_files

_SWEEP_FLAGS = ("grid", "seeds", "logdir", "jobs", "slurm", "dry_run")
_MOST_RUNS = 10_000

log = logging.getLogger("tfwm")


def sweep(words: Sequence[str]) -> int:
    flags, common = _sort_flags(words)
    if not (logdir := _single(flags, "logdir", str)):
        raise UsageError("A sweep needs a folder for its runs. Add --logdir DIR.")
    folder, jobs = Path(logdir).expanduser(), _single(flags, "jobs", Count)
    if folder.is_file() or Run.read(folder):
        kind = "a file" if folder.is_file() else "a run directory"
        raise UsageError(f"logdir is {folder}, which is {kind}. Give the sweep its own folder.")
    trials = _plan(folder, common, flags.get("grid", []), _single(flags, "seeds", Length))
    if "dry_run" in flags:
        print("\n".join(trial.command for trial in trials if not trial.is_finished()))
        return 0
    pairs = [option.partition("=") for option in flags.get("slurm", [])]
    cluster = Cluster({key: value or True for key, _, value in pairs}) if "slurm" in flags else None
    with RunDirectory(folder, Worker()):  # Only for its lock, which keeps a second sweep out.
        left = [trial for trial in trials if not trial.is_finished()]
        log.info(
            "%d of the %d runs in %s are finished.", len(trials) - len(left), len(trials), folder
        )
        if left and cluster:
            return cluster.submit(left, folder, jobs)
        status = run_locally(left, jobs) if left else 0
    if not status:
        log.info("Compare them with: %s", shlex.join(["tfwm", "compare", str(folder)]))
    return status


def _sort_flags(words: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The values of the sweep's own flags, and the words that are for `tfwm train`."""
    flags: dict[str, list[str]] = {}
    common: list[str] = []
    target = common
    for word in words:
        name, equals, value = word[2:].partition("=")
        if not word.startswith("--"):
            target.append(word)
        elif name.replace("-", "_") in _SWEEP_FLAGS:
            target = flags.setdefault(name.replace("-", "_"), [])
            if equals:
                target.append(value)
        else:
            target = common
            target.append(word)
    return flags, common


def _single(flags: dict[str, list[str]], name: str, hint: Any) -> Any:
    if name in flags and len(flags[name]) != 1:
        raise UsageError(f"--{name} takes one value, but was given {len(flags[name])}.")
    return coerce(name, flags[name][0], hint) if name in flags else None


def _plan(folder: Path, common: list[str], entries: list[str], seeds: int | None) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short has something of every setting."""
    presets, fixed = parse_flags(common)
    fixed.pop("trust", None)
    grid = read_grid(entries, fixed)
    if "seed" not in grid:
        first = load_config(presets, fixed).seed
        numbers = [str(first + index) for index in range(seeds or 1)]
    elif seeds is None:
        numbers = [choice.value for choice in grid.pop("seed")]
    else:
        raise UsageError("The seeds are set twice. Give --seeds N or --grid seed=A,B.")
    if (count := len(numbers) * math.prod(map(len, grid.values()))) > _MOST_RUNS:
        raise UsageError(f"That is {count:,} runs, and a sweep takes {_MOST_RUNS:,}. Split it up.")
    return [
        _trial(folder / name / f"seed{seed}", [*common, *words, f"--seed={seed}"])
        for seed in numbers
        for name, words in combinations(grid).items()
    ]


def _trial(path: Path, words: list[str]) -> Trial:
    presets, overrides = parse_flags(words)
    trust = coerce("trust", overrides.pop("trust", False), bool)
    config = check_behaviors(load_config(presets, overrides))
    if not config.task and not config.dataset:
        raise UsageError("There is nothing to learn from. Give --task or --dataset.")
    if not trust:
        require_trusted_files(config, presets, flatten(overrides))
    if stored := stored_run(path):
        config = stored.resume(Request.read(presets, overrides), trust=trust)
    frames = config.steps if config.online or not config.dataset else 0
    updates = config.most_updates if config.dataset else 0
    return Trial(path, (*words, f"--logdir={path}"), frames, updates)
