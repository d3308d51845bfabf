"""Arrays in memory, as `Dataset.from_arrays` takes them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.data.episodes import Episodes, from_transitions
from tfwm.data.fields import Field, FieldPath, Fields
from tfwm.envs.gym_spaces import action_leaves

SOURCE = "the arrays"


def read(
    observations: Any,
    actions: Any,
    rewards: Any,
    terminals: Any,
    timeouts: Any,
    next_observations: Any,
    action_space: Any,
) -> Episodes:
    episodes = from_transitions(
        _fields("observations", observations),
        _fields("actions", actions),
        None if rewards is None else _field("rewards", rewards),
        None if terminals is None else _field("terminals", terminals),
        None if timeouts is None else _field("timeouts", timeouts),
        None if next_observations is None else _fields("next_observations", next_observations),
    )
    if action_space is None:
        return episodes
    return dataclasses.replace(episodes, action_leaves=tuple(action_leaves(action_space)))


def _field(name: str, values: Any) -> Field:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"'{name}' must be an array whose rows have one shape: {error}") from error
    return Field(SOURCE, name, array)


def _fields(name: str, nest: Any, path: FieldPath = ()) -> Fields:
    if not isinstance(nest, Mapping | tuple):
        return {path: _field(name, nest)}
    if not nest:
        raise UsageError(f"'{name}' is empty. Give it at least one array.")
    fields: Fields = {}
    for key, member in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        fields |= _fields(f"{name}/{key}", member, (*path, key))
    return fields
