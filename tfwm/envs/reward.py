"""A reward function of the user's, in place of the task's own."""

import inspect
from collections.abc import Callable

import numpy as np

from tfwm.config.imports import import_callable
from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Rows
from tfwm.core.spaces import Spaces


def load_reward(reference: str, spaces: Spaces) -> Callable[[Rows], float]:
    """Turns the function `(observation, action) -> float` at `reference` into one of a single row.

    It receives native types, and the observation that the action led to.
    """
    function = import_callable(reference, "reward")
    try:
        inspect.signature(function).bind("observation", "action")
    except TypeError as error:
        raise UsageError(
            f"The reward '{reference}' must take (observation, action): {error}."
        ) from error

    def reward(row: Rows) -> float:
        value = function(spaces.nest_observation(row), spaces.nest_action(row["action"]))
        number = read_reward(value, f"the reward '{reference}'")
        if not is_storable(number):
            raise RunError(f"The reward '{reference}' returned {number}; it must be finite.")
        return number

    return reward


def read_reward(value: object, source: str) -> float:
    """A reward as a float, also if it comes as an array of one element."""
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError) as error:
        raise UsageError(f"Expected one number from {source}, but received {value!r}.") from error


def is_storable(reward: float) -> bool:
    """Whether a reward is still finite as a float32."""
    return abs(reward) < 3.4e38
