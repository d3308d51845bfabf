"""Open-loop forecasts of held-out windows, by which a world model is judged and calibrated."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.contracts import FINEST_ERROR, HeldOutForecast, Observation, State, Window
from tfwm.datasets.dataset import Dataset
from tfwm.execution.loops import scan
from tfwm.nn.normalizers import unsquash
from tfwm.ops.nests import by_rows, each, merge_axes, repeat_rows, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.preprocess.observations import Columns

_WINDOWS, _FUTURES = 128, 16
_IMAGE_WINDOWS, _IMAGE_FUTURES = 32, 2
_PAST = 10  # Observations before a forecast, where the model asks for no more.


class Forecaster:
    """Always forecasts the same windows under the same noise, so that only the model differs."""

    def __init__(self, assembly: Assembly, held_out: Sequence[Dataset]) -> None:
        self.assembly, self.model, config = assembly, assembly.learner.model, assembly.config
        windows, self._futures = _WINDOWS, _FUTURES
        if self.model.shapes.image:
            windows, self._futures = _IMAGE_WINDOWS, _IMAGE_FUTURES
        burn_in = self.model.burn_in_rows
        self._start = max(_PAST - 1 - burn_in, 0)
        horizon = self.model.dynamics.horizon or config.batch_length
        self._window = Window(burn_in + self._start + 1 + horizon)
        sample = assembly.sampler(config.batch_size, self._window, burn_in)
        rng, sources = np.random.default_rng(0), [[dataset] for dataset in held_out]
        self._batches = [sample(sources, rng) for _ in range(-(-windows // sum(sample.shares)))]
        self._compiled = assembly.execution.compile(self._forecast)

    def error(self) -> float:
        """The geometric mean of every reading's CRPS, 1, 2, 4... steps ahead.

        That is the absolute error of a sharp forecast, and it also judges the noise.
        """
        forecast = self._run()
        horizons = [h for h in _doublings(forecast.counts.shape[1]) if forecast.counts[:, h].any()]
        means = [forecast.crps[forecast.counts[:, h], h].mean(0) for h in horizons]
        logs = [np.log(np.maximum(means, 0) + FINEST_ERROR).mean()] if means else [0.0]
        if self.model.shapes.rewarded and forecast.is_move.any():
            logs.append(
                np.log(np.square(forecast.reward_error[forecast.is_move]).mean() + 1e-4) / 2
            )
        return float(np.exp(np.mean(logs)))

    def calibrate(self) -> None:
        self.model.dynamics.calibrate(self._run)

    def _run(self) -> HeldOutForecast:
        parts = [self._compiled(batches) for batches in self._batches]
        return HeldOutForecast(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def _forecast(self, batches: list[Columns]) -> tuple[tf.Tensor, ...]:
        model, futures = self.model, self._futures
        whole, noise = self.assembly.encode(batches, self._window)
        batch, seen = model.filter(whole, noise)
        start = merge_axes(model.dynamics.starts(seen.states, slice(self._start, self._start + 1)))
        batch, features = each(lambda x: x[:, self._start :], (batch, seen.features))
        action, breaks = batch.action[:, 1:], batch.is_first | batch.is_padding

        def step(state: State, inputs: tuple[tf.Tensor, Noise]) -> tuple[State, tf.Tensor]:
            state = model.transition(state, *inputs)
            return state, model.features(state)

        start, actions = repeat_rows((start, action), futures)
        noises = merge_axes(noise.split("futures").expand(futures)).expand(action.shape[1])
        imagined = scan(step, start, swap_axes((actions, noises)), model.features(start))
        decoded = self._readings(by_rows(model.decode_features, swap_axes(imagined)))
        truth = self._readings(each(lambda x: x[:, 1:], batch.observation))
        errors = [_score(split_axis(x, -1, futures), truth[name]) for name, x in decoded.items()]

        reward = by_rows(model.outcome_at, features[:, :-1], action, features[:, 1:])[0]
        novelty = tf.zeros_like(reward)
        if model.knows_limits:
            left = model.dynamics.starts(seen.states, slice(self._start, -1))
            novelty = by_rows(model.novelty, left, action)
        return (
            *each(lambda *x: tf.concat(x, -1), *errors),
            same_episode(breaks)[:, 1:] & self._is_warm(whole.is_first[:, : -action.shape[1]]),
            reward - batch.reward[:, 1:],
            ~breaks[:, 1:],
            novelty,
        )

    def _readings(self, observation: Observation) -> Observation:
        """In the scale in which the model's spread is calibrated."""
        return each(unsquash, observation) if self.model.predicts_vector else observation

    def _is_warm(self, is_first: tf.Tensor) -> tf.Tensor:
        """[B, 1]. A start with hardly any past errs for want of it, whatever the model."""
        age = tf.reduce_sum(tf.math.cumprod(tf.cast(~is_first, tf.float32), 1, reverse=True), 1)
        return (age >= tf.minimum(_PAST - 1.0, tf.reduce_max(age) / 2))[:, None]


def _score(futures: tf.Tensor, truth: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The first three of a `HeldOutForecast`, for `futures` [N, S, H, ...]."""
    count, (mean, variance) = futures.shape[1], tf.nn.moments(futures, 1)
    crps = tf.abs(futures - truth[:, None]) - tf.abs(futures - tf.roll(futures, 1, 1)) / 2
    scores = tf.abs(mean - truth), variance * count / (count - 1), tf.reduce_mean(crps, 1)
    is_image = truth.shape.rank > 3
    return tuple(tf.reduce_mean(x, [2, 3, 4])[..., None] if is_image else x for x in scores)


def _doublings(count: int) -> list[int]:
    """The indices of steps 1, 2, 4... and of the last of `count`."""
    return sorted({min(2**power, count) - 1 for power in range(count.bit_length() + 1)})
