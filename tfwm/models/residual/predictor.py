"""The mean of the next readings, and the past that it is predicted from."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Shapes
from tfwm.execution.graphs import read
from tfwm.models.cells import MinGRU
from tfwm.models.residual.linear import RunningARX
from tfwm.nn.layers import Hidden, Output, Style
from tfwm.nn.normalizers import squash
from tfwm.nn.scope import Scope
from tfwm.ops.nests import clear, each, select
from tfwm.ops.noise import Noise
from tfwm.ops.returns import last_break

FURTHEST = 200.0  # Stds. An unstable prediction stops there, and such a reading teaches nothing.
_CLEAR_SHARE, _FAINTEST = 1 / 3, 0.1
_MEMORY_LOUDNESS = 0.25
_CHANCE_SHARE = 0.1  # That much, earlier actions explain by standing in for what is not linear.
_LAGGED_ENTRIES, _MOST_READING_LAGS, _MOST_ACTION_LAGS = 48, 9, 15


class Past(NamedTuple):
    """Lags lie side by side, newest first. A memory that nothing will read may be ()."""

    readings: tf.Tensor  # [N, (1 + L) D], standardised
    actions: tf.Tensor  # [N, K A]
    age: tf.Tensor  # [N, 1], the observations of this episode so far
    memory: Any = ()  # [N, memory]
    cues: Any = ()  # [N, memory / 2]


class Predictor(tf.Module):
    """A linear term, and an ensemble of networks that correct it.

    The members share their matrices and differ in their gains (BatchEnsemble; Wen, Tran and Ba,
    2020), so that a row pays for one member only.

    Attributes:
        cues: A second memory, for the heads alone. The first learns to forget whatever does not
            move the readings, such as a label that decides a later reward.
    """

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        settings, size, action = config.rssm, shapes.vector, shapes.action
        self.size, self.action_size, self.members = size, action, settings.members
        self.lags = min(_LAGGED_ENTRIES // size, _MOST_READING_LAGS)
        self.action_lags = min(max(_LAGGED_ENTRIES // action, 1), _MOST_ACTION_LAGS)
        layout = size, shapes.is_disturbance, self.lags, self.action_lags
        self.linear = RunningARX(scope / "linear", *layout)
        lagged, cues = self.action_lags * action, math.ceil(settings.memory / 2)
        self.sizes = Past((1 + self.lags) * size, lagged, 1, settings.memory, cues)

        # Without norms, weight decay leaves a smooth function. The inputs are squashed, so far
        # beyond the data the linear term still prevails.
        style = dataclasses.replace(Style.of(config.network), norm="none")
        seen = size * (2 if self.lags else 1)
        self.memory = MinGRU(scope / "memory", seen + action, settings.memory, style)
        self.cues = MinGRU(scope / "cues", seen + action, cues, style)
        self.feature_size = seen + settings.memory + 1 + cues + lagged
        inputs = self.feature_size - cues + action
        self.hidden, self.gains, self.context_size = [], [], inputs + settings.hidden
        for index, width in enumerate([inputs, settings.hidden]):
            self.hidden.append(Hidden(scope / index, width, settings.hidden, style))
            gains = (scope / index).rng().normal(1, 0.5, [settings.members, settings.hidden])
            self.gains.append((scope / index).variable("members", gains))
        self.output = Output(scope / "out", settings.hidden, size, style.init, gain=0.0)

    def __call__(
        self, past: Past, action: tf.Tensor, member: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean [N, D] for one-hot members [N, M], and a context that noise may depend on."""
        actions = self.with_action(past, action)
        earlier = actions[:, self.action_size :] - tf.concat([action] * self.action_lags, 1)
        x = inputs = tf.concat([self.features(past._replace(actions=earlier, cues=())), action], -1)
        for layer, gains in zip(self.hidden, self.gains, strict=True):
            x = layer(x)
            x *= tf.cast(member @ read(gains, tf.float32), x.dtype)
        change = self.linear(past.readings, actions) + self.linear.residual_std * self.output(x)
        return self.newest(past) + change, tf.concat([tf.cast(inputs, x.dtype), x], -1)

    def draw_member(self, noise: Noise) -> tf.Tensor:
        return tf.one_hot(noise.split("member").integers(self.members), self.members)

    def newest(self, past: Past) -> tf.Tensor:
        return past.readings[..., : self.size]

    def features(self, past: Past, offset: tf.Tensor | float = 0.0) -> tf.Tensor:
        """They begin with the newest readings plus `offset`, and end with the actions."""
        newest, size = self.newest(past), self.size
        change = newest - past.readings[..., size : 2 * size] if self.lags else None
        others = past.memory, 1 / tf.maximum(past.age, 1.0), past.cues, past.actions
        return self._seen(newest + offset, change, *tf.nest.flatten(others))

    def with_action(self, past: Past, action: tf.Tensor) -> tf.Tensor:
        """[N, (1 + K) A]."""
        held = tf.tile(action, [1, self.action_lags])
        return tf.concat([action, tf.where(past.age > 1.5, past.actions, held)], 1)

    def push(self, past: Past, action: tf.Tensor, reading: tf.Tensor) -> Past:
        """Before an episode, its first reading and its first action are taken to have held."""
        is_first = past.age[:, 0] < 0.5
        reading = tf.clip_by_value(reading, -FURTHEST, FURTHEST)
        before = select(is_first, tf.tile(reading, [1, 1 + self.lags]), past.readings)
        inputs = self._seen(reading, reading - before[:, : self.size], action)
        return Past(
            readings=tf.concat([reading, before], 1)[:, : -self.size],
            actions=self.with_action(past, action)[:, : -self.action_size],
            age=past.age + 1,
            memory=self.memory(past.memory, inputs, is_first),
            cues=each(lambda cues: self.cues(cues, inputs, is_first), past.cues),
        )

    def filter(
        self, readings: tf.Tensor, action: tf.Tensor, is_first: tf.Tensor, count: int
    ) -> Past:
        """[B, count, ...]: what `push` would have reached at the last rows of windows [B, T]."""
        change = clear(is_first, readings - tf.concat([readings[:, :1], readings[:, :-1]], 1))
        inputs = self._seen(readings, change, clear(is_first, action))
        memory, cues = (x.run(inputs, is_first)[:, -count:] for x in (self.memory, self.cues))
        return self.lagged(readings, action, is_first, count)._replace(memory=memory, cues=cues)

    def lagged(
        self, readings: tf.Tensor, action: tf.Tensor, is_first: tf.Tensor, count: int
    ) -> Past:
        """`filter` without the memories."""
        time = tf.range(is_first.shape[1])
        rows, start = time[-count:, None], last_break(is_first)[:, -count:, None]
        seen = tf.maximum(rows - tf.range(1 + self.lags), start)
        acted = tf.minimum(tf.maximum(rows - tf.range(self.action_lags), start + 1), time[-1])
        readings, actions = (
            tf.reshape(tf.gather(x, at, batch_dims=1), [*start.shape[:2], -1])
            for x, at in ((readings, seen), (action, acted))
        )
        age = tf.cast(rows - start + 1, tf.float32)
        return Past(readings, tf.where(age > 1, actions, 0.0), age)

    def _seen(self, reading: tf.Tensor, change: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        """A reading as networks take it, its last change if the readings are few, and `others`."""
        rates = (
            [self._predictability() * squash(change / self.linear.change_rms)] if self.lags else []
        )
        return tf.concat([self.loudness() * squash(reading), *rates, *others], -1)

    def loudness(self) -> tf.Tensor:
        """[D]: how strongly networks get each reading. White noise is faint beside the others.

        Else they would fit rewards and values to it. It can still be heard if it matters.
        """
        return (weights := self._predictability()) / tf.reduce_max(weights)

    def muffle(self, past: Past) -> Past:
        """For heads and behaviours: faint memories, and no past that has had all its effect.

        A critic would fit its errors to them, and so tell the actor of effects that do not exist.
        The last change and the last action stay faint, since a reward may charge for moving.
        """
        weights = tf.clip_by_value((self.linear.lag_shares - _CHANCE_SHARE) / _CLEAR_SHARE, 0, 1)
        floors = np.where(np.arange(1 + self.action_lags) < 2, _FAINTEST, 0)
        weights = tf.maximum(weights, floors)
        newest = tf.tile(self.newest(past), [1] * (past.age.shape.rank - 1) + [1 + self.lags])
        return Past(
            newest + weights[0] * (past.readings - newest),
            tf.repeat(weights[1:], self.action_size) * past.actions,
            past.age,
            *each(lambda x: _MEMORY_LOUDNESS * x, (past.memory, past.cues)),
        )

    def _predictability(self) -> tf.Tensor:
        explained = 1 - tf.square(self.linear.residual_std)
        return tf.clip_by_value(explained / _CLEAR_SHARE, _FAINTEST, 1.0)
