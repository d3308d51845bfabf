"""The objective and the constraint that a user can give the planner."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfwm.config.imports import import_callable, value_of
from tfwm.config.schema import Config
from tfwm.contracts import State, WorldModel
from tfwm.core.errors import UsageError


class Move(NamedTuple):
    """One imagined step of N plans."""

    state: State
    action: tf.Tensor  # [N, A], encoded
    reached: State
    context: tf.Tensor  # [N, C]


Measure = Callable[[Move], tf.Tensor]
"""Gives one number for each plan, [N]."""


class UserFunction:
    """The `(observation, action, context) -> [N]` that the config names under `key`."""

    _holds_nothing = True

    def __init__(self, config: Config, key: str) -> None:
        self.key, self.function = key, import_callable(value_of(config, key), key)

    def __call__(self, observation: Any, action: Any, context: tf.Tensor) -> tf.Tensor:
        try:
            value = tf.cast(self.function(observation, action, context), tf.float32)
        except Exception as error:
            width = context.shape[1]
            advice = "" if width else " If it reads one, set mppi.context or give predict context=."
            raise UsageError(
                f"{self.key} failed on a context of {width} entries.{advice} It must be TensorFlow "
                "code that takes (observation, action, context), each with N rows in front. "
                f"It raised {type(error).__name__}: {error}"
            ) from error
        if value.shape.rank != 1 or not value.shape.is_compatible_with(context.shape[:1]):
            raise UsageError(
                f"{self.key} returned the shape {value.shape}. It must return one number for each "
                "row, [N]: sum or take the maximum over any other axis."
            )
        return value

    def of_moves(self, model: WorldModel) -> Measure:
        """Applies it to what `model` expects to see after a move, in the environment's units."""
        units = model.shapes.units
        assert units is not None

        def measure(move: Move) -> tf.Tensor:
            observation = units.decode_observation(model.decode(move.reached))
            return self(observation, units.decode_action(move.action), move.context)

        return measure


def load_planner_function(config: Config, key: str, model: WorldModel) -> Measure | None:
    return UserFunction(config, key).of_moves(model) if value_of(config, key) else None
