"""Sorts runs into groups that differ only in their seed, and names them by what sets them apart."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

from tfwm.analysis.runs import Run, is_argument
from tfwm.config.keys import Settings
from tfwm.storage.settings import LOGGING

_SAME_CURVE = (*LOGGING, "seed", "steps", "jit", "strategy")
_MOST_KEYS = 5  # In a label.

log = logging.getLogger("tfwm")


@dataclasses.dataclass
class Group:
    """`settings` holds the values that its label names."""

    label: str
    settings: Settings
    runs: list[Run]

    @property
    def by_task(self) -> dict[str, list[Run]]:
        subjects = sorted({run.subject for run in self.runs})
        return {name: [run for run in self.runs if run.subject == name] for name in subjects}


def group_runs(
    runs: Sequence[Run], *, over_tasks: bool = False, show_args: bool = False
) -> list[Group]:
    """With `over_tasks`, the runs of a group may also differ in their task."""
    groups: list[Group] = []
    for run in runs:
        identity = _identity(run, over_tasks)
        alike = [group for group in groups if group.settings == identity]
        if same := [x for x in alike if not any(_conflicts(run, other) for other in x.runs)]:
            same[0].runs.append(run)
            continue
        if alike and not over_tasks:
            other, what = next((x, c) for x in alike[0].runs if (c := _conflicts(run, x)))
            log.warning("%s is no seed of %s: %s differs.", run.path, other.path, what[0])
        groups.append(Group("", identity, [run]))
    for group, settings in [(group, _differences(group, groups)) for group in groups]:
        for key, value in settings.items():
            # Text may be a password. A sweep's value is in its folder's name already.
            is_private = is_argument(key) and '"' in json.dumps(value, default=str)
            if is_private and not show_args and f"{key}=" not in str(group.runs[0].path):
                settings[key] = "hidden"
        group.label, group.settings = _label(settings, group.runs), settings
    labels = [group.label for group in groups]
    for group in groups:
        if labels.count(group.label) > 1:
            group.label += f" ({group.runs[0].path})"
    return groups


def without_repeats(runs: Sequence[Run], metric: str) -> list[Run]:
    """Leaves out a run that only repeats part of another, which would pass for a second seed."""
    kept: list[Run] = []
    for run in sorted(runs, key=lambda run: -len(run.records)):
        if original := next((other for other in kept if _repeats(run, other, metric)), None):
            log.warning("Leaving out %s, which repeats %s.", run.path, original.path)
        else:
            kept.append(run)
    return [run for run in runs if run in kept]


def show(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "+".join(value) or "none"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return value or "none" if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _identity(run: Run, over_tasks: bool) -> Settings:
    ignored = set(_SAME_CURVE)
    if not run.settings["dataset"]:  # A dataset's budget also sets how the rates decay.
        ignored.add("updates")
    settings = {key: value for key, value in run.settings.items() if key not in ignored}
    if run.subject != "+".join(run.settings["dataset"]):
        settings["task"] = list(run.tasks) or [run.subject]
    return settings | {"task": None} if over_tasks else settings


def _conflicts(run: Run, other: Run) -> list[str]:
    return [name for name, x in run.versions.items() if other.versions.get(name, x) != x]


def _differences(group: Group, groups: Sequence[Group]) -> Settings:
    """What a preset or a task brings with it goes unsaid, since their names say it."""
    run, ours = group.runs[0], group.settings
    named: Settings = {}
    for other in groups:
        theirs, same_presets = other.settings, sorted(other.runs[0].presets) == sorted(run.presets)
        if not same_presets:
            named["configs"] = run.presets
        alike = same_presets and ours["task"] == theirs["task"]
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key) and (alike or key == "task" or run.was_chosen(key)):
                named[key] = ours.get(key)
    order = sorted(named, key=lambda k: (k != "task", k != "configs", not run.was_chosen(k)))
    return {key: named[key] for key in order}


def _label(settings: Settings, runs: Sequence[Run]) -> str:
    if not settings:
        subjects = {run.subject for run in runs}
        subject = runs[0].subject if len(subjects) == 1 else f"{len(subjects)} tasks"
        return " ".join([subject, *runs[0].presets]).strip() or str(runs[0].path)
    pairs = [f"{key}={'default' if x is None else show(x)}" for key, x in settings.items()]
    more = f" and {len(pairs) - _MOST_KEYS} more" if len(pairs) > _MOST_KEYS else ""
    return " ".join(pairs[:_MOST_KEYS]) + more


def _repeats(run: Run, other: Run, metric: str) -> bool:
    if run.settings["seed"] != other.settings["seed"] or _conflicts(run, other):
        return False
    if _identity(run, False) != _identity(other, False):
        return False
    ours, theirs = (dict(each.curve("step", metric).T) for each in (run, other))
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(ours[step] == theirs[step] for step in shared)
