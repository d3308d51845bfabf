"""All the preprocessing of one task, shared by training, acting and export."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.contracts import Batch, Observation, Shapes, Window
from tfwm.core.masks import observed_mask
from tfwm.core.rows import STORED
from tfwm.core.spaces import Spaces, nest
from tfwm.core.tasks import Task
from tfwm.nn.scope import Scope
from tfwm.ops.nests import by_rows, each, merge_axes, split_axis
from tfwm.preprocess.actions import ActionCodec
from tfwm.preprocess.costs import CostPenalty
from tfwm.preprocess.observations import Columns, ObservationCodec
from tfwm.preprocess.rewards import RewardCodec


class Codec(tf.Module):
    """Encodes a task's rows for the learner.

    Attributes:
        history: How many consecutive observations are stacked on the last axis, oldest first.
        shapes: What the learner sees. With several tasks, each pads with zeros to the largest.
    """

    shapes: Shapes

    def __init__(self, scope: Scope, config: Config, spaces: Spaces, index: int) -> None:
        super().__init__()
        self.spaces, self.index = spaces, index
        self.observations = ObservationCodec(scope, spaces, config.observation)
        self.actions = ActionCodec(spaces, scope / "action")
        self.rewards = RewardCodec(scope, config, spaces)
        self.penalty = CostPenalty(scope / "cost", config) if "cost" in spaces.signals else None
        self.history = method_of(config).history(config, spaces.has_images)
        self.masks_seen = None
        if "action_mask" in spaces.signals:
            self.masks_seen = scope.variable("masks_seen", 0.0, trainable=False)
        self._execution = scope.execution
        self._mask = observed_mask(spaces)
        self._mask_keys = self._mask.keys if self._mask else []

    def update(self, rows: Columns) -> None:
        """Takes windows [B, T, ...] into the running statistics."""
        self.observations.update({key: merge_axes(rows[key]) for key in self.observations.moments})
        self.rewards.update(rows)
        if self.penalty:
            self.penalty.update(rows)
        if self.masks_seen is not None:
            mask = self._execution.gather(tf.cast(rows["action_mask"], tf.float32))
            partial = tf.reduce_max(tf.reduce_max(mask, -1) - tf.reduce_min(mask, -1))
            self.masks_seen.assign(tf.maximum(self.masks_seen, partial))

    @property
    def needs_mask(self) -> bool:
        """Whether it has learned with masks that the observation does not hold."""
        return self.masks_seen is not None and bool(self.masks_seen.numpy()) and not self._mask_keys

    def encode_batch(self, rows: Columns, window: Window) -> Batch:
        """From windows [B, history - 1 + T, ...], whose first rows only fill the history."""
        columns = {key: rows[key] for key in self.spaces.observations}
        size, past = rows["reward"].shape[0], self.history - 1
        times = tf.constant(window.observed or list(range(window.length))) + past
        times = tf.tile(times[None], [size, 1])
        frames: list[Observation] = []
        for _ in range(self.history):
            if past or window.observed:
                columns = {key: tf.gather(rows[key], times, batch_dims=1) for key in columns}
            frames.insert(0, self.observations.encode(merge_axes(columns)))
            # Before an episode's start, its first observation repeats.
            times -= tf.cast(~tf.gather(rows["is_first"], times, batch_dims=1), tf.int32)
        observation = split_axis(self.stack(frames), size, -1)
        rows = {key: x[:, past:] for key, x in rows.items() if x.shape.rank > 1}
        extras = {key.removeprefix(STORED): x for key, x in rows.items() if key.startswith(STORED)}
        if self.shapes.masked:
            masks = {key: rows[key] for key in (*self._mask_keys, "action_mask")}
            extras["action_mask"] = by_rows(self.action_mask, masks)
        flags = rows["is_first"], rows["is_terminal"], rows["is_padding"]
        reward = self.rewards.encode(rows["reward"], *flags[:2])
        if self.penalty:
            extras["penalty"] = self.penalty(rows["cost"])
            reward -= extras["penalty"]
        action = self.encode_action(self.actions.clip(rows["action"]))
        return Batch(observation, action, reward, *flags, extras)

    def action_mask(self, columns: Columns) -> tf.Tensor:
        """[N, K]: the column of that name, or where it is unknown the observation's own mask."""
        rows, size = tf.shape(next(iter(columns.values())))[0], sum(self.spaces.choices)
        observed = tf.zeros([rows, size])
        if self._mask:
            parts = [
                tf.reshape(tf.cast(columns[key], tf.float32), [rows, -1]) for key in self._mask_keys
            ]
            values = tf.gather(tf.concat(parts, -1), self._mask.index, axis=1)
            observed = tf.reshape(tf.cast(values != self._mask.banned, tf.float32), [-1, size])
        if "action_mask" not in columns:
            return observed
        given = tf.cast(columns["action_mask"], tf.float32)
        return tf.where(tf.reduce_max(given, -1, keepdims=True) > 0, given, observed)

    def stack(self, frames: Sequence[Observation]) -> Observation:
        """The learner's observation, from the last `history` encoded ones [N, ...]."""
        observation = each(lambda *parts: tf.concat(parts, -1), *frames)
        if self.shapes.task_actions:
            vector = _pad(observation["vector"], self.shapes.vector)
            return {"vector": vector, "task": tf.fill(tf.shape(vector)[:1], self.index)}
        return observation

    def encode_action(self, action: tf.Tensor) -> tf.Tensor:
        return _pad(self.actions.encode(action), self.shapes.action)

    def decode_observation(self, observation: Observation) -> Any:
        columns = self.observations.decode(observation)
        return nest(self.spaces.observation, [columns[key] for key in self.spaces.observations])

    def decode_action(self, action: tf.Tensor) -> Any:
        leaves = self.spaces.controls().action
        pairs = zip(leaves, self.split_action(self.actions.decode(action)), strict=True)
        return nest(leaves, [tf.cast(part, leaf.stored_dtype) for leaf, part in pairs])

    def split_action(self, action: tf.Tensor) -> list[tf.Tensor]:
        """A raw and flat one [N, action_size] as its fields, without the disturbances."""
        parts = tf.split(action, [leaf.size for leaf in self.spaces.action], -1)
        pairs = zip(self.spaces.controls().action, parts, strict=False)
        return [tf.reshape(part, [-1, *leaf.shape]) for leaf, part in pairs]

    def action_gains(self) -> tf.Tensor:
        return self.actions.gains()

    def reward_gain(self) -> tf.Tensor:
        encoded = self.rewards.encode(tf.constant([0.0, 1.0]), False, False)
        return encoded[1] - encoded[0]


