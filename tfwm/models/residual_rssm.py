"""Our recipe's RSSM for vectors, whose stochastic state is the readings themselves.

The change to the next readings is a linear (ARX) term, plus a network's correction, plus noise from
a mixture of normals. The network is an ensemble whose members share their matrices and differ in
their gains (BatchEnsemble; Wen, Tran and Ba, 2020), so that a row pays for one member only.

Axes: D readings, L of their lags, K lags of the action, M members, C components of the mixture.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Decoder, Dynamics, Observation, Shapes, Trajectory
from tfwm.execution.graphs import is_training, read
from tfwm.execution.loops import recur
from tfwm.models.linear import RunningRegression
from tfwm.nn.distributions import tfd
from tfwm.nn.layers import MLP, Dense, Hidden, Output, Style
from tfwm.nn.normalizers import squash, unsquash
from tfwm.nn.scope import Scope
from tfwm.ops.nests import by_rows, clear, each, merge_axes, select, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import linear_recurrence, same_episode

_LAGGED_ENTRIES, _MOST_READING_LAGS, _MOST_ACTION_LAGS = 48, 9, 15
_TIME_CONSTANTS = (1.5, 128.0)  # Of the memory's units at first, in steps.
_FURTHEST = 200.0  # Stds. An unstable prediction stops there, and such a reading teaches nothing.
_LEAST_NOISE = 0.02  # As a share of what the linear term leaves.
_JUMP = 3.0  # A change that lies so many of those from the linear term is a disturbance.
_COLD_SHARE = 0.5
_DOUBT, _DOUBT_DECAY = 0.35, 0.9  # Stds for each unit of novelty above 1, and what lasts a step.


class Readings(NamedTuple):
    readings: tf.Tensor  # [N, 1 + L, D], standardised, newest first
    actions: tf.Tensor  # [N, K, A], newest first
    memory: tf.Tensor  # [N, memory]
    age: tf.Tensor  # [N, 1], the observations of this episode so far
    member: tf.Tensor  # [N, M], one-hot: whom this imagined future follows. Zeros if it is real.
    bias: tf.Tensor  # [N, D], standard normal: how this future's model is wrong
    doubt: tf.Tensor  # [N, 1], in stds: how wrong, where it has left the data
    offset: tf.Tensor  # [N, D], in stds: what the features show beyond the newest reading


class Readout(Decoder):
    """The features begin with the observation."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def __call__(self, features: tf.Tensor) -> Observation:
        return {"vector": features[..., : self.size]}


