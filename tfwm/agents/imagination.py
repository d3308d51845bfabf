"""The world model as a simulator, in the environment's units."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.contracts import State, WorldModel
from tfwm.core.images import sized_like
from tfwm.core.rows import Array, Rows, index_rows, stack_rows
from tfwm.execution.graphs import Execution
from tfwm.ops.noise import Noise
from tfwm.preprocess.codec import Codec
from tfwm.preprocess.costs import PenaltyHead
from tfwm.preprocess.observations import Columns


class Imagination:
    """Steps an agent's world model for rows [B] and decodes what it expects to see.

    Each step returns the state and one row: the observation's columns, `reward`, and
    `continuation`, the chance that the task goes on.
    """

    def __init__(
        self,
        model: WorldModel,
        codec: Codec,
        execution: Execution,
        penalty: PenaltyHead | None = None,
    ) -> None:
        self._penalty = penalty
        self.model, self.codec = model, codec
        self._compiled = execution.compile(self._step, acting=True)

    def observe(
        self, state: State | None, rows: Rows, rng: np.random.Generator
    ) -> tuple[State, Rows]:
        """Filters a real observation, and the `action` that led to it unless `state` is None."""
        columns = {key: rows[key] for key in self.codec.spaces.observations}
        size = len(rows["action"])
        weight = np.float32(state is not None)
        state = self.model.initial(size) if state is None else state
        return self._run(state, rows["action"], _keys(rng, size), weight, columns)

    def step(
        self, state: State, action: Array, rng: np.random.Generator, alike: int = 1
    ) -> tuple[State, Rows]:
        """Imagines what the raw `action` [B, action_size] leads to.

        Each run of `alike` rows meets the same noise, so that only their actions set them apart.
        """
        keys = np.repeat(_keys(rng, len(action) // alike), alike)
        return self._run(state, action, keys, np.float32(1), None)

    def open_loop(self, rows: Rows, observed: int, rng: np.random.Generator) -> Rows:
        """Predicts windows [B, T, ...] from their first `observed` observations and all actions."""
        state, predictions = None, []
        for time in range(rows["action"].shape[1]):
            if time < observed:
                state, row = self.observe(state, index_rows(rows, np.s_[:, time]), rng)
            else:
                state, row = self.step(state, rows["action"][:, time], rng)
            predictions.append(sized_like(row, index_rows(rows, np.s_[:, 0]), 1))
        return {key: column.swapaxes(0, 1) for key, column in stack_rows(predictions).items()}

    def _run(self, state: State, action: Array, keys: Array, *rest: Any) -> Any:
        state, row = self._compiled(state, action, keys, *rest)
        return state, {key: column.numpy() for key, column in row.items()}

    def _step(
        self,
        state: State,
        action: tf.Tensor,
        keys: tf.Tensor,
        action_weight: tf.Tensor,
        columns: Columns | None,
    ) -> tuple[State, Columns]:
        model, codec = self.model, self.codec
        action = action_weight * codec.encode_action(action)
        if columns is None:
            reached = model.transition(state, action, Noise(keys))
        else:
            reached = model.observe(state, action, codec.observations.encode(columns), Noise(keys))
        reward, discount = model.outcome(state, action, reached)
        row = codec.observations.decode(model.decode(reached))
        if self._penalty:
            reward += self._penalty(model.features(state), action, model.features(reached))
        row["continuation"] = tf.math.divide_no_nan(discount, model.discount(state))
        row["reward"] = codec.rewards.decode(reward, row["continuation"])
        return reached, row


def _keys(rng: np.random.Generator, count: int) -> Array:
    return rng.integers(2**31, size=count, dtype=np.int32)
