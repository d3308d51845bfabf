"""Minari: an HDF5 group for each episode, and metadata that declares the spaces."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf
from tfwm.datasets.boundaries import ends_set
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.episodes import Episodes, first_field, one_episode
from tfwm.datasets.fields import Fields, reading
from tfwm.datasets.readers.containers import Container, numbered, open_hdf5
from tfwm.datasets.readers.image_files import still_frames
from tfwm.envs.gym_spaces import action_leaves, describe_spaces, walk
from tfwm.envs.options import EnvOptions


def read(path: Path) -> Iterator[Episodes]:
    if path.is_dir():
        path = (path / "data" if (path / "data").is_dir() else path) / "main_data.hdf5"
    sidecar = path.with_name("metadata.json")
    with reading(sidecar):
        metadata = {}
        if os.path.lexists(sidecar):
            require_content(sidecar)
            metadata = json.loads(sidecar.read_bytes())
    if (storage := metadata.get("data_format", "hdf5")) != "hdf5":
        raise UsageError(
            f"'data_format' in {sidecar} is '{storage}', and tfwm reads Minari's HDF5 storage. "
            "Save the dataset again with data_format='hdf5'."
        )
    with open_hdf5(path) as file:
        metadata = {**file.root.attrs, **metadata}  # Version 0.4 kept it in the attributes.
        with reading(f"the spaces in {sidecar}"):
            observed, acted = _declared(metadata)
        for name in numbered(file.root, "episode_"):
            actions = _fields(file, f"{name}/actions", acted)
            terminations = file[f"{name}/terminations"]
            truncations = file.optional(f"{name}/truncations")
            first_field(actions).require_beside(terminations, truncations)
            yield Episodes(
                _fields(file, f"{name}/observations", observed),
                actions,
                file[f"{name}/rewards"],
                *one_episode(terminations, ends_set(terminations)),
                includes_final=True,
                observation_leaves=observed,
                action_leaves=acted,
                unfinished=not (ends_set(terminations) or ends_set(truncations)),
            )


def _declared(metadata: dict[str, Any]) -> tuple[tuple[Leaf, ...], tuple[Leaf, ...]]:
    """The leaves of the observation and of the action; none where the data must tell."""
    if not {"observation_space", "action_space"} <= metadata.keys():
        return (), ()
    observation, action = (
        _space(json.loads(metadata[f"{name}_space"])) for name in ("observation", "action")
    )
    observed = describe_spaces(observation, Discrete(1), EnvOptions()).observation
    bounded = all(part.is_bounded() for _, part in walk(action) if isinstance(part, Box))
    return observed, action_leaves(action) if bounded else ()


def _space(stored: dict[str, Any]) -> gymnasium.Space:
    match stored["type"]:
        case "Box":
            low, high = (np.array(stored[end], stored["dtype"]) for end in ("low", "high"))
            return Box(low, high, tuple(stored["shape"]), stored["dtype"])
        case "Discrete":
            return Discrete(stored["n"], start=stored.get("start", 0))
        case "MultiDiscrete":
            return MultiDiscrete(stored["nvec"], start=stored.get("start"))
        case "MultiBinary":
            return MultiBinary(stored["n"])
        case "Dict":
            return Dict({key: _space(part) for key, part in stored["subspaces"].items()})
        case "Tuple":
            return Tuple(map(_space, stored["subspaces"]))
    return Tuple(())  # Text and the like, which has no leaves.


def _fields(file: Container, name: str, leaves: tuple[Leaf, ...]) -> Fields:
    if not leaves:
        return file.tree(name)
    fields = {}
    for leaf in leaves:
        parts = (f"_index_{part}" if isinstance(part, int) else part for part in leaf.path)
        member = "/".join([name, *parts])
        array = file.member(member)
        is_jpeg = leaf.stored_dtype == "uint8" and array.ndim < 3
        fields[leaf.path] = still_frames(file.path, member, array) if is_jpeg else file[member]
    return fields