class ResidualRSSM(Dynamics):
    """Its memory is a gated linear recurrence (minGRU; Feng et al., 2024).

    The gates see no earlier state, so a whole window is filtered at once, and gradients reach back
    through `rssm.context` rows before it at little cost.

    Attributes:
        noise_scale: Multiplies the noise that a future shows. Held-out data sets it.
        ignorance: The size of each future's bias within the data, likewise.
        reach: Divides `novelty`, likewise.
    """

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, embed: int) -> None:
        super().__init__()
        self.config, self.execution = config.rssm, scope.execution
        settings, size, action = config.rssm, shapes.vector, shapes.action
        self.size, self.action_size, self.context = size, action, settings.context
        self.lags = min(_LAGGED_ENTRIES // size, _MOST_READING_LAGS)
        self.action_lags = min(max(_LAGGED_ENTRIES // action, 1), _MOST_ACTION_LAGS)
        self.rate_size = size if self.lags else 0
        past = self.lags * size + self.action_lags * action
        self.linear = RunningRegression(scope / "linear", size + action + past, size, size + action)
        self.feature_size = size + self.rate_size + self.action_lags * action + settings.memory + 1
        self.latent_sizes = {"stoch": size, "deter": settings.memory}

        # Its norms bound the network's correction, so beyond the data the linear term prevails.
        style = Style.of(config.network)
        self.input = Hidden(scope / "input", size + self.rate_size + action, settings.memory, style)
        self.gates = Dense(scope / "gates", settings.memory, 2 * settings.memory, style.init)
        self.gate_offset = -np.log(np.geomspace(*_TIME_CONSTANTS, settings.memory, dtype="f") - 1)
        self.hidden, self.gains = [], []
        for index, inputs in enumerate([self.feature_size + action, settings.hidden]):
            self.hidden.append(Hidden(scope / index, inputs, settings.hidden, style))
            gains = (scope / index).rng().normal(1, 0.5, [settings.members, settings.hidden])
            self.gains.append((scope / index).variable("members", gains))
        self.output = Output(scope / "out", settings.hidden, size, style.init, gain=0.0)
        outputs, width = settings.modes * (2 * size + 1), math.ceil(settings.hidden / 4)
        self.mixture = MLP(scope / "mixture", settings.hidden, [width], outputs, style, gain=0.1)
        self.noise_scale, self.ignorance, self.reach = (
            scope.variable(f"calibration/{name}", value, trainable=False)
            for name, value in (("noise_scale", 1.0), ("ignorance", 0.0), ("reach", 1.0))
        )

    def initial(self, rows: int | tf.Tensor) -> Readings:
        shapes = [1 + self.lags, self.size], [self.action_lags, self.action_size]
        sizes = self.config.memory, 1, self.config.members, self.size, 1, self.size
        return Readings(*(tf.zeros([rows, *shape]) for shape in (*shapes, *([n] for n in sizes))))

    def features(self, state: Readings) -> tf.Tensor:
        readings = state.readings
        change = readings[..., 0, :] - readings[..., min(1, self.lags), :]
        actions = tf.unstack(state.actions, axis=-2)
        youth, shown = (
            1 / tf.maximum(state.age, 1.0),
            readings[..., 0, :] + state.offset,
        )
        return tf.concat([*self._seen(shown, change), *actions, state.memory, youth], -1)

    def observe(
        self, state: Readings, action: tf.Tensor, embed: tf.Tensor, noise: Noise | None
    ) -> Readings:
        state = self._push(state, action, _standardized(embed))
        return Readings(*state[:4], *each(tf.zeros_like, state[4:]))

    def imagine(self, state: Readings, action: tf.Tensor, noise: Noise) -> Readings:
        """A future keeps its member and its bias, so ignorance adds up where noise averages out."""
        members = self.config.members
        drawn = tf.one_hot(noise.split("member").integers(members), members)
        drawn = drawn, noise.split("bias").normal(self.size)
        is_real = tf.reduce_sum(state.member, -1) < 0.5
        member, bias = select(is_real, drawn, (state.member, state.bias))
        state = state._replace(member=member, bias=bias)
        expected, hidden = self._predict(state, action)
        # The mean already has the chances' gradient, so none need pass through the choice.
        log_weights, offsets, stds = self._components(tf.stop_gradient(hidden))
        chosen = tf.one_hot(noise.split("mode").choice(tf.exp(log_weights)), self.config.modes)
        draws = offsets + stds * noise.split("noise").normal(1, self.size)
        outside = tf.stop_gradient(tf.nn.relu(self.novelty(state, action) - 1))
        error = tf.reduce_sum(chosen[..., None] * draws, 1)
        reading = expected + self.linear.residual_std * (error + self.ignorance * bias)
        # These only show. Fed back, they would drive a future ever further out, and bias the mean.
        doubt = tf.maximum(_DOUBT * outside[:, None], _DOUBT_DECAY * state.doubt)
        offset = doubt * bias + (self.noise_scale - 1) * self.linear.residual_std * error
        state = state._replace(doubt=doubt, offset=offset)
        return self._push(state, action, tf.clip_by_value(reading, -_FURTHEST, _FURTHEST))

    def expect(self, state: Readings, action: tf.Tensor, offset: tf.Tensor | None) -> Readings:
        average = tf.ones_like(state.member) / self.config.members
        reading = self._predict(state._replace(member=average), action)[0]
        reading = reading if offset is None else reading + offset
        return self._push(state, action, tf.clip_by_value(reading, -_FURTHEST, _FURTHEST))

    def novelty(self, state: Readings, action: tf.Tensor) -> tf.Tensor:
        return self.linear.distance(tf.concat([state.readings[:, 0], action], -1)) / self.reach

    def update_statistics(self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor) -> None:
        """Fits the linear term to the moves after the context."""
        readings, size = _standardized(embed), is_first.shape[0]
        rows = tf.tile(tf.range(max(self.context - 1, 0), is_first.shape[1] - 1)[None], [size, 1])
        left = self._states_at(rows, readings, action, is_first, tf.zeros_like(readings[..., :1]))
        action, reached, is_move = merge_axes(_at(rows + 1, (action, readings, ~is_first)))
        is_move &= _is_sane(left.readings[:, 0]) & _is_sane(reached)
        # Lags from before an episode's start are guesses. They count only if there is little else.
        weights = tf.cast(is_move, tf.float32) * tf.where(left.age[:, 0] > self.lags, 1.0, 0.01)
        self.linear.update(self._regressors(left, action), reached - left.readings[:, 0], weights)

    def observe_sequence(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, noise: Noise
    ) -> Trajectory:
        (size, total), readings = is_first.shape, _standardized(embed)
        length, time, noise = total - self.context, tf.range(total), Noise(noise.keys[:, 0])
        is_first |= time == 0
        if is_training():  # Users also predict from few observations, so some windows forget.
            cut = noise.split("cut").integers(self.context + 1)[:, None]
            is_first |= (time == cut) & (noise.split("cold").uniform(1) < _COLD_SHARE)
        change = clear(is_first, readings - tf.concat([readings[:, :1], readings[:, :-1]], 1))
        gate, candidate = by_rows(self._gate, readings, change, clear(is_first, action))
        gate = tf.where(is_first[..., None], 1.0, gate)
        window = readings, action, is_first, linear_recurrence(1 - gate, gate * candidate)

        rows = tf.tile(time[None, self.context :], [size, 1])
        states = split_axis(self._states_at(rows, *window), size, length)
        members = noise.split("members").integers(self.config.members, length)
        left = self._states_at(tf.maximum(rows - 1, 0), *window)
        left = left._replace(member=tf.one_hot(merge_axes(members), self.config.members))
        moved, reached, is_move = merge_axes(_at(rows, (action, readings, ~is_first)))
        is_move &= _is_sane(left.readings[:, 0]) & _is_sane(reached)
        expected, hidden = self._predict(left, moved)
        likelihood = self._noise(hidden).log_prob((reached - expected) / self.linear.residual_std)
        best = -self.size * math.log(_LEAST_NOISE * math.sqrt(2 * math.pi))
        losses = {
            "dynamics": best - likelihood,
            "vector": tf.reduce_sum(tf.square(reached - expected), -1),
        }
        losses = split_axis(each(lambda x: tf.where(is_move, x, 0.0), losses), size, length)
        losses["rollout"] = tf.tile(self._rollout_loss(window, noise)[:, None], [1, length])
        latents = {"stoch": embed[:, self.context :], "deter": states.memory}
        return Trajectory(states, self.features(states), None, None, latents, losses=losses)

    def _rollout_loss(self, window: tuple[tf.Tensor, ...], noise: Noise) -> tf.Tensor:
        """[B]: the error of one member's mean, fed its own predictions from a random row on."""
        readings, action, is_first, _ = window
        horizon = min(self.config.rollout, is_first.shape[1] - 1)
        first = noise.split("start").integers(is_first.shape[1] - horizon, 1)
        member = tf.one_hot(
            noise.split("member").integers(self.config.members), self.config.members
        )
        start = self._states_at(first, *window)._replace(member=member)
        rows = first + tf.range(horizon)
        left, (action, truth) = self._states_at(rows, *window), _at(rows + 1, (action, readings))
        # A controller in the log answers each disturbance. Unless a rollout meets the disturbances
        # too, the model learns to read them off the later actions, and mistakes what actions do.
        change = merge_axes(truth) - left.readings[:, 0]
        surprise = change - self.linear(self._regressors(left, merge_axes(action)))
        is_jump = tf.abs(surprise) > _JUMP * self.linear.residual_std

        def step(state: Readings, inputs: tuple[tf.Tensor, ...]) -> tuple[Readings, tf.Tensor]:
            begins, start, action, is_jump, change = inputs
            state = select(begins, start, state)  # No gradient reaches a loop's first state.
            expected = tf.where(
                is_jump, state.readings[:, 0] + change, self._predict(state, action)[0]
            )
            expected = tf.clip_by_value(expected, -_FURTHEST, _FURTHEST)
            return self._push(state, action, expected), expected

        starts = each(lambda x: tf.broadcast_to(x[:, None], [*rows.shape, *x.shape[1:]]), start)
        inputs = rows == first, starts, action, *split_axis((is_jump, change), -1, horizon)
        blank = each(tf.zeros_like, start)
        predicted = swap_axes(recur(step, blank, swap_axes(inputs), self.execution)[1])
        breaks = _at(tf.concat([first, rows + 1], 1), is_first | ~_is_sane(readings))
        counts = tf.cast(same_episode(breaks)[:, 1:, None], tf.float32)
        squares = counts * tf.square(predicted - truth)
        # Each reading weighs by its usual error at that horizon, in a Student's t(3) loss.
        sums, count = self.execution.mean((tf.reduce_sum(squares, 0), tf.reduce_sum(counts, 0)))
        usual = tf.stop_gradient(sums) / (count + 1e-6) + tf.square(0.1 * self.linear.residual_std)
        return tf.reduce_mean(tf.reduce_sum(2 * tf.math.log1p(squares / (3 * usual)), -1), 1)

    def _states_at(
        self,
        rows: tf.Tensor,
        readings: tf.Tensor,
        action: tf.Tensor,
        is_first: tf.Tensor,
        memory: tf.Tensor,
    ) -> Readings:
        """What `observe` would have reached at `rows` [B, R] of windows [B, T], as [B * R, ...]."""
        time, rows = tf.range(is_first.shape[1]), rows[..., None]
        start = tf.reduce_max(tf.where(is_first[:, None] & (time <= rows), time, 0), -1, True)
        readings = _at(tf.maximum(rows - tf.range(1 + self.lags), start), readings)
        acted = tf.minimum(tf.maximum(rows - tf.range(self.action_lags), start + 1), time[-1])
        actions = clear((rows == start)[..., 0], _at(acted, action))
        age = tf.cast(rows - start + 1, tf.float32)
        known = merge_axes((readings, actions, _at(rows[..., 0], memory), age))
        blank = self.initial(rows.shape[0] * rows.shape[1])
        return Readings(*known, blank.member, blank.bias, blank.doubt, blank.offset)

    def _push(self, state: Readings, action: tf.Tensor, reading: tf.Tensor) -> Readings:
        """Before an episode, its first reading and its first action are taken to have held."""
        is_first = state.age[:, 0] < 0.5
        before = select(is_first, reading[:, None] + 0 * state.readings, state.readings)
        gate, candidate = self._gate(reading, reading - before[:, 0], action)
        gate = tf.where(is_first[:, None], 1.0, gate)
        return state._replace(
            readings=tf.concat([reading[:, None], before], 1)[:, :-1],
            actions=self._with_action(state, action)[:, :-1],
            memory=state.memory + gate * (candidate - state.memory),
            age=state.age + 1,
        )

    def _with_action(self, state: Readings, action: tf.Tensor) -> tf.Tensor:
        """[N, 1 + K, A]."""
        before = select(state.age[:, 0] > 1.5, state.actions, action[:, None] + 0 * state.actions)
        return tf.concat([action[:, None], before], 1)

    def _gate(
        self, reading: tf.Tensor, change: tf.Tensor, action: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The share of the memory to replace, and what with."""
        hidden = self.input(tf.concat([*self._seen(reading, change), action], -1))
        gate, candidate = tf.split(tf.cast(self.gates(hidden), tf.float32), 2, -1)
        return tf.sigmoid(gate + self.gate_offset), candidate

    def _seen(self, reading: tf.Tensor, change: tf.Tensor) -> list[tf.Tensor]:
        """A reading as networks take it, and its last change if the readings are few."""
        if not self.lags:
            return [squash(reading)]
        first = self.size + self.action_size
        return [squash(reading), squash(change / self.linear.input_std[first : first + self.size])]

    def _regressors(self, state: Readings, action: tf.Tensor) -> tf.Tensor:
        """Lags enter as differences, which are far less collinear."""
        series = state.readings, self._with_action(state, action)
        lagged = [tf.unstack(x, axis=1) for x in series]
        changes = [new - old for x in lagged for new, old in itertools.pairwise(x)]
        return tf.concat([state.readings[:, 0], action, *changes], -1)

    def _predict(self, state: Readings, action: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean of the next readings [N, D], and the network's last hidden layer."""
        earlier = self._with_action(state, action)[:, 1:] - action[:, None]
        x = tf.concat(
            [self.features(state._replace(actions=earlier, offset=0 * state.offset)), action], -1
        )
        for layer, gains in zip(self.hidden, self.gains, strict=True):
            x = layer(x)
            x *= tf.cast(state.member @ read(gains, tf.float32), x.dtype)
        change = self.linear(self._regressors(state, action))
        return state.readings[:, 0] + change + self.linear.residual_std * self.output(x), x

    def _components(self, hidden: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The noise's log-weights [N, C], and its offsets and stds [N, C, D]. Its mean is zero."""
        modes, size = self.config.modes, self.size
        logits, *rest = tf.split(self.mixture(hidden), [modes, modes * size, modes * size], -1)
        offsets, log_stds = (tf.reshape(x, [-1, modes, size]) for x in rest)
        # At first the later components are rarer and wider, or nothing would tell them apart.
        order = np.arange(modes, dtype=np.float32)
        log_weights = tf.nn.log_softmax(logits - order)
        offsets -= tf.reduce_sum(tf.exp(log_weights)[..., None] * offsets, 1, keepdims=True)
        stds = tf.exp(tf.minimum(log_stds + (order[:, None] - 1) / 2, 6.0)) + _LEAST_NOISE
        return log_weights, offsets, stds

    def _noise(self, hidden: tf.Tensor) -> tfd.Distribution:
        log_weights, offsets, stds = self._components(hidden)
        normals = tfd.Independent(tfd.Normal(offsets, stds), 1)
        return tfd.MixtureSameFamily(tfd.Categorical(log_weights), normals)


def _standardized(vector: tf.Tensor) -> tf.Tensor:
    """Undoes the normaliser's squashing, under which a linear plant would not be linear."""
    return tf.clip_by_value(unsquash(vector), -_FURTHEST, _FURTHEST) + 0 * vector  # Keeps a NaN.


def _is_sane(readings: tf.Tensor) -> tf.Tensor:
    return ~(tf.reduce_max(tf.abs(readings), -1) >= _FURTHEST)


def _at(rows: tf.Tensor, columns: object) -> tf.Tensor:
    """A nest of windows [B, T, ...] at `rows` [B, ...]."""
    return each(lambda x: tf.gather(x, rows, batch_dims=1), columns)