def build_codecs(scope: Scope, config: Config, tasks: Sequence[Task]) -> list[Codec]:
    """A codec for each task, all with the same `shapes`."""
    codecs = [Codec(scope / i, config, task.spaces, i) for i, task in enumerate(tasks)]
    first, side = codecs[0], config.observation.image_size
    channels = first.observations.channels * first.history
    shapes = Shapes(
        vector=max(codec.observations.vector_size for codec in codecs) * first.history,
        image=(side, side, channels) if channels else None,
        continuous=max(codec.actions.continuous for codec in codecs),
        choices=first.actions.choices,
        discounts=tuple(codec.rewards.discount for codec in codecs),
        ending=first.rewards.ending,
        usual_last=first.rewards.usual_last,
        history=first.history,
        cameras=first.observations.cameras,
        units=first,
        masked="action_mask" in first.spaces.signals and len(tasks) == 1,
        penalized=first.penalty is not None,
        disturbances=first.spaces.disturbances,
        rewarded=tasks[0].spaces.rewarded,
        from_data=first.spaces.from_data,
        task_actions=tuple(codec.actions.size for codec in codecs) if len(tasks) > 1 else (),
    )
    for codec in codecs:
        codec.shapes = shapes
    return codecs


def _pad(x: tf.Tensor, width: int) -> tf.Tensor:
    missing = width - x.shape[-1]
    return tf.pad(x, [[0, 0]] * (x.shape.rank - 1) + [[0, missing]]) if missing else x
