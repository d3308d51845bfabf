"""Decides what each feature is to an agent, and names those that are left out."""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf
from tfwm.datasets.fields import FieldPath
from tfwm.datasets.observations import MOST_TASKS, task_leaf
from tfwm.datasets.readers.lerobot.metadata import Metadata, task_texts
from tfwm.datasets.readers.parquet import is_numeric, numeric_field, open_parquet

TASK = "task_index"
BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "__index_level_0__"}
ENDINGS = ("next.done", "next.truncated", "next.success")

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Roles:
    """Features by name, with the path that each has in the observation or the action.

    Attributes:
        infos: The other features that every table has. They have paths beside the observations.
        images: The features that are encoded images in the tables.
        task: The values of `task_index` and their texts, if it can be read.
        columns: All that is to be read from the tables.
        known: All that the first table has, whether it is read or not.
    """

    observations: dict[str, FieldPath]
    infos: dict[str, FieldPath]
    actions: dict[str, FieldPath]
    reward: str | None
    images: set[str]
    task: Leaf | None
    columns: list[str]
    known: set[str]


def assign_roles(metadata: Metadata) -> Roles:
    features, first = metadata.info["features"], metadata.entries[0].table
    with open_parquet(first) as file:
        types = file.types
    declared = {name: feature["dtype"] for name, feature in features.items()}
    names = [name for name in types if declared.get(name) != "video" and name not in BOOKKEEPING]
    images = {name for name in names if _is_image(types[name], declared.get(name))}
    usable = [name for name in names if name in images or is_numeric(types[name])]

    actions = _action_features([name for name in usable if name not in images], first)
    reward = next((name for name in ("next.reward", "reward") if name in usable), None)
    rest = [name for name in usable if name not in (*actions, reward, *ENDINGS)]
    # LeRobot's policies take every picture, and the numbers whose names start with `observation`.
    observed = [name for name in rest if name.startswith("observation")]
    if not set(observed) - images and "state" in rest:  # As openpi's datasets call it.
        observed.append("state")
    others = [name for name in rest if name not in observed]
    doubtful = [*others, reward] if reward == "reward" else others
    irregular, tasks = _survey(metadata, doubtful, images)
    reward = None if reward in irregular else reward
    others = [name for name in others if name not in irregular]
    paths = _paths([*observed, *metadata.cameras, *others], "observation", metadata.folder)
    observed += [name for name in (*metadata.cameras, *images) if not name.startswith("next")]

    task, too_many = None, max(tasks, default=0) - min(tasks, default=0) >= MOST_TASKS
    if TASK in others and tasks and not too_many:
        texts = task_texts(metadata.folder)
        task = task_leaf(paths[TASK], {n: texts.get(n) or f"task {n}" for n in tasks})
        observed += [TASK] if len(tasks) > 1 else []
    absent = [n for n, dtype in declared.items() if dtype != "video" and n not in types]
    left_out = {
        "text, or otherwise not numbers": [name for name in names if name not in usable],
        "missing, non-finite or uneven values": irregular,
        f"more than {MOST_TASKS:,} tasks": [TASK] if too_many else [],
        "declared, but not in the tables": [name for name in absent if name not in BOOKKEEPING],
    }
    for reason, group in left_out.items():
        if group:
            listed = ", ".join(map(repr, group))
            log.warning("Leaving out %s in %s (%s).", listed, metadata.folder, reason)

    lone = len(actions) == 1 and "." not in actions[0]
    timing = [name for name in ("timestamp", "frame_index", *ENDINGS) if name in types]
    columns = [*(name for name in paths if name in usable), *actions, *timing, reward]
    return Roles(
        {name: path for name, path in paths.items() if name in observed},
        {name: path for name, path in paths.items() if name not in observed},
        {actions[0]: ()} if lone else _paths(actions, "action", metadata.folder),
        reward,
        images,
        task,
        list(filter(None, columns)),
        {*types, *metadata.entries[0].clips},
    )


def _is_image(arrow_type: Any, declared: str | None) -> bool:
    members = {member.name for member in getattr(arrow_type, "fields", ())}
    return declared in ("image", None) and "bytes" in members


def _action_features(names: Sequence[str], source: Path) -> list[str]:
    """Parts beside a whole action restate it, often in other coordinates, so the whole wins."""
    for whole in ("action", "actions"):
        if whole in names:
            return [whole]
    if parts := [name for name in names if name.startswith("action")]:
        return parts
    raise UsageError(
        f"{source} has no field 'action' of numbers, nor any whose name starts so. "
        f"It has: {', '.join(names)}."
    )


def _survey(
    metadata: Metadata, names: Sequence[str], images: Collection[str]
) -> tuple[list[str], set[int]]:
    """Those of `names` that some table cannot supply, and the values of `task_index`."""
    irregular: set[str] = set()
    layouts: dict[str, object] = {}
    tasks: set[int] = set()
    for path in dict.fromkeys(entry.table for entry in metadata.entries) if names else ():
        with open_parquet(path) as file:
            irregular |= set(names) - file.types.keys()
            present = [name for name in names if name not in irregular]
            for batch in file.batches(present) if present else ():
                for name in present:
                    layout = _layout(batch, name, path, name in images)
                    if layout is None or layouts.setdefault(name, layout) != layout:
                        irregular.add(name)
                    elif name == TASK and layout in (((), False), ((1,), False)):
                        tasks.update(np.unique(numeric_field(batch, name, path).read()).tolist())
    return sorted(irregular), tasks


def _layout(batch: Any, name: str, source: Path, is_image: bool) -> object:
    """A column's row shape and whether it holds floats, or None if it cannot be a field."""
    if is_image:
        return None if batch[name].null_count else "image"
    try:
        values = numeric_field(batch, name, source).read()
    except UsageError:
        return None
    return values.shape[1:], values.dtype.kind == "f"


def _paths(names: Sequence[str], prefix: str, source: Path) -> dict[str, FieldPath]:
    """A place of its own for each feature. Where two want the same, the earlier one has it."""

    def key(path: FieldPath) -> str:
        return Leaf(path, "vector", (), "float32").key(prefix)

    wishes: dict[str, FieldPath] = {
        name: tuple(name.split(".")[1:]) if name.startswith(f"{prefix}.") else (name,)
        for name in names
    }
    arrays = {path for name, path in wishes.items() if name.startswith(f"{prefix}.")}
    paths: dict[str, FieldPath] = {}
    for name, wish in wishes.items():
        # `state` cannot be both an array and the group that holds `state.gripper`.
        depth = next((n for n in range(1, len(wish)) if wish[:n] in arrays), len(wish)) - 1
        wish = (*wish[:depth], ".".join(map(str, wish[depth:])))
        options = itertools.chain([wish], ((*wish[:-1], f"{wish[-1]}_{n}") for n in range(2, 9999)))
        paths[name] = next(
            option
            for option in options
            if not any(key(option) == key(p) or p[: len(option)] == option for p in paths.values())
        )
        if paths[name] != wish:
            label = "/".join(map(str, paths[name]))
            log.warning("'%s' in %s is the field '%s', as its name is taken.", name, source, label)
    return paths
