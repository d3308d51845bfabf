"""Which code and data a run was trained with, so that others are not taken for them."""

import contextlib
import dataclasses
import hashlib
import inspect
import json
import logging
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium

from tfwm import __version__
from tfwm.config import imports
from tfwm.config.imports import digest, named_code, source_files, value_of
from tfwm.config.keys import override
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.literals import encode
from tfwm.datasets.dataset import Dataset, fingerprint
from tfwm.datasets.load import load_tasks

Code: TypeAlias = dict[str, list[str]]
"""The path and digest of each `path.py:Name` or `module:Name`, and of each module they import."""

log = logging.getLogger("tfwm")


@dataclasses.dataclass
class Provenance:
    """What a run has learned from.

    Attributes:
        data: A `fingerprint` of each of the latest datasets.
        version: Of the tfwm that read the datasets.
        files: The absolute path and the `dataset_args` of each, if all came from files. Logs that
            were read as one dataset have a list of paths.
        is_split: Whether a part of them was held out.
        environments: Tells apart the tasks that were given as objects, and so have no name.
        unshown_effects: The verdict on a log that a world model learned from: each action whose
            effect neither it nor later data has shown, with why and what to record.
    """

    code: Code = dataclasses.field(default_factory=dict)
    data: list[str] = dataclasses.field(default_factory=list)
    version: str = __version__
    files: list[tuple[Any, dict[str, Any]]] = dataclasses.field(default_factory=list)
    is_split: bool = False
    environments: list[str] = dataclasses.field(default_factory=list)
    unshown_effects: dict[str, str] = dataclasses.field(default_factory=dict)

    def note_environments(self, envs: Sequence[gymnasium.Env | None]) -> None:
        before, now = self.environments, [_describe(env) for env in envs if env is not None]
        if before and now and now != before:
            log.warning(
                "The agent goes on in another environment, or with other code or arguments: %s in "
                "place of %s. What it has recorded so far stays in its replay.",
                *map("+".join, (now, before)),
            )
        self.environments = now or before


def describe_code(config: Config) -> Code:
    files: dict[str, list[Path]] = {}
    for _, reference in named_code(config):
        files |= {reference: source_files(reference)} | imports.imported_by(reference)
    return {name: [str(found[-1]), digest(found[-1])] for name, found in files.items() if found}


def edited_files(stored: Provenance, config: Config) -> list[str]:
    """Those that `config` would learn with, and that are not as `stored` has them."""
    files: list[tuple[list[Path], str]] = []
    for key, reference in named_code(config):
        if key == "callbacks":
            continue
        for name, (path, known) in stored.code.items():
            if ":" not in name:
                files.append((imports.module_files(name, imports.import_folder(reference)), known))
            elif reference in (name, f"{path}:{name.rpartition(':')[2]}"):
                files.append((source_files(reference), known))
    return sorted(
        {str(found[-1]) for found, known in files if found and digest(found[-1]) != known}
    )


def require_same_code(run: object, stored: Provenance, config: Config, *, trust: bool) -> None:
    """Steps recorded under one reward or plant would be learned beside those of another."""
    if not (edited := edited_files(stored, config)):
        return
    problem = f"{run} was trained with another version of {' and '.join(edited)}."
    if not trust:
        raise UsageError(
            f"{problem} If that changes what is learned, start again in another logdir, where "
            "--init_from can bring the weights. To go on with the steps recorded so far, add "
            "--trust (trust=True in Python)."
        )
    log.warning("%s It goes on with the new one, and the steps recorded so far.", problem)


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


def recorded_data(stored: Provenance, config: Config) -> list[Dataset]:
    """What a run learned from: where it was, or else by its name from here. Empty if it changed."""
    for files in (stored.files, [(path, config.dataset_args) for path in config.dataset]):
        paths = [x for path, _ in files for x in ([path] if isinstance(path, str) else path)]
        if files and all(Path(path).expanduser().exists() for path in paths):
            data = [x for path, columns in files for x in load_tasks(path, arguments=columns)]
            return data if stored.data in ([], list(map(fingerprint, data))) else []
    return []


def with_recorded_paths(config: Config, stored: Provenance, exempt: Collection[str]) -> Config:
    """`config` with full paths for the files that its names do not lead to from this folder.

    Args:
        exempt: Keys that the user has just set, or whose code will not be run.
    """
    for key, reference in named_code(config):
        if key in exempt or reference not in stored.code:
            continue
        path, known = Path(stored.code[reference][0]), stored.code[reference][1]
        if any(here == path or digest(here) == known for here in source_files(reference)[-1:]):
            continue
        source, _, name = reference.rpartition(":")
        if (
            path.suffix == ".py"
            and path.is_file()
            and (source.endswith(".py") or source == path.stem)
        ):
            log.info("Using the run's own %s.", path)
            value, full = value_of(config, key), f"{path}:{name}"
            if isinstance(value, tuple):
                config = override(config, {key: [full if x == reference else x for x in value]})
            else:
                config = override(config, {key: full})
    return config


def _describe(env: gymnasium.Env) -> str:
    """Its name, and a digest of its code, its wrappers' and the arguments of `gymnasium.make`."""
    layers, spec = [env], env.unwrapped.spec
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    arguments = {k: v for k, v in (spec.kwargs if spec else {}).items() if k != "render_mode"}
    text = json.dumps([[_source(type(x)) for x in layers], encode(arguments)], sort_keys=True)
    mark = hashlib.sha256(re.sub(r" at 0x\w+", "", text).encode()).hexdigest()  # No addresses.
    return f"{spec.id if spec else type(layers[-1]).__name__} ({mark[:6]})"


def _source(kind: type) -> str:
    """Its whole module's, except that the rest of a script holds seeds and budgets."""
    with contextlib.suppress(OSError, TypeError, KeyError):  # From a notebook or an extension.
        if kind.__module__ == "__main__":
            return inspect.getsource(kind)
        if not kind.__module__.startswith("gymnasium."):
            return inspect.getsource(sys.modules[kind.__module__])
    return kind.__qualname__
