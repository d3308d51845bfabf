"""RLDS, as TensorFlow Datasets writes it: TFRecord files with an episode in each record."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.datasets.boundaries import ends_set
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.episodes import Episodes, first_field, one_episode
from tfwm.datasets.fields import Fields, reading
from tfwm.datasets.readers.rlds.features import Feature, read_features
from tfwm.datasets.readers.rlds.records import Record, list_records

OUTCOMES = ("reward", "is_last", "is_terminal")
UNUSED = ("is_first", "discount")
PAID_LAST = "1 on final step"  # How Open X-Embodiment's datasets describe their reward.

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    """`path` is the folder of a version, the one above it, or a single shard."""
    folder = path.parent if path.is_file() else _version(path)
    features = _usable(read_features(folder), folder)
    for shard in [path] if path.is_file() else _shards(folder):
        for record in list_records(shard):
            example = record.read()
            if any(any(example.get(key, ())) for key in ("invalid", "episode_metadata/invalid")):
                log.warning("Leaving out the %s, which is marked as invalid.", record)
            else:
                yield _episode(record, example, features)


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
        return is_outcome or feature.path[0] in ("observation", "action") or _is_embedding(feature)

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


def _is_embedding(feature: Feature) -> bool:
    """An instruction's embedding, which many datasets keep beside the observation."""
    return "language_embedding" in feature.path[0]


def _episode(record: Record, example: dict[str, Any], features: list[Feature]) -> Episodes:
    fields: Fields = {feature.path: feature.field(record, example) for feature in features}

    def under(root: str) -> Fields:
        return {path[1:]: field for path, field in fields.items() if path[0] == root}

    observations, actions, rewards = under("observation"), under("action"), fields.get(("reward",))
    embeddings: Fields = {x.path: fields[x.path] for x in features if _is_embedding(x)}
    if embeddings and () in observations:
        observations = {("observation",): observations[()]}
    first_field(actions).require_beside(*fields.values())
    terminated = ends_set(fields.get(("is_terminal",)))
    # The last step holds the final observation. Its action and its reward are invalid.
    if has_final := terminated or ends_set(fields.get(("is_last",))):
        actions = {path: field.found(field.read()[:-1]) for path, field in actions.items()}
        if rewards is not None:
            values = rewards.scalars().astype(np.float32)
            paid_last = any(x.path == ("reward",) and PAID_LAST in x.description for x in features)
            if paid_last and not values[:-1].any():
                values[-2:-1] = values[-1]
            rewards = rewards.found(values[:-1])
    return Episodes(
        embeddings | observations,
        actions,
        rewards,
        *one_episode(first_field(actions), terminated),
        includes_final=has_final,
        unfinished=not has_final,
    )
