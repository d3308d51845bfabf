"""Our recipe's RSSM for vectors, whose stochastic state is the readings themselves.

The change to the next readings is a linear (ARX) term, plus a network's correction, plus noise from
a mixture of normals. The network is an ensemble whose members share their matrices and differ in
their gains (BatchEnsemble; Wen, Tran and Ba, 2020), so that a row pays for one member only.

Axes: D readings, L of their lags, K lags of the action, M members, C components of the mixture.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Decoder, Dynamics, Losses, Observation, Shapes, Trajectory
from tfwm.execution.graphs import is_training, read
from tfwm.execution.loops import recur
from tfwm.models.cells import MinGRU
from tfwm.models.linear import RunningARX
from tfwm.nn.distributions import tfd
from tfwm.nn.layers import MLP, Hidden, Output, Style
from tfwm.nn.normalizers import squash, unsquash
from tfwm.nn.scope import Scope
from tfwm.ops.nests import by_rows, clear, each, merge_axes, select, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import last_break

_LAGGED_ENTRIES, _MOST_READING_LAGS, _MOST_ACTION_LAGS = 48, 9, 15
_FURTHEST = 200.0  # Stds. An unstable prediction stops there, and such a reading teaches nothing.
_LEAST_NOISE = 0.02  # As a share of what the linear term leaves.
_JUMP = 2.0  # A surprise of so many of those is a disturbance.
_COLD_SHARE = 0.5
_DEGREES = 20.0  # Of the errors' Student's t, which is near a normal but forgives a glitch.
_PRIOR_ROWS = 800.0  # The weight decay is this over the data's rows (Wang and Aitchison, 2024).
_DOUBT, _DOUBT_DECAY = 1.0, 0.9  # Stds for each unit of novelty above 1, and what lasts a step.


class Past(NamedTuple):
    """What has happened. Lags lie side by side, newest first."""

    readings: tf.Tensor  # [N, (1 + L) D], standardised
    actions: tf.Tensor  # [N, K A]
    memory: tf.Tensor  # [N, memory], for predicting the readings
    cues: tf.Tensor  # [N, memory / 2], for the heads alone; or () where they need none
    age: tf.Tensor  # [N, 1], the observations of this episode so far


class Guess(NamedTuple):
    """What an imagined future assumes. It is all zeros in a real state."""

    member: tf.Tensor  # [N, M], one-hot: whom it follows
    bias: tf.Tensor  # [N, D], standard normal: how its model is wrong
    doubt: tf.Tensor  # [N, 1], in stds: how wrong, where it has left the data
    offset: tf.Tensor  # [N, D], in stds: what the features show beyond the newest reading


class Readings(NamedTuple):
    past: Past
    guess: Guess


class Moves(NamedTuple):
    """Consecutive moves of windows, [B, T, ...]."""

    left: Past
    action: tf.Tensor
    reached: tf.Tensor  # The readings.
    is_move: tf.Tensor  # Whether it stays in its episode, between sane readings.


class Readout(Decoder):
    """The features begin with the observation."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def __call__(self, features: tf.Tensor) -> Observation:
        return {"vector": features[..., : self.size]}


class Calibration(tf.Module):
    """What held-out data says of the spread of each reading [D], and of the novelty.

    Attributes:
        noise_scale: Multiplies the noise that a future shows.
        persistence: The share of its noise that lasts. The rest is the sensor's.
        ignorance: The size of each future's bias within the data.
        reach: Divides `novelty`.
    """

    def __init__(self, scope: Scope, size: int) -> None:
        super().__init__()
        self.noise_scale = scope.variable("noise_scale", np.ones(size), trainable=False)
        self.persistence = scope.variable("persistence", np.ones(size), trainable=False)
        self.ignorance = scope.variable("ignorance", np.zeros(size), trainable=False)
        self.reach = scope.variable("reach", 1.0, trainable=False)

    def reset(self) -> None:
        for variable in (self.noise_scale, self.persistence, self.reach):
            variable.assign(tf.ones_like(variable))
        self.ignorance.assign(tf.zeros_like(self.ignorance))


