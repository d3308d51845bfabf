"""The pure function that collection, evaluation, `predict` and export all call."""

import copy
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.agents.flat_state import HALF, FlatState
from tfwm.contracts import Anchor, Controller, State
from tfwm.core.rows import Array, Rows
from tfwm.execution.graphs import Execution
from tfwm.nn.actions import allowed_entries, perturb, restrict
from tfwm.ops.nests import clear, each, select
from tfwm.ops.noise import held
from tfwm.ops.planning import hold_last
from tfwm.preprocess.codec import Codec
from tfwm.preprocess.observations import Columns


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
        self._flat = FlatState((tf.zeros([1, codec.shapes.action]), frames, controller.initial(1)))
        self.state_size = self._flat.size
        self.state_spec = tf.TensorSpec([None, self.state_size], tf.float32, "state")
        per_row = (tf.TensorSpec([None], dtype) for dtype in (tf.bool, tf.int32))
        columns = dict(self.observation_specs)
        if codec.shapes.masked:
            columns["action_mask"] = tf.TensorSpec([None, sum(spaces.choices)], tf.bool)
        self._signature = [columns, self.state_spec, *per_row]
        self._dtypes = [spec.dtype for spec in tf.nest.flatten(self._signature)]
        self.context_size = len(controller.context or ())  # Or that of the last one passed.
        self.planning = controller.planning
        self.previews = self.planning.previews  # Or whether the last one had several steps.
        self.leaves_bounds = self.planning.limited and spaces.bounds_from_data
        self._given: Rows = {}
        self._graphs: dict[Any, Any] = {}  # By the names and shapes of what is given.

    def given(self, **inputs: Array) -> "Policy":
        """This policy with further arguments of `step`. They share what is compiled.

        Each has B rows in front, or one for all.
        """
        if (context := inputs.get("context")) is not None:
            self.context_size = context.shape[-1]
            self.previews = self.planning.previews or (context.ndim == 3 and context.shape[1] > 1)
        other = copy.copy(self)
        other._given = {}
        for name, x in (self._given | inputs).items():
            if name != "knows_last" and (horizon := self.planning.horizon):
                # At the plan's own length, so that one graph serves them all.
                x = np.take(x if x.ndim == 3 else x[:, None], range(horizon), 1, mode="clip")
            other._given[name] = x
        return other

    def initial(self, rows: int) -> Array:
        return np.zeros([rows, self.state_size], np.float32)

    def reseed(self, state: Array, rng: np.random.Generator) -> Array:
        """A copy of `state` in which each row has a fresh random stream."""
        halves = rng.integers([-HALF // 2, 0], [HALF // 2, HALF], size=(len(state), 2))
        return np.hstack([halves, state[:, 2:]], dtype=np.float32)

    def __call__(
        self, rows: Rows, state: Array, is_first: Array, first_key: Array | None = None
    ) -> tuple[Array, Array]:
        """Acts on the observation columns of `rows` [B, ...]. Returns NumPy arrays."""
        if self.codec.shapes.masked and "action_mask" not in rows:
            rows = self.codec.spaces.with_signals(rows)
        observation = {key: rows[key] for key in self._signature[0]}
        first_key = np.zeros(len(state), np.int32) if first_key is None else first_key
        inputs = tf.nest.flatten((observation, state, is_first, first_key))
        pairs = zip(inputs, self._dtypes, strict=True)
        tensors = [tf.constant(*pair) for pair in pairs]
        given = {
            name: tf.constant(np.broadcast_to(x, [len(state), *x.shape[1:]]))
            for name, x in sorted(self._given.items())
        }
        if tf.config.functions_run_eagerly():
            outputs = self.step(*tf.nest.pack_sequence_as(self._signature, tensors), **given)
            return outputs[0].numpy(), outputs[1].numpy()
        # The public call spends longer on binding its arguments than a small policy takes.
        graph = self._graph(given)
        action, state = graph._call_flat([*tensors, *given.values()], graph.captured_inputs)
        return action.numpy(), state.numpy()

    def _graph(self, given: Columns) -> Any:
        key = tuple((name, *x.shape[1:]) for name, x in given.items())
        if key not in self._graphs:
            function = self.compiled
            if given:
                specs = each(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), given)
                function = self.execution.compile(
                    lambda *x: self.step(*x[:-1], **x[-1]), [*self._signature, specs], acting=True
                )
            self._graphs[key] = function.get_concrete_function()
        return self._graphs[key]

    @functools.cached_property
    def compiled(self) -> Any:
        return self.execution.compile(self.step, self._signature, acting=True)

    def step(
        self,
        columns: Columns,
        state: tf.Tensor,
        is_first: tf.Tensor,
        first_key: tf.Tensor = 0,
        context: tf.Tensor | None = None,
        blind: tf.Tensor | None = None,
        forecast: tf.Tensor | None = None,
        knows_last: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The graph itself. The action is raw and flat, [B, action_size].

        Args:
            context: [B, C], or for a planner also [B, T, C]. Its last row is held.
            blind: The rows [B] whose observation is missing, if the controller `coasts`.
            forecast: The disturbances from now on, [B, T, D]. Its last row is held.
            knows_last: The rows [B] whose state came from `with_previous`. A planner's first move
                starts from that action, also where an episode begins.
        """
        codec = self.codec
        key, memory = self._flat.unpack(state)
        previous, frames, carry = clear(is_first, memory)
        key = (tf.where(is_first, first_key, key) if self.restarts else key) + 1
        noise = held(key, self.hold).split("policy")

        newest = codec.observations.encode(columns)
        if blind is not None and frames:
            newest = select(blind, frames[-1], newest)
        frames = [*(select(is_first, newest, frame) for frame in frames), newest]
        given: dict[str, Any] = {} if blind is None else {"blind": blind}
        horizon = self.planning.horizon
        if self.controller.context is not None:
            usual = tf.zeros_like(state[:, :1]) + tf.constant([self.controller.context], tf.float32)
            context = usual if context is None else context
            if horizon:
                context = hold_last(
                    context if context.shape.rank == 3 else context[:, None], horizon
                )
            given["context"] = context
        if forecast is not None:
            unset = [[0, 0], [0, 0], [codec.spaces.controls().action_size, 0]]
            given["forecast"] = codec.encode_action(tf.pad(hold_last(forecast, horizon), unset))
        is_known = ~is_first if knows_last is None else ~is_first | knows_last
        last = clear(~is_known, memory[0])
        if self.planning.anchored:
            given["anchor"] = Anchor(last, tf.cast(is_known, tf.float32), is_first)
        observation = codec.stack(frames)
        if codec.shapes.masked:
            observation["action_mask"] = codec.action_mask(columns)
        action, carry = self.controller.act(carry, observation, previous, noise, **given)
        if self.action_noise:
            action = perturb(codec.shapes, action, self.action_noise, noise.split("perturb"))
        if codec.shapes.masked:
            allowed = allowed_entries(codec.shapes, observation["action_mask"])
            action = restrict(codec.shapes, action, allowed, noise.split("restrict"))
        raw = codec.actions.decode(action, last if self.leaves_bounds else None)
        # The model must hear of the action that is executed: after noise, clipping and masking.
        return raw, self._flat.pack(key, (codec.encode_action(raw), frames[1:], carry))

    def with_previous(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """`state` as if the raw and flat `action` had been executed. It has no disturbances."""
        if disturbances := self.codec.spaces.disturbances:
            action = tf.concat([action, self.last_action(state)[:, -disturbances:]], -1)
        rest = state[:, 2 + self.codec.shapes.action :]
        return tf.concat([state[:, :2], self.codec.encode_action(action), rest], -1)

    def last_action(self, state: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        """Raw and flat. In a state of zeros, the middle of each range and each first choice.

        A choice that `mask` now forbids becomes the first that it allows.
        """
        shapes = self.codec.shapes
        action = state[:, 2 : 2 + shapes.action]
        if mask is not None:
            action += 2 * (allowed_entries(shapes, mask) - 1)
        return self.codec.actions.decode(action, action if self.leaves_bounds else None)

    def nest_action(self, action: Array) -> Any:
        """A raw and flat one as users get it."""
        spaces = self.codec.spaces.controls()
        return spaces.nest_action(action[..., : spaces.action_size], clip=not self.leaves_bounds)

    def carry(self, state: tf.Tensor) -> State:
        """The controller's part of `state`."""
        return self._flat.unpack(state)[1][2]

    def novelty(self, state: tf.Tensor) -> tf.Tensor:
        """[B], of the action that was chosen with `state`, if the controller has a `novelty`."""
        assert self.controller.novelty
        action, _, carry = self._flat.unpack(state)[1]
        return self.controller.novelty(carry, action)
