"""The objective and the constraint that a user can give the planner."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tfwm.config.imports import import_callable, value_of
from tfwm.config.schema import Config
from tfwm.contracts import Observation, Shapes, State, WorldModel
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.nn.normalizers import squash, unsquash
from tfwm.ops.nests import merge_axes, repeat_rows, split_axis

Context: TypeAlias = tf.Tensor | tuple[()]
"""Empty if it has no entries, since runtimes differ in how they reshape such a tensor."""


class Move(NamedTuple):
    """One imagined step of N plans."""

    observation: Observation  # The one that the model expects after it.
    action: tf.Tensor  # [N, A], encoded
    context: Context  # [N, C]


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
        """Applies it in the environment's units."""
        units = model.shapes.units
        assert units is not None

        def measure(move: Move) -> tf.Tensor:
            observation, context = units.decode_observation(move.observation), move.context
            if not tf.is_tensor(context):
                context = tf.zeros([tf.shape(move.action)[0], 0])
            return self(observation, units.decode_action(move.action), context)

        return measure


def load_planner_function(config: Config, key: str, model: WorldModel) -> Measure | None:
    return UserFunction(config, key).of_moves(model) if value_of(config, key) else None


def point_of(model: WorldModel, reached: State, action: tf.Tensor) -> tf.Tensor:
    """[N, Z]: a move's vector in stds, and its action. Both are linear in the task's units."""
    return tf.concat([unsquash(model.decode(reached)["vector"]), action], -1)


def measure_at(measure: Measure, shapes: Shapes, points: tf.Tensor, context: Context) -> tf.Tensor:
    """[N], at `points` [N, Z] such as `point_of` gives."""
    vector, action = tf.split(points, [shapes.vector, shapes.action], -1)
    return measure(Move({"vector": squash(vector)}, action, context))


def measure_around(
    measure: Measure, shapes: Shapes, points: tf.Tensor, steps: Array, context: Context
) -> tf.Tensor:
    """[N, K], at each of `points` [N, Z] plus each of `steps` [K, Z]."""
    around, context = merge_axes(points[:, None] + steps), repeat_rows(context, len(steps))
    return split_axis(measure_at(measure, shapes, around, context), -1, len(steps))
