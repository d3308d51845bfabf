"""`Agent.world_model`: the model as differentiable functions of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfwm.agents.imagination import Imagination, filter_keys, seeded_keys
from tfwm.api.inputs import (
    by_field,
    forecast_shape,
    read_action,
    read_count,
    read_disturbances,
    read_forecast,
    read_observation,
    read_samples,
    require_disturbances,
)
from tfwm.api.predictions import name_results
from tfwm.contracts import State
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf, Spaces, nest
from tfwm.ops.nests import split_axis
from tfwm.ops.noise import Noise
from tfwm.ops.planning import hold_last


class DifferentiableModel:
    """An agent's world model, for batches in the environment's units. It computes in float32.

    Both methods work eagerly, under `tf.GradientTape` and inside `tf.function`.
    """

    def __init__(self, imagination: Callable[[], Imagination]) -> None:
        self._imagination = imagination  # `Agent.compile` replaces it.

    @tf.autograph.experimental.do_not_convert
    def encode(self, observations: Any, actions: Any = None, disturbances: Any = None) -> State:
        """The state after `observations` [B, T, ...] and the `actions` [B, T - 1, ...] between.

        It is a nest of tensors with B rows. With one observation, no actions are needed. An agent
        with measured `disturbances` needs those beside the actions, [B, T - 1, D].
        """
        imagination = self._imagination()
        spaces = imagination.codec.spaces
        if tf.executing_eagerly():  # Only then are there values to check.
            read_observation(spaces, observations)
        fields = _read_fields(spaces.observation, observations, "observations")
        leading = fields[0].shape[: fields[0].shape.rank - len(spaces.observation[0].shape)]
        if leading.rank != 2 or leading[1] == 0:
            raise UsageError(
                f"observations has the leading shape {leading.as_list()}; expected a batch of "
                "sequences, [B, T]. For one sequence, add an axis in front."
            )
        rows, length = tf.unstack(tf.shape(fields[0])[:2])
        if leading[1] == 1:
            past = tf.zeros([rows, 0, spaces.action_size])
        else:
            past = _read_actions(spaces, actions, "actions")
        between = [leading[0], leading[1] and leading[1] - 1]
        if not past.shape[:-1].is_compatible_with(between):
            raise UsageError(
                f"actions has the leading shape {past.shape[:-1].as_list()}; expected {between}, "
                "one between each two observations."
            )
        if leading[1] != 1 and require_disturbances(spaces, disturbances, "disturbances"):
            if tf.executing_eagerly():
                read_disturbances(spaces, disturbances, past.shape[:-1])
            past = tf.concat([past, tf.cast(disturbances, tf.float32)], -1)
        keys = filter_keys(rows, length)
        return imagination.encode(dict(zip(spaces.observations, fields, strict=True)), past, keys)

    @tf.autograph.experimental.do_not_convert
    def rollout(
        self,
        state: State,
        future_actions: Any,
        *,
        forecast: Any = None,
        samples: int | None = None,
        seed: int | tf.Tensor = 0,
    ) -> dict[str, Any]:
        """What `Agent.imagine` returns, and the model's `features` [B, H, F], as tensors.

        Args:
            state: What `encode` returned.
            future_actions: [B, H, ...], or [B, P, H, ...] for P plans. Only B may be unknown.
            forecast: [B, H, D], the measured disturbances. The last row is held.
            samples: As for `Agent.imagine`.
            seed: A whole number, or a tensor of one.
        """
        imagination = self._imagination()
        spaces = imagination.codec.spaces
        _require_state(state, imagination.model.initial(1))
        first = tf.nest.flatten(state)[0]
        future = _read_actions(spaces, future_actions, "future_actions")
        batch, sizes = future.shape[:-1][:1], future.shape[1:-1].as_list()
        if not (len(sizes) in (1, 2) and all(sizes) and batch.is_compatible_with(first.shape[:1])):
            raise UsageError(
                f"future_actions has the leading shape {future.shape[:-1].as_list()}; expected "
                f"[B, H] or [B, P, H], where the state's B is {first.shape[0]}, and P and H are "
                "known and 1 or more."
            )
        count, horizon = [1, *sizes][-2:]
        samples = read_samples(samples, (first.shape[0] or 1) * count * imagination.row_bytes)
        if tf.is_tensor(seed):
            noise = Noise(tf.cast(seed, tf.int32))
        else:
            noise = Noise.from_seed(read_count("seed", seed))
        keys = seeded_keys(noise, tf.shape(first)[0], horizon)
        plans = tf.reshape(future, [-1, count, horizon, future.shape[-1]])
        if require_disturbances(spaces, forecast, "forecast"):
            ahead = hold_last(_read_forecast(spaces, forecast, first.shape[0]), horizon)
            plans = tf.concat([plans, ahead[:, None] + tf.zeros_like(plans[..., :1])], -1)
        rows = imagination.rollout(state, plans, keys, samples, features=True)
        rows = split_axis(rows, -1, count) if len(sizes) == 2 else rows
        observations = nest(spaces.observation, [rows[key] for key in spaces.observations])
        return name_results(spaces, observations, rows)


def _require_state(state: Any, like: State) -> None:
    def sizes(nest: Any) -> list[Any]:
        return [x.shape[1:].as_list() if tf.is_tensor(x) else None for x in tf.nest.flatten(nest)]

    if type(state) is not type(like) or sizes(state) != sizes(like):
        raise UsageError("state must be what this agent's world_model.encode returned.")


def _read_forecast(spaces: Spaces, forecast: Any, rows: int | None) -> tf.Tensor:
    """[B or 1, T, D]."""
    if tf.executing_eagerly():
        read_forecast(spaces, forecast, (rows,))
    forecast = tf.cast(tf.convert_to_tensor(forecast), tf.float32)
    forecast_shape(spaces, forecast.shape, (rows,))
    while forecast.shape.rank < 3:
        forecast = tf.expand_dims(forecast, -2)
    return forecast


def _read_actions(spaces: Spaces, actions: Any, name: str) -> tf.Tensor:
    """Raw and flat, without disturbances."""
    spaces = spaces.controls()
    if actions is None:
        raise UsageError(f"The world model needs {name}.")
    if tf.executing_eagerly():
        read_action(spaces, actions, name, None)
    parts = []
    for leaf, x in zip(spaces.action, _read_fields(spaces.action, actions, name), strict=True):
        leading = tf.unstack(tf.shape(x))[: x.shape.rank - len(leaf.shape)]
        parts.append(tf.reshape(tf.cast(x, tf.float32), [*leading, leaf.size]))
    return tf.concat(parts, -1)


def _read_fields(leaves: Sequence[Leaf], value: Any, name: str) -> list[tf.Tensor]:
    fields, value = [], by_field(leaves, value)
    for leaf in leaves:
        where = f"{name} {leaf.label}".strip()
        try:
            x = tf.cast(tf.convert_to_tensor(leaf.pick(value)), leaf.stored_dtype)
            x.shape[x.shape.rank - len(leaf.shape) :].assert_is_compatible_with(leaf.shape)
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(
                f"Expected {where} to hold numbers of shape {list(leaf.shape)}: {error}"
            ) from error
        fields.append(x)
    return fields
