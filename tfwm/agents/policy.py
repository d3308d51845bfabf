"""The pure function that collection, evaluation, `predict` and export all call."""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.agents.codec import Codec
from tfwm.agents.observation_codec import Columns
from tfwm.contracts import Controller
from tfwm.core.rows import Array, Rows
from tfwm.nn.actions import perturb
from tfwm.nn.execution import Execution
from tfwm.ops.nests import clear, each, select
from tfwm.ops.noise import held

_HALF = 2**16  # A 32-bit key is kept as two halves, each exact in float32.


class Policy:
    """`(observation, state, is_first) -> (action, state)`, in the task's own units.

    The state is float32 [B, state_size], zeros to begin: the row's random key, its last action,
    its recent observations and the controller's carry.

    Args:
        restarts: Whether each episode restarts the random stream, making it repeatable. It
            restarts from `first_key`, which is zero unless an evaluation gives one per episode.
        action_noise: See `perturb`.
        hold: The most decisions for which the same noise is used. See `held`.
    """

    def __init__(
        self,
        codec: Codec,
        controller: Controller,
        execution: Execution,
        *,
        restarts: bool,
        action_noise: float = 0.0,
        hold: int = 1,
    ) -> None:
        self.codec, self.controller, self.execution = codec, controller, execution
        self.restarts, self.action_noise, self.hold = restarts, action_noise, hold
        spaces = codec.spaces
        self.observation_specs = {
            key: tf.TensorSpec([None, *leaf.shape], leaf.stored_dtype, key)
            for key, leaf in spaces.observations.items()
        }
        blank = each(
            lambda spec: tf.zeros([1, *spec.shape[1:]], spec.dtype), self.observation_specs
        )
        frames = [codec.observations.encode(blank) for _ in range(codec.history - 1)]
        self._layout = (tf.zeros([1, codec.shapes.action]), frames, controller.initial(1))
        self._sizes = [math.prod(part.shape) for part in tf.nest.flatten(self._layout)]
        self.state_size = 2 + sum(self._sizes)
        self.state_spec = tf.TensorSpec([None, self.state_size], tf.float32, "state")
        per_row = (tf.TensorSpec([None], dtype) for dtype in (tf.bool, tf.int32))
        self._signature = [self.observation_specs, self.state_spec, *per_row]
        self._dtypes = [spec.dtype for spec in tf.nest.flatten(self._signature)]

    def initial(self, rows: int) -> Array:
        return np.zeros([rows, self.state_size], np.float32)

    def reseed(self, state: Array, rng: np.random.Generator) -> Array:
        """A copy of `state` in which each row has a fresh random stream."""
        halves = rng.integers([-_HALF // 2, 0], [_HALF // 2, _HALF], size=(len(state), 2))
        return np.hstack([halves, state[:, 2:]], dtype=np.float32)

    def __call__(
        self, rows: Rows, state: Array, is_first: Array, first_key: Array | None = None
    ) -> tuple[Array, Array]:
        """Acts on the observation columns of `rows` [B, ...]. Returns NumPy arrays."""
        observation = {key: rows[key] for key in self.observation_specs}
        first_key = np.zeros(len(state), np.int32) if first_key is None else first_key
        inputs = tf.nest.flatten((observation, state, is_first, first_key))
        pairs = zip(inputs, self._dtypes, strict=True)
        if tf.config.functions_run_eagerly():
            tensors = [tf.constant(*pair) for pair in pairs]
            outputs = self.step(*tf.nest.pack_sequence_as(self._signature, tensors))
            return outputs[0].numpy(), outputs[1].numpy()
        # The public call spends longer on binding its arguments than a small policy takes.
        graph = self._graph
        action, state = graph._call_flat([tf.constant(*x) for x in pairs], graph.captured_inputs)
        return action.numpy(), state.numpy()

    @functools.cached_property
    def _graph(self) -> Any:
        return self.compiled.get_concrete_function()

    @functools.cached_property
    def compiled(self) -> Any:
        return self.execution.compile(self.step, self._signature, acting=True)

    def step(
        self, columns: Columns, state: tf.Tensor, is_first: tf.Tensor, first_key: tf.Tensor = 0
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The graph itself. The action is raw and flat, [B, action_size]."""
        codec = self.codec
        key, memory = self._unpack(state)
        previous, frames, carry = clear(is_first, memory)
        key = (tf.where(is_first, first_key, key) if self.restarts else key) + 1
        noise = held(key, self.hold).split("policy")

        newest = codec.observations.encode(columns)
        frames = [*(select(is_first, newest, frame) for frame in frames), newest]
        action, carry = self.controller.act(carry, codec.stack(frames), previous, noise)
        if self.action_noise:
            action = perturb(codec.shapes, action, self.action_noise, noise.split("perturb"))
        raw = codec.actions.decode(action)
        # The model must hear of the action that is executed: after noise, clipping and masking.
        return raw, self._pack(key, (codec.encode_action(raw), frames[1:], carry))

    def with_previous(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`state` as if the raw `action` [B, action_size] had been executed instead."""
        rest = state[:, 2 + self.codec.shapes.action :]
        return tf.concat([state[:, :2], self.codec.encode_action(action), rest], -1)

    def _unpack(self, state: tf.Tensor) -> tuple[tf.Tensor, Any]:
        halves, *parts = tf.split(state, [2, *self._sizes], -1)
        halves = tf.cast(halves, tf.int32)
        memory = each(
            lambda like, x: tf.cast(tf.reshape(x, [-1, *like.shape[1:]]), like.dtype),
            self._layout,
            tf.nest.pack_sequence_as(self._layout, parts),
        )
        return halves[:, 0] * _HALF + halves[:, 1], memory

    def _pack(self, key: tf.Tensor, memory: Any) -> tf.Tensor:
        high = tf.bitwise.right_shift(key, 16)
        halves = tf.stack([high, key - high * _HALF], -1)
        pairs = zip([halves, *tf.nest.flatten(memory)], [2, *self._sizes], strict=True)
        return tf.concat([tf.reshape(tf.cast(x, tf.float32), [-1, n]) for x, n in pairs], -1)
