"""Finds a dataset's shards, and makes an episode of each record."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.data.diagnosis import require_content
from tfwm.data.episodes import Episodes, first_field
from tfwm.data.fields import Field, FieldPath, Fields, reading
from tfwm.data.readers.rlds.features import Feature, read_features
from tfwm.data.readers.rlds.records import Record, list_records

OUTCOMES = ("reward", "is_last", "is_terminal")
UNUSED = ("is_first", "discount")

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    """`path` is the folder of a version, the one above it, or a single shard."""
    folder = path.parent if path.is_file() else _version(path)
    features = _usable(read_features(folder), folder)
    for shard in [path] if path.is_file() else _shards(folder):
        for record in list_records(shard):
            yield _episode(record, features)


def _version(path: Path) -> Path:
    if (path / "features.json").exists():
        return path
    versions = sorted(file.parent for file in path.glob("*/features.json"))
    if len(versions) > 1:
        raise UsageError(f"{path} holds several datasets or versions. Name one, as {versions[-1]}.")
    return versions[0]


def _shards(folder: Path) -> list[Path]:
    """Those of the split `train`, or of the only split."""
    with reading(file := folder / "dataset_info.json"):
        require_content(file)
        info = json.loads(file.read_bytes())
        splits = {split["name"]: split for split in info.get("splits", ())}
    if (format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise UsageError(f"{folder} is stored as {format}, and tfwm reads RLDS as tfrecord.")
    name = next(iter(splits)) if len(splits) == 1 else "train"
    shards = sorted(x for x in folder.glob("*.tfrecord-*[0-9]") if f"-{name}.tfrecord" in x.name)
    if not shards:
        raise UsageError(f"{folder} has no shard of the split '{name}'. Name a .tfrecord file.")
    if len(shards) < (listed := len(splits.get(name, {}).get("shardLengths", ()))):
        log.warning("%s has %d of its %d shards. Reading those.", folder, len(shards), listed)
    return shards


def _usable(features: list[Feature], folder: Path) -> list[Feature]:
    def has_role(feature: Feature) -> bool:
        is_outcome = len(feature.path) == 1 and feature.path[0] in OUTCOMES
        return is_outcome or feature.path[0] in ("observation", "action") or _is_extra(feature)

    features = [feature for feature in features if feature.path[0] not in UNUSED]
    for reason, group in {
        "text, or otherwise not numbers of one shape": [x for x in features if not x.is_numeric],
        "neither observation nor action": [x for x in features if x.is_numeric and not has_role(x)],
    }.items():
        if group:
            listed = ", ".join(repr(feature.key) for feature in group)
            log.warning("Leaving out %s in %s (%s).", listed, folder, reason)
    usable = [feature for feature in features if feature.is_numeric and has_role(feature)]
    if not any(feature.path[0] == "action" for feature in usable):
        raise UsageError(f"{folder} has no field 'steps/action' of numbers.")
    return usable


def _is_extra(feature: Feature) -> bool:
    """An instruction's embedding, which many datasets keep beside the observation."""
    return "language_embedding" in feature.path[0]


def _episode(record: Record, features: list[Feature]) -> Episodes:
    example = record.read()
    fields: Fields = {feature.path: feature.field(record, example) for feature in features}

    def under(root: str) -> Fields:
        return {path[1:]: field for path, field in fields.items() if path[0] == root}

    def ends_with(flag: str) -> bool:
        return (flag,) in fields and bool(fields[flag,].flags()[-1])

    observations, actions, rewards = under("observation"), under("action"), fields.get(("reward",))
    extras: Fields = {x.path: fields[x.path] for x in features if _is_extra(x)}
    if extras and () in observations:
        observations = {("observation",): observations[()]}
    extra_paths: frozenset[FieldPath] = frozenset(extras.keys() - observations.keys())
    first_field(actions).require_beside(*fields.values())
    # The last step holds the final observation, and an action that was not taken.
    if has_final := ends_with("is_last") or ends_with("is_terminal"):
        actions = {path: field.holding(field.read()[:-1]) for path, field in actions.items()}
        rewards = None if rewards is None else _without_last(rewards)
    return Episodes(
        extras | observations,
        actions,
        rewards,
        np.array([len(first_field(actions))]),
        np.array([ends_with("is_terminal")]),
        includes_final=has_final,
        extras=extra_paths,
    )


def _without_last(rewards: Field) -> Field:
    """RLDS has no reward in the last step, but robot datasets pay there for success."""
    values = rewards.scalars().astype(np.float32)
    values[-2:-1] += values[-1]
    return rewards.holding(values[:-1])
