"""Open-loop forecasts of held-out windows, by which a world model is judged and calibrated."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.contracts import Observation, State, Window
from tfwm.core.rows import Array
from tfwm.datasets.dataset import Dataset
from tfwm.execution.loops import scan
from tfwm.models.residual.rssm import ResidualRSSM
from tfwm.nn.normalizers import unsquash
from tfwm.ops.nests import by_rows, each, merge_axes, repeat_rows, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.preprocess.observations import Columns

_WINDOWS, _FUTURES = 128, 16
_IMAGE_WINDOWS, _IMAGE_FUTURES = 32, 2
_PAST = 10  # Observations before a forecast, where the model asks for no more.
_NEAR = slice(4)
_FINEST_ERROR = 1e-3  # Stds. Below it, nothing is gained.
_COVERAGE, _QUANTILE = 0.9, 1.83  # Of Student's t, for the spread of so few futures.
_TOO_WIDE = 0.8  # Errors that are below this share of the spread narrow it.
_MOST_IGNORANCE, _BISECTIONS = 2.5, 6

log = logging.getLogger("tfwm")


class Forecast(NamedTuple):
    error: Array  # [N, H, D], absolute, of the futures' mean, in stds. An image is one reading.
    variance: Array  # [N, H, D], of the futures
    crps: Array  # [N, H, D], their continuous ranked probability score
    counts: Array  # [N, H], whether the episode lasted that long
    reward_error: Array  # [N, H], given the observations
    is_move: Array  # [N, H]
    novelty: Array  # [N, H], of the real moves

    def log_error(self, steps: slice) -> float:
        """The mean over readings of the logarithm of their squared error at those steps."""
        squares = np.square(self.error[:, steps][self.counts[:, steps]]).mean(0)
        return float(np.log(squares + _FINEST_ERROR**2).mean())

    def shortfall(self, steps: slice) -> Array:
        """[D]: by how much to multiply the spread at those steps.

        Rare jumps or two modes put nearly all errors inside a right spread's interval. So coverage
        alone may widen it, and only small errors may narrow it.
        """
        scores = (self.error / np.sqrt(self.variance + 1e-12))[:, steps]
        scores = scores[self.counts[:, steps]]
        covering = np.quantile(scores, _COVERAGE, 0) / _QUANTILE
        size = np.maximum(np.sqrt(np.square(scores).mean(0)), covering)
        return np.where(covering > 1, covering, np.minimum(size / _TOO_WIDE, 1))


class Forecaster:
    """Always forecasts the same windows under the same noise, so that only the model differs."""

    def __init__(self, assembly: Assembly, held_out: Sequence[Dataset]) -> None:
        self.assembly, self.model, config = assembly, assembly.learner.model, assembly.config
        windows, self._futures = _WINDOWS, _FUTURES
        if self.model.shapes.image:
            windows, self._futures = _IMAGE_WINDOWS, _IMAGE_FUTURES
        burn_in = self.model.burn_in_rows
        self._start = max(_PAST - 1 - burn_in, 0)
        self._is_residual = isinstance(self.model.dynamics, ResidualRSSM)
        horizon = self.model.dynamics.horizon if self._is_residual else config.batch_length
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
        logs = [np.log(np.maximum(means, 0) + _FINEST_ERROR).mean()] if means else [0.0]
        if self.model.shapes.rewarded and forecast.is_move.any():
            logs.append(
                np.log(np.square(forecast.reward_error[forecast.is_move]).mean() + 1e-4) / 2
            )
        return float(np.exp(np.mean(logs)))

    def calibrate(self) -> None:
        """Fits each reading's spread to its errors, far ahead and one step ahead, and the reach."""
        if not self._is_residual:
            return
        calibration = self.model.dynamics.calibration
        calibration.reset()
        forecast = self._run()
        if not forecast.counts.any():
            return
        reach = 1.05 * np.quantile(forecast.novelty[forecast.is_move], 0.995)
        calibration.reach.assign(max(1.0, reach))
        last = np.flatnonzero(forecast.counts.sum(0) >= forecast.counts[:, 0].sum() / 4)[-1]
        far = slice(last // 4, last + 1)
        forecast = self._drop_harmful_correction(self._run(), far)
        # Below zero, less of the noise lasts. Above it, the futures' biases grow.
        dial = np.zeros(forecast.error.shape[-1], np.float32)
        for halving in range(1, _BISECTIONS + 1):
            dial += np.sign(forecast.shortfall(far) - 1) / 2**halving
            calibration.persistence.assign(2 ** np.minimum(dial, 0))
            calibration.ignorance.assign(_MOST_IGNORANCE * np.maximum(dial, 0) ** 3)
            forecast = self._run()
        scale = np.clip(forecast.shortfall(slice(1)), 0.5, 4)
        calibration.noise_scale.assign(scale.astype(np.float32))

    def _drop_harmful_correction(self, corrected: Forecast, far: slice) -> Forecast:
        """Leaves the linear term alone if it errs less `far` ahead. Returns the kept forecast.

        A correction that no rollout has trained must also win near, where the evidence is better.
        """
        output = self.model.dynamics.predictor.output
        spans = [far] if self.model.dynamics.trusts_rollouts() else [far, _NEAR]
        learned = [(weight, weight.numpy()) for weight in (output.kernel, output.bias)]
        for weight, value in learned:
            weight.assign(0 * value)
        linear = self._run()
        if any(linear.log_error(steps) < corrected.log_error(steps) for steps in spans):
            log.info("The linear term alone forecasts the held-out data best, so it is the model.")
            return linear
        for weight, value in learned:
            weight.assign(value)
        return corrected

    def _run(self) -> Forecast:
        parts = [self._compiled(batches) for batches in self._batches]
        return Forecast(*(np.concatenate(column) for column in zip(*parts, strict=True)))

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
        return each(unsquash, observation) if self._is_residual else observation

    def _is_warm(self, is_first: tf.Tensor) -> tf.Tensor:
        """[B, 1]. A start with hardly any past errs for want of it, whatever the model."""
        age = tf.reduce_sum(tf.math.cumprod(tf.cast(~is_first, tf.float32), 1, reverse=True), 1)
        return (age >= tf.minimum(_PAST - 1.0, tf.reduce_max(age) / 2))[:, None]


def _score(futures: tf.Tensor, truth: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The first three of a `Forecast`, for `futures` [N, S, H, ...]."""
    count, (mean, variance) = futures.shape[1], tf.nn.moments(futures, 1)
    crps = tf.abs(futures - truth[:, None]) - tf.abs(futures - tf.roll(futures, 1, 1)) / 2
    scores = tf.abs(mean - truth), variance * count / (count - 1), tf.reduce_mean(crps, 1)
    is_image = truth.shape.rank > 3
    return tuple(tf.reduce_mean(x, [2, 3, 4])[..., None] if is_image else x for x in scores)


def _doublings(count: int) -> list[int]:
    """The indices of steps 1, 2, 4... and of the last of `count`."""
    return sorted({min(2**power, count) - 1 for power in range(count.bit_length() + 1)})
