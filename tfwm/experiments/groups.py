"""Sorts runs into groups that differ only in their seed, and names them by what sets them apart."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

from tfwm.core.config.keys import Settings
from tfwm.experiments.runs import Run
from tfwm.run.settings import LOGGING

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


def group_runs(runs: Sequence[Run], *, over_tasks: bool = False) -> list[Group]:
    """With `over_tasks`, the runs of a group may also differ in their task."""
    identities: list[Settings] = []
    members: list[list[Run]] = []
    for run in runs:
        identity = _identity(run, over_tasks)
        if identity not in identities:
            identities.append(identity)
            members.append([])
        members[identities.index(identity)].append(run)
    examples = [(own[0], identity) for own, identity in zip(members, identities, strict=True)]
    groups = []
    for (example, identity), own in zip(examples, members, strict=True):
        settings = _differences(example, identity, examples)
        groups.append(Group(_label(settings, own), settings, own))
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
    ignored = {*_SAME_CURVE, *["task"] * over_tasks}
    if not run.settings["dataset"]:  # A dataset's budget also sets how the rates decay.
        ignored.add("updates")
    return {key: value for key, value in run.settings.items() if key not in ignored}


def _differences(run: Run, own: Settings, examples: Sequence[tuple[Run, Settings]]) -> Settings:
    """What a preset or a task brings with it goes unsaid, since their names say it."""
    named: Settings = {}
    if any(other.get("task") != own.get("task") for _, other in examples):
        named["task"] = own["task"]
    if any(sorted(other.presets) != sorted(run.presets) for other, _ in examples):
        named["configs"] = run.presets
    for other, theirs in examples:
        alike = sorted(other.presets) == sorted(run.presets) and own.get("task") == theirs.get(
            "task"
        )
        for key in own | theirs:
            if own.get(key) != theirs.get(key) and (alike or run.was_chosen(key)):
                named.setdefault(key, own.get(key))
    first = sorted(named, key=lambda key: (key not in ("task", "configs"), not run.was_chosen(key)))
    return {key: named[key] for key in first}


def _label(settings: Settings, runs: Sequence[Run]) -> str:
    if not settings:
        subjects = {run.subject for run in runs}
        subject = runs[0].subject if len(subjects) == 1 else f"{len(subjects)} tasks"
        return " ".join([subject, *runs[0].presets]).strip() or str(runs[0].path)
    pairs = [f"{key}={'default' if x is None else show(x)}" for key, x in settings.items()]
    more = f" and {len(pairs) - _MOST_KEYS} more" if len(pairs) > _MOST_KEYS else ""
    return " ".join(pairs[:_MOST_KEYS]) + more


def _repeats(run: Run, other: Run, metric: str) -> bool:
    if run.settings["seed"] != other.settings["seed"]:
        return False
    if _identity(run, False) != _identity(other, False):
        return False
    own, theirs = (dict(each.curve("step", metric).T) for each in (run, other))
    shared = own.keys() & theirs.keys()
    return bool(shared) and all(own[step] == theirs[step] for step in shared)
