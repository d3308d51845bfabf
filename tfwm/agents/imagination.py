"""The world model as a simulator, in the environment's units."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.contracts import State, WorldModel
from tfwm.core.images import sized_like
from tfwm.core.rows import Array, Rows, index_rows, stack_rows
from tfwm.core.spaces import Leaf
from tfwm.execution.graphs import Execution, few_rows
from tfwm.execution.loops import scan
from tfwm.ops.nests import each, repeat_rows, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.preprocess.codec import Codec
from tfwm.preprocess.costs import PenaltyHead
from tfwm.preprocess.observations import Columns

STD = "std/"  # Begins the name of each column that holds another's spread.


class Imagination:
    """Steps an agent's world model for rows [B] and decodes what it expects to see.

    Actions are raw and flat. Each step gives the state and one row: the observation's columns,
    `reward`, `continuation`, the chance that the task goes on, and `novelty` if the model has it.

    Attributes:
        encode, rollout: `_encode` and `_rollout` as graphs that a tape can cross: without XLA.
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
        self.row_bytes = codec.spaces.row_bytes + 4 * sum(
            math.prod(part.shape) for part in tf.nest.flatten(model.initial(1))
        )
        self._compiled_observe = execution.compile(self._observe, acting=True)
        self._compiled_step = execution.compile(self.advance, acting=True)
        self._compiled_rollout = execution.compile(self._rollout, acting=True)
        self.encode = tf.function(_in_float32(self._encode), autograph=False, reduce_retracing=True)
        self.rollout = execution.link(_in_float32(self._rollout))

    def observe(
        self, state: State | None, rows: Rows, keys: Array, *, likeliest: bool = False
    ) -> tuple[State, Rows]:
        """Filters a real observation, and the `action` that led to it unless `state` is None."""
        columns = {key: rows[key] for key in self.codec.spaces.observations}
        weight = np.float32(state is not None)
        state = self.model.initial(len(keys)) if state is None else state
        state, row = self._compiled_observe(state, rows["action"], weight, columns, keys, likeliest)
        return state, each(np.array, row)

    def step(self, state: State, action: Array, rng: np.random.Generator) -> tuple[State, Rows]:
        """Imagines what `action` [B, action_size] leads to."""
        state, row = self._compiled_step(state, action, draw_keys(rng, len(action)))
        return state, each(np.array, row)

    def run(self, state: State, plans: Array, keys: Array, samples: int | None) -> Rows:
        """`_rollout` in one compiled loop, without the features."""
        horizon = plans.shape[2]
        spare = 2 ** (horizon - 1).bit_length() - horizon  # Or each horizon would compile anew.
        plans = np.pad(plans, [(0, 0), (0, 0), (0, spare), (0, 0)])
        keys = np.pad(keys, [(0, 0), (0, spare)])
        rows = self._compiled_rollout(state, plans, keys, samples, features=False)
        return each(lambda x: x.numpy()[:, :horizon], rows)

    def open_loop(self, rows: Rows, observed: int, rng: np.random.Generator) -> Rows:
        """Predicts windows [B, T, ...] from their first `observed` observations and all actions."""
        state, predictions = None, []
        for time, action in enumerate(rows["action"].swapaxes(0, 1)):
            if time < observed:
                keys = draw_keys(rng, len(action))
                state, row = self.observe(state, index_rows(rows, np.s_[:, time]), keys)
            else:
                state, row = self.step(state, action, rng)
            predictions.append(sized_like(row, index_rows(rows, np.s_[:, 0]), 1))
        return {key: column.swapaxes(0, 1) for key, column in stack_rows(predictions).items()}

    def estimate(
        self, state: State, encoded_action: tf.Tensor, columns: Columns, keys: tf.Tensor
    ) -> State:
        """The graph of one step of the filter, to the state that the agent would act on."""
        observation = self.codec.observations.encode(columns)
        return self.model.estimate(state, encoded_action, observation, Noise(keys))

    def advance(self, state: State, action: tf.Tensor, keys: tf.Tensor) -> tuple[State, Columns]:
        """The graph of one imagined step."""
        action = self.codec.encode_action(action)
        reached = self.model.transition(state, action, Noise(keys))
        return reached, self._describe(state, action, reached)

    def _observe(
        self,
        state: State,
        action: tf.Tensor,
        action_weight: tf.Tensor,
        columns: Columns,
        keys: tf.Tensor,
        likeliest: bool,
    ) -> tuple[State, Columns]:
        action = action_weight * self.codec.encode_action(action)
        observe = self.model.estimate if likeliest else self.model.observe
        reached = observe(state, action, self.codec.observations.encode(columns), Noise(keys))
        return reached, self._describe(state, action, reached)

    def _describe(self, state: State, action: tf.Tensor, reached: State) -> Columns:
        model, codec = self.model, self.codec
        reward, discount = model.outcome(state, action, reached)
        row = codec.observations.decode(model.decode(reached))
        if self._penalty:
            reward += self._penalty(model.features(state), action, model.features(reached))
        row["continuation"] = tf.math.divide_no_nan(discount, model.discount(state))
        row["reward"] = codec.rewards.decode(reward, row["continuation"])
        if model.knows_limits:
            row["novelty"] = model.novelty(state, action)
        return row

    def _encode(self, columns: Columns, actions: tf.Tensor, keys: tf.Tensor) -> State:
        """The state after `columns` and `keys` [B, T, ...], with the `actions` between them."""
        actions = tf.pad(self.codec.encode_action(actions), [[0, 0], [1, 0], [0, 0]])
        inputs, length = swap_axes((actions, columns, keys)), tf.shape(keys)[1]

        def step(time: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
            reached = self.estimate(state, *each(lambda x: x[time], inputs))
            return time + 1, _shaped_like(reached, state)

        start = (0, self.model.initial(tf.shape(keys)[0]))
        return tf.while_loop(lambda t, _: t < length, step, start, maximum_iterations=length)[1]

    def _rollout(
        self, state: State, plans: tf.Tensor, keys: tf.Tensor, samples: int | None, features: bool
    ) -> Columns:
        """Rows [B * P, H, ...] for `plans` [B, P, H, A]. The P plans share their `keys` [B, H].

        With `samples`, each column is the mean of that many futures, beside its spread under `STD`.
        """
        leaves, count, copies = self.codec.spaces.observations, plans.shape[1], samples or 1

        def step(state: State, inputs: tuple[tf.Tensor, tf.Tensor]) -> tuple[State, Columns]:
            action, keys = inputs
            keys = Noise(keys).expand(samples).keys if samples else keys
            keys = tf.reshape(repeat_rows(keys, count), [-1])
            reached, row = self.advance(state, repeat_rows(action, copies), keys)
            if features:
                row["features"] = self.model.features(reached)
            row = each(lambda x: tf.cast(x, tf.float32), row)
            if samples:
                for key, values in split_axis(row, -1, samples).items():
                    row[key], spread = _mean_and_spread(values, leaves.get(key))
                    if key in (*leaves, "reward"):
                        row[STD + key] = spread
            return _shaped_like(reached, state), row

        state = repeat_rows(state, count * copies)
        inputs = swap_axes((tf.reshape(plans, [-1, *plans.shape[2:]]), keys))
        like = step(state, each(lambda x: x[0], inputs))[1]
        rows = swap_axes(scan(step, state, inputs, like))
        for key, leaf in leaves.items():
            if leaf.stored_dtype != "float32":
                rows[key] = tf.cast(tf.round(rows[key]), leaf.stored_dtype)
        return rows


def draw_keys(rng: np.random.Generator, *shape: int) -> Array:
    return rng.integers(2**31, size=shape, dtype=np.int32)


def seeded_keys(seed: Noise, rows: int | tf.Tensor, steps: int | tf.Tensor) -> tf.Tensor:
    """[rows, steps], in a graph too. A key stays the same with more rows or steps."""
    return seed.expand(rows).expand(steps).keys


def filter_keys(rows: int | tf.Tensor, steps: int | tf.Tensor) -> tf.Tensor:
    """Fixed ones, for a model whose estimate of its state is a sample."""
    return seeded_keys(Noise.from_seed(0).split("filter"), rows, steps)


def _mean_and_spread(values: tf.Tensor, leaf: Leaf | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Of [B, N, ...] over N. For a choice, the most frequent value and the share that differs."""
    if leaf and leaf.kind == "discrete":
        low = np.reshape(leaf.low, leaf.shape).astype(np.float32)
        shares = tf.reduce_mean(tf.one_hot(tf.cast(values - low, tf.int32), max(leaf.choices)), 1)
        return tf.cast(tf.argmax(shares, -1), tf.float32) + low, 1 - tf.reduce_max(shares, -1)
    mean = tf.reduce_mean(values, 1)
    variance = tf.reduce_mean(tf.square(values - mean[:, None]), 1)
    is_flat = tf.equal(variance, 0)  # There, the root's gradient would make all others NaN.
    return mean, tf.where(is_flat, 0.0, tf.sqrt(tf.where(is_flat, 1.0, variance)))


def _shaped_like(reached: State, state: State) -> State:
    """A loop's state must keep its shape, also where only some inputs have a known batch size."""
    return each(lambda new, old: tf.ensure_shape(new, old.shape), reached, state)


def _in_float32(function: Any) -> Any:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with few_rows():
            return function(*arguments, **keywords)

    return call
