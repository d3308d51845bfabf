"""Open-loop forecasts of held-out windows, by which a world model is judged and calibrated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.contracts import State
from tfwm.core.rows import Array
from tfwm.datasets.dataset import Dataset
from tfwm.execution.loops import scan
from tfwm.nn.normalizers import unsquash
from tfwm.ops.nests import each, merge_axes, repeat_rows, split_axis, swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.preprocess.observations import Columns

_WINDOWS, _FUTURES = 192, 16
_LEAST_PAST = 10.0  # Observations.
_FINEST_ERROR = 1e-3  # Stds. Below it, nothing is gained.
_COVERAGE, _QUANTILE = 0.9, 1.645
_NOISE_SCALES = (1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0)
_IGNORANCES = (0.0, 0.03, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6, 1.0, 1.5, 2.5)


class Forecast(NamedTuple):
    error: Array  # [N, H, D], of the futures' mean, in stds of each reading
    variance: Array  # [N, H, D], of the futures
    counts: Array  # [N, H], whether the episode lasted that long
    reward_error: Array  # [N, H], given the observations
    is_move: Array  # [N, H]
    novelty: Array  # [N, H], of the real moves


class Forecaster:
    """Always forecasts the same windows under the same noise, so that only the model differs."""

    def __init__(self, assembly: Assembly, held_out: Sequence[Dataset]) -> None:
        self.assembly, self.model = assembly, assembly.learner.model
        rng, sources = np.random.default_rng(0), [[dataset] for dataset in held_out]
        count = -(-_WINDOWS // sum(assembly.sample.shares))
        self._batches = [assembly.sample(sources, rng) for _ in range(count)]
        self._compiled = assembly.execution.compile(self._forecast, acting=True)

    def error(self) -> float:
        """The geometric mean of the errors of every reading, 1, 2, 4... steps ahead."""
        forecast = self._run()
        horizons = [h for h in _doublings(forecast.counts.shape[1]) if forecast.counts[:, h].any()]
        # Less what having only a few futures adds, which would favour too small a spread.
        squares = np.square(forecast.error) - forecast.variance / _FUTURES
        means = [squares[forecast.counts[:, h], h].mean(0) for h in horizons]
        logs = [np.log(np.maximum(means, 0) + _FINEST_ERROR**2).mean()] if means else [0.0]
        if self.model.shapes.rewarded and forecast.is_move.any():
            logs.append(np.log(np.square(forecast.reward_error[forecast.is_move]).mean() + 1e-4))
        return float(np.exp(np.mean(logs) / 2))

    def calibrate(self) -> None:
        """Widens the noise and the bias until the 90% intervals hold, and the reach likewise."""
        core = self.model.dynamics
        core.reach.assign(1.0)
        core.ignorance.assign(0.0)
        forecast = self._run()
        if not forecast.counts.any():
            return
        core.reach.assign(max(1.0, 1.05 * np.quantile(forecast.novelty[forecast.is_move], 0.995)))
        last = np.flatnonzero(forecast.counts.sum(0) >= forecast.counts[:, 0].sum() / 4)[-1]
        searches = (core.noise_scale, _NOISE_SCALES, 0), (core.ignorance, _IGNORANCES, last)
        for variable, values, horizon in searches:
            for value in values:
                variable.assign(value)
                forecast = self._run()
                inside = np.abs(forecast.error) <= _QUANTILE * np.sqrt(forecast.variance)
                if inside[forecast.counts[:, horizon], horizon].mean() >= _COVERAGE - 0.02:
                    break

    def _run(self) -> Forecast:
        parts = [self._compiled(batches) for batches in self._batches]
        return Forecast(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def _forecast(self, batches: list[Columns]) -> tuple[tf.Tensor, ...]:
        model, (batch, noise) = self.model, self.assembly.encode(batches)
        batch, (states, features, *_) = model.filter(batch, noise)
        action, breaks = batch.action[:, 1:], batch.is_first | batch.is_padding

        def step(state: State, inputs: tuple[tf.Tensor, Noise]) -> tuple[State, tf.Tensor]:
            state = model.transition(state, *inputs)
            return state, unsquash(model.decode(state)["vector"])

        start, actions = repeat_rows((each(lambda x: x[:, 0], states), action), _FUTURES)
        noises = merge_axes(noise.split("futures").expand(_FUTURES)).expand(action.shape[1])
        like = model.decode(start)["vector"]
        futures = swap_axes(scan(step, start, swap_axes((actions, noises)), like))
        mean, variance = tf.nn.moments(split_axis(futures, -1, _FUTURES), 1)
        moves = merge_axes((features[:, :-1], action, features[:, 1:]))
        left = merge_axes(each(lambda x: x[:, :-1], states))
        by_move = model.outcome_at(*moves)[0], model.novelty(left, moves[1])
        reward, novelty = split_axis(by_move, *action.shape[:2])
        # A start with hardly any past errs for want of it, and says little of the model.
        is_warm = states.age[:, 0] >= tf.minimum(_LEAST_PAST, tf.reduce_max(states.age[:, 0]) / 2)
        return (
            mean - unsquash(batch.observation["vector"][:, 1:]),
            variance * _FUTURES / (_FUTURES - 1),
            same_episode(breaks)[:, 1:] & is_warm,
            reward - batch.reward[:, 1:],
            ~breaks[:, 1:],
            novelty,
        )


def _doublings(count: int) -> list[int]:
    """The indices of steps 1, 2, 4... and of the last of `count`."""
    return sorted({min(2**power, count) - 1 for power in range(count.bit_length() + 1)})
