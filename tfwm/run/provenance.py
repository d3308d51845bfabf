"""Which code and data a run was trained with, so that others are not taken for them."""

import dataclasses
import hashlib
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tfwm import __version__
from tfwm.core.config.keys import override
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.imports import named_code, source_files, value_of
from tfwm.data.dataset import Dataset, checksum

Code: TypeAlias = dict[str, list[str]]
"""For each `path.py:Name` or `module:Name`, its file's absolute path and digest."""

log = logging.getLogger("tfwm")


@dataclasses.dataclass
class Provenance:
    """Empty for what 0.1.0 stored.

    Attributes:
        data: A `fingerprint` of each dataset.
        version: Of the tfwm that read the datasets.
        files: The absolute path and the `dataset_args` of each, if all came from files.
        is_split: Whether a part of them was held out.
    """

    code: Code = dataclasses.field(default_factory=dict)
    data: list[str] = dataclasses.field(default_factory=list)
    version: str = __version__
    files: list[tuple[str, dict[str, Any]]] = dataclasses.field(default_factory=list)
    is_split: bool = False


def describe_code(config: Config) -> Code:
    files = {reference: source_files(reference) for _, reference in named_code(config)}
    return {name: [str(found[-1]), _digest(found[-1])] for name, found in files.items() if found}


def fingerprint(dataset: Dataset) -> str:
    """Its totals, and a checksum of a fixed sample of its rows."""
    score = f", mean return {dataset.mean_return:.9g}" if dataset.has_rewards else ""
    totals = f"{dataset.episodes:,} episodes, {dataset.steps:,} steps{score}"
    return f"{totals}, checksum {checksum(dataset):08x}"


def require_same_data(run: Path, stored: Provenance, data: Sequence[str]) -> None:
    if not (stored.data and data) or stored.data == list(data):
        return
    problem = (
        f"{run} was trained on another dataset ({'; '.join(stored.data)}) than the one given now "
        f"({'; '.join(data)})."
    )
    if stored.version != __version__:
        log.warning("%s Or else tfwm %s read it differently.", problem, stored.version)
        return
    raise UsageError(
        f"{problem} Restore it to resume, or go on in another logdir with --init_from {run}."
    )


def with_own_code(
    config: Config,
    stored: Provenance,
    *,
    typed: Collection[str] = (),
    exempt: Collection[str] = (),
) -> Config:
    """`config` with full paths for the files that its names do not lead to from this folder.

    Args:
        typed: The keys that the user has just set. Their names stay, with a warning if need be.
        exempt: The keys whose code will not be run.
    """
    for key, reference in named_code(config):
        if key in exempt:
            continue
        found = source_files(reference)
        here = found[-1] if found else None
        if reference not in stored.code:
            continue
        own, digest = Path(stored.code[reference][0]), stored.code[reference][1]
        if here == own or (here and _digest(here) == digest):
            continue
        source, _, name = reference.rpartition(":")
        if own.is_file() and key not in typed and (source.endswith(".py") or source == own.stem):
            log.info("Using the run's own %s.", own)
            value, full = value_of(config, key), f"{own}:{name}"
            value = (
                tuple(full if x == reference else x for x in value)
                if isinstance(value, tuple)
                else full
            )
            config = override(config, {key: value})
        elif here:
            log.warning("%s is %s here, but the run was trained with %s.", reference, here, own)
    return config


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