class ResidualRSSM(Dynamics):
    """Its memory is a gated linear recurrence (minGRU; Feng et al., 2024).

    The gates see no earlier state, so a whole window is filtered at once, and gradients reach back
    through `rssm.context` rows before it at little cost.
    """

    predicts_vector = knows_limits = True

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, embed: int) -> None:
        super().__init__()
        self.config, self.execution = config.rssm, scope.execution
        settings, size, action = config.rssm, shapes.vector, shapes.action
        self.size, self.action_size, self.burn_in_rows = size, action, settings.context
        self.lags = min(_LAGGED_ENTRIES // size, _MOST_READING_LAGS)
        self.action_lags = min(max(_LAGGED_ENTRIES // action, 1), _MOST_ACTION_LAGS)
        self.rate_size = size if self.lags else 0
        self.linear = RunningARX(scope / "linear", (self.lags, size), (self.action_lags, action))
        self.rows = scope.variable("rows", _PRIOR_ROWS, trainable=False)
        self.cue_size = cues = math.ceil(settings.memory / 2)
        lagged = self.rate_size + self.action_lags * action
        self.feature_size = size + lagged + settings.memory + 1 + cues
        # Earlier actions would tell every row from all others, and so give away a noisy reward.
        self.outcome_size = self.feature_size - (self.action_lags - 1) * action
        self.latent_sizes = {"stoch": size, "deter": settings.memory}

        # Without norms, weight decay leaves a smooth function. The inputs are squashed, so beyond
        # the data the linear term still prevails.
        style = dataclasses.replace(Style.of(config.network), norm="none")
        inputs = size + self.rate_size + action
        self.memory = MinGRU(scope / "memory", inputs, settings.memory, style)
        self.cues = MinGRU(scope / "cues", inputs, cues, style)
        inputs = self.feature_size - cues + action
        self.hidden, self.gains = [], []
        for index, width in enumerate([inputs, settings.hidden]):
            self.hidden.append(Hidden(scope / index, width, settings.hidden, style))
            gains = (scope / index).rng().normal(1, 0.5, [settings.members, settings.hidden])
            self.gains.append((scope / index).variable("members", gains))
        self.output = Output(scope / "out", settings.hidden, size, style.init, gain=0.0)
        outputs, width = settings.modes * (2 * size + 1), math.ceil(settings.hidden / 4)
        inputs, style = inputs + settings.hidden, Style.of(config.network)
        self.mixture = MLP(scope / "mixture", inputs, [width], outputs, style, gain=0.1)
        self.calibration = Calibration(scope / "calibration", size)

    def initial(self, rows: int | tf.Tensor) -> Readings:
        lagged = (1 + self.lags) * self.size, self.action_lags * self.action_size
        sizes = (
            Past(*lagged, self.config.memory, self.cue_size, 1),
            Guess(self.config.members, self.size, 1, self.size),
        )
        return each(lambda size: tf.zeros([rows, size]), Readings(*sizes))

    def features(self, state: Readings) -> tf.Tensor:
        return self._features(state.past, state.guess.offset, state.past.cues)

    def observe(
        self, state: Readings, action: tf.Tensor, embed: tf.Tensor, noise: Noise | None
    ) -> Readings:
        past = self._push(state.past, action, _standardized(embed))
        return Readings(past, each(tf.zeros_like, state.guess))

    def imagine(self, state: Readings, action: tf.Tensor, noise: Noise) -> Readings:
        """A future keeps its member and its bias, so ignorance adds up where noise averages out."""
        past, guess = state
        drawn = self._draw_member(noise), noise.split("bias").normal(self.size)
        member, bias = select(tf.reduce_sum(guess.member, -1) < 0.5, drawn, guess[:2])
        expected, hidden = self._predict(past, action, member)
        log_weights, offsets, stds = self._components(hidden)
        chosen = tf.one_hot(noise.split("mode").choice(tf.exp(log_weights)), self.config.modes)
        draws = offsets + stds * noise.split("noise").normal(1, self.size)
        unit, fitted = self.linear.residual_std, self.calibration
        error = unit * tf.reduce_sum(chosen[..., None] * draws, 1)
        reading = expected + fitted.persistence * error + unit * fitted.ignorance * bias
        # These only show. Fed back, they would drive a future ever further out, and bias the mean.
        outside = tf.stop_gradient(tf.nn.relu(self.novelty(state, action) - 1))
        doubt = tf.maximum(_DOUBT * outside[:, None], _DOUBT_DECAY * guess.doubt)
        offset = doubt * bias + (fitted.noise_scale - fitted.persistence) * error
        return Readings(self._push(past, action, reading), Guess(member, bias, doubt, offset))

    def expect(self, state: Readings, action: tf.Tensor, offset: tf.Tensor | None) -> Readings:
        average = tf.ones_like(state.guess.member) / self.config.members
        reading = self._predict(state.past, action, average)[0]
        reading = reading if offset is None else reading + offset
        return state._replace(past=self._push(state.past, action, reading))

    def novelty(self, state: Readings, action: tf.Tensor) -> tf.Tensor:
        return self.linear.distance(self._newest(state.past), action) / self.calibration.reach

    def weight_decay(self) -> tf.Tensor:
        return _PRIOR_ROWS / self.rows

    def update_statistics(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, rows: tf.Tensor
    ) -> None:
        """Fits the linear term to the moves after the context."""
        self.rows.assign(self.execution.mean(rows))
        readings, moves = _standardized(embed), is_first.shape[1] - max(self.burn_in_rows, 1)
        pasts = self._pasts(moves + 1, readings, action, is_first, (), ())
        left, action, reached, is_move = merge_axes(self._moves(pasts, action, moves))
        # Lags from before an episode's start are guesses. They count only if there is little else.
        weights = tf.cast(is_move, tf.float32) * tf.where(left.age[:, 0] > self.lags, 1.0, 0.01)
        self.linear.update(left.readings, self._with_action(left, action), reached, weights)

    def observe_sequence(
        self, action: tf.Tensor, embed: tf.Tensor, is_first: tf.Tensor, noise: Noise
    ) -> Trajectory:
        (size, total), readings, context = is_first.shape, _standardized(embed), self.burn_in_rows
        length, time, noise = total - context, tf.range(total), Noise(noise.keys[:, 0])
        forgets = is_first | (time == 0)
        if is_training():  # Users also predict from few observations, so some windows forget.
            cut = noise.split("cut").integers(context + 1)[:, None]
            forgets |= (time == cut) & (noise.split("cold").uniform(1) < _COLD_SHARE)
        change = clear(forgets, readings - tf.concat([readings[:, :1], readings[:, :-1]], 1))
        inputs = self._seen(readings, change, clear(forgets, action))
        memories = [memory.run(inputs, forgets) for memory in (self.memory, self.cues)]

        moves, horizon = min(length, total - 1), min(self.config.rollout, total - 1)
        pasts = self._pasts(max(moves, horizon) + 1, readings, action, forgets, *memories)
        losses = self._step_losses(self._moves(pasts, action, moves), noise)
        losses = each(lambda x: tf.pad(x, [[0, 0], [length - moves, 0]]), losses)
        rollout = self._rollout_loss(self._moves(pasts, action, horizon), is_first, noise)
        losses["rollout"] = tf.tile(rollout[:, None], [1, length])
        blank = split_axis(self.initial(size * length).guess, size, length)
        states = Readings(each(lambda x: x[:, -length:], pasts), blank)
        latents = {"stoch": embed[:, context:], "deter": states.past.memory}
        return Trajectory(states, self.features(states), None, None, latents, losses=losses)

    def _step_losses(self, moves: Moves, noise: Noise) -> Losses:
        """[B, T]: the error of one member's mean a step ahead, and how unlikely the noise finds it."""
        left, action, reached, is_move = merge_axes(moves)
        member = merge_axes(self._draw_member(noise.expand(moves.is_move.shape[1])))
        expected, hidden = self._predict(left, action, member)
        error = (reached - expected) / self.linear.residual_std
        best = -self.size * math.log(_LEAST_NOISE * math.sqrt(2 * math.pi))
        losses = {
            "dynamics": best - self._noise(hidden).log_prob(tf.stop_gradient(error)),
            "vector": _student(tf.square(error)),
        }
        return split_axis(each(lambda x: tf.where(is_move, x, 0.0), losses), *moves.is_move.shape)

    def _rollout_loss(self, moves: Moves, is_first: tf.Tensor, noise: Noise) -> tf.Tensor:
        """[B]: the error of one member's mean, fed its own predictions to the window's end."""
        left, action, truth, is_move = swap_axes(moves._replace(left=moves.left._replace(cues=())))
        horizon, before = is_move.shape[0], self._newest(left)
        # Where a window only forgot, the rollout goes on.
        starts_again = swap_axes(is_first[:, -horizon:]) | ~_is_sane(truth) | ~_is_sane(before)
        # A controller in the log answers each disturbance. Unless a rollout meets the disturbances
        # too, the model learns to read them off the later actions, and mistakes what actions do.
        is_closed_loop = self.linear.is_closed_loop(self.rows)
        member = tf.tile(self._draw_member(noise.split("rollout"))[None], [horizon, 1, 1])
        surprise = truth - by_rows(self._predict, left, action, member)[0]
        is_jump = is_closed_loop & (tf.abs(surprise) > _JUMP * self.linear.residual_std)
        jump = tf.stop_gradient(tf.where(is_jump & is_move[..., None], surprise, 0.0))

        def step(past: Past, inputs: tuple[Any, ...]) -> tuple[Past, tuple[()]]:
            begins, left, member, action, jump, starts_again, truth = inputs
            past = select(begins, left, past)  # No gradient reaches a loop's first state.
            reading = select(starts_again, truth, self._predict(past, action, member)[0] + jump)
            age, action = clear(starts_again, (past.age, action))
            return self._push(past._replace(age=age), action, reading), ()

        begins = tf.broadcast_to(tf.range(horizon)[:, None] == 0, is_move.shape)
        inputs = begins, left, member, action, jump, starts_again, truth
        blank = each(lambda x: tf.zeros_like(x[0]), left)
        predicted = self._newest(recur(step, blank, inputs, self.execution)[0])

        # What is left of that bias grows with the horizon, so under feedback far steps count less.
        counts = tf.cast(~starts_again, tf.float32)[..., None]
        began = last_break(tf.pad(swap_axes(starts_again), [[0, 0], [1, 0]]))[:, 1:]
        ahead = tf.cast(swap_axes(tf.maximum(tf.range(horizon) + 1 - began, 1)), tf.float32)[
            ..., None
        ]
        squares = counts * tf.square(predicted - truth) / tf.where(is_closed_loop, ahead, 1)
        sums, count = self.execution.mean((tf.reduce_sum(squares, [0, 1]), tf.reduce_sum(counts)))
        usual = tf.stop_gradient(sums) / (count + 1e-6) + tf.square(0.1 * self.linear.residual_std)
        return tf.reduce_mean(_student(squares / usual), 0)

    def _draw_member(self, noise: Noise) -> tf.Tensor:
        return tf.one_hot(noise.split("member").integers(self.config.members), self.config.members)

    def _pasts(
        self,
        count: int,
        readings: tf.Tensor,
        action: tf.Tensor,
        is_first: tf.Tensor,
        *memories: Any,
    ) -> Past:
        """[B, count, ...]: what `observe` would have reached at the last rows of windows [B, T]."""
        time = tf.range(is_first.shape[1])
        rows, start = time[-count:, None], last_break(is_first)[:, -count:, None]
        seen = tf.maximum(rows - tf.range(1 + self.lags), start)
        acted = tf.minimum(tf.maximum(rows - tf.range(self.action_lags), start + 1), time[-1])
        readings, actions = (
            tf.reshape(tf.gather(x, at, batch_dims=1), [*start.shape[:2], -1])
            for x, at in ((readings, seen), (action, acted))
        )
        age, memories = (
            tf.cast(rows - start + 1, tf.float32),
            each(lambda x: x[:, -count:], memories),
        )
        return Past(readings, tf.where(age > 1, actions, 0.0), *memories, age)

    def _moves(self, pasts: Past, action: tf.Tensor, count: int) -> Moves:
        """The last `count` of windows."""
        left, reached = (
            each(lambda x, s=s: x[:, s], pasts) for s in (np.s_[-count - 1 : -1], np.s_[-count:])
        )
        is_sane = _is_sane(self._newest(left)) & _is_sane(self._newest(reached))
        return Moves(
            left, action[:, -count:], self._newest(reached), is_sane & (reached.age[..., 0] > 1)
        )

    def _newest(self, past: Past) -> tf.Tensor:
        return past.readings[..., : self.size]

    def _features(self, past: Past, offset: tf.Tensor | float = 0.0, *cues: tf.Tensor) -> tf.Tensor:
        newest, size = self._newest(past), self.size
        change = newest - past.readings[..., size : 2 * size] if self.lags else None
        youth = 1 / tf.maximum(past.age, 1.0)
        return self._seen(newest + offset, change, past.memory, youth, *cues, past.actions)

    def _push(self, past: Past, action: tf.Tensor, reading: tf.Tensor) -> Past:
        """Before an episode, its first reading and its first action are taken to have held."""
        is_first = past.age[:, 0] < 0.5
        reading = tf.clip_by_value(reading, -_FURTHEST, _FURTHEST)
        before = select(is_first, tf.tile(reading, [1, 1 + self.lags]), past.readings)
        inputs = self._seen(reading, reading - before[:, : self.size], action)
        return Past(
            readings=tf.concat([reading, before], 1)[:, : -self.size],
            actions=self._with_action(past, action)[:, : -self.action_size],
            memory=self.memory(past.memory, inputs, is_first),
            cues=self.cues(past.cues, inputs, is_first) if tf.is_tensor(past.cues) else (),
            age=past.age + 1,
        )

    def _with_action(self, past: Past, action: tf.Tensor) -> tf.Tensor:
        """[N, (1 + K) A]."""
        held = tf.tile(action, [1, self.action_lags])
        return tf.concat([action, tf.where(past.age > 1.5, past.actions, held)], 1)

    def _seen(self, reading: tf.Tensor, change: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
        """A reading as networks take it, its last change if the readings are few, and `others`."""
        rates = [squash(change / self.linear.change_rms)] if self.lags else []
        return tf.concat([squash(reading), *rates, *others], -1)

    def _predict(
        self, past: Past, action: tf.Tensor, member: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean of the next readings [N, D], and what the noise may depend on."""
        actions = self._with_action(past, action)
        earlier = actions[:, self.action_size :] - tf.tile(action, [1, self.action_lags])
        x = inputs = tf.concat([self._features(past._replace(actions=earlier)), action], -1)
        for layer, gains in zip(self.hidden, self.gains, strict=True):
            x = layer(x)
            x *= tf.cast(member @ read(gains, tf.float32), x.dtype)
        change = self.linear(past.readings, actions) + self.linear.residual_std * self.output(x)
        return self._newest(past) + change, tf.concat([tf.cast(inputs, x.dtype), x], -1)

    def _components(self, hidden: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The noise's log-weights [N, C], and its offsets and stds [N, C, D]. Its mean is zero.

        Its likelihood would teach the rest to recognise rows by heart, so no gradient passes.
        """
        modes, size, hidden = self.config.modes, self.size, tf.stop_gradient(hidden)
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


def _student(squares: tf.Tensor) -> tf.Tensor:
    """[...]: the loss of standardised squared errors [..., D]."""
    return (_DEGREES + 1) / 2 * tf.reduce_sum(tf.math.log1p(squares / _DEGREES), -1)


def _is_sane(readings: tf.Tensor) -> tf.Tensor:
    return ~(tf.reduce_max(tf.abs(readings), -1) >= _FURTHEST)
