"""Keeps the choices that an environment's mask forbids from ever reaching it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.masks import flatten_masks, observed_mask
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces, bounds

METHOD = "action_masks"  # sb3-contrib's name.


class ActionMask:
    """The latest mask of one environment.

    Attributes:
        allowed: bool [K], as `tfwm.core.masks` describes it.
        is_given: Whether the environment has masks, as its first reset says.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.spaces, self._sizes = spaces, spaces.choices
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        self._entries = np.flatnonzero(spaces.is_choice)
        self._lowest = bounds(spaces.action)[0][self._entries]
        self._everything = self.allowed = np.ones(sum(self._sizes), bool)
        self.is_given: bool | None = None

    def read(self, masks: Sequence[Any]) -> None:
        """Takes all the masks that came with one observation."""
        if self.is_given is None:
            self.is_given = bool(masks)
        if masks and not self.is_given:
            raise UsageError(
                "The environment gave an action mask, but none at its first reset, so the agent "
                "was made without masks. Give one at every reset, or set action_masks to false."
            )
        try:
            self.allowed = flatten_masks(self.spaces, masks) if masks else self._everything
        except UsageError as error:
            raise UsageError(f"{error} To ignore it, set action_masks to false.") from error

    def forbidden(self, action: Array) -> Array:
        """Which choices of the flat `action`, by their order, are not allowed."""
        picked = self._starts + (action[self._entries] - self._lowest).astype(int)
        return np.flatnonzero(~self.allowed[picked])

    def legal(self, action: Array, seed: list[int]) -> Array:
        """`action`, with each forbidden choice drawn again uniformly from the allowed values."""
        action = action.copy()
        for choice in self.forbidden(action):
            values = np.flatnonzero(self.allowed[self._starts[choice] :][: self._sizes[choice]])
            rng = np.random.default_rng([*seed, *action.view(np.uint32), choice])
            action[self._entries[choice]] = self._lowest[choice] + rng.choice(values)
        return action


def ask_for_masks(env: Any) -> list[Any]:
    """What an environment's `action_masks` method says, if it has one."""
    if not env.has_wrapper_attr(METHOD):
        return []
    found = env.get_wrapper_attr(METHOD)
    return [found() if callable(found) else found]


def find_masks(spaces: Spaces, reset: Callable[[], Rows]) -> Spaces:
    """`spaces`, with the signal `action_mask` only if the environment gives one."""
    if "action_mask" not in spaces.signals or observed_mask(spaces):
        return spaces
    with contextlib.suppress(UsageError, NotImplementedError):  # It may only declare its spaces.
        if reset()["action_mask"].any():
            return spaces
    signals = tuple(name for name in spaces.signals if name != "action_mask")
    return dataclasses.replace(spaces, signals=signals)
