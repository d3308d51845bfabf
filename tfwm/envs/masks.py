"""Keeps the choices that an environment's `action_mask` forbids from ever reaching it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfwm.core.rows import Array
from tfwm.core.spaces import Spaces, bounds


class ActionMask:
    """The latest mask of one environment.

    Attributes:
        allowed: One flag for each value of each choice, side by side. Where the environment gives
            no mask, or one that leaves a choice with no value, all of them are set.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._sizes = spaces.choices
        self._starts = np.cumsum([0, *self._sizes[:-1]])
        self._entries = np.flatnonzero(spaces.is_choice)
        self._lowest = bounds(spaces.action)[0][self._entries]
        self._everything = self.allowed = np.ones(sum(self._sizes), bool)

    def read(self, observation: Any, info: Any) -> None:
        """The observation's mask comes first."""
        self.allowed = self._everything
        given = [x.get("action_mask") for x in (observation, info) if isinstance(x, Mapping)]
        if not (given := [mask for mask in given if mask is not None]):
            return
        flat = flatten_mask(given[0])[0]
        if flat.shape != self.allowed.shape:
            warnings.warn(
                f"The action_mask is ignored: it has {flat.size} entries, and the space needs "
                f"{self.allowed.size}, one for each value of each choice.",
                stacklevel=2,
            )
            return
        self.allowed = flat | np.repeat(~np.logical_or.reduceat(flat, self._starts), self._sizes)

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


def flatten_mask(mask: Any, rows: int = 1) -> Array:
    """[rows, K], from one array, or from one for each choice as Gymnasium has them."""
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask))
    is_nested = isinstance(mask, list) or getattr(mask, "dtype", None) == np.dtype(object)
    if isinstance(mask, tuple) or (is_nested and rows == 1):
        parts = [flatten_mask(part, rows) for part in mask if part is not None]
        return np.concatenate([np.zeros([rows, 0], bool), *parts], -1)
    return np.reshape(mask, [rows, -1]) > 0
