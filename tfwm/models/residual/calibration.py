"""Fits the spread of the model's futures, and the reach of its data, to held-out forecasts."""

import logging
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfwm.contracts import FINEST_ERROR, HeldOutForecast
from tfwm.core.rows import Array
from tfwm.nn.layers import Dense
from tfwm.nn.scope import Scope

_NEAR = slice(4)
_COVERAGE, _QUANTILE = 0.9, 1.83  # Of Student's t, for the spread of so few futures.
_TOO_WIDE = 0.8  # Errors that are below this share of the spread narrow it.
_MOST_IGNORANCE, _BISECTIONS = 2.5, 6

log = logging.getLogger("tfwm")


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

    def fit(self, run: Callable[[], HeldOutForecast], correction: Dense, rolled_out: bool) -> None:
        """Zeroes the `correction`'s last layer first, if the linear term does better alone.

        Args:
            rolled_out: Whether rollouts trained it. If not, it must also win over the first steps,
                where the evidence is better.
        """
        for variable in (self.noise_scale, self.persistence, self.reach):
            variable.assign(tf.ones_like(variable))
        self.ignorance.assign(tf.zeros_like(self.ignorance))
        forecast = run()
        if not forecast.counts.any():
            return
        self.reach.assign(max(1.0, 1.05 * np.quantile(forecast.novelty[forecast.is_move], 0.995)))
        last = np.flatnonzero(forecast.counts.sum(0) >= forecast.counts[:, 0].sum() / 4)[-1]
        far = slice(last // 4, last + 1)
        forecast = _drop_if_harmful(correction, run, [far] if rolled_out else [far, _NEAR])
        # Below zero, less of the noise lasts. Above it, the futures' biases grow.
        dial = np.zeros(forecast.error.shape[-1], np.float32)
        for halving in range(1, _BISECTIONS + 1):
            dial += np.sign(shortfall(forecast, far) - 1) / 2**halving
            self.persistence.assign(2 ** np.minimum(dial, 0))
            self.ignorance.assign(_MOST_IGNORANCE * np.maximum(dial, 0) ** 3)
            forecast = run()
        self.noise_scale.assign(np.clip(shortfall(forecast, slice(1)), 0.5, 4).astype(np.float32))


def shortfall(forecast: HeldOutForecast, steps: slice) -> Array:
    """[D]: by how much to multiply the spread at those steps.

    Rare jumps or two modes put nearly all errors inside a right spread's interval. So coverage
    alone may widen it, and only small errors may narrow it.
    """
    scores = (forecast.error / np.sqrt(forecast.variance + 1e-12))[:, steps]
    scores = scores[forecast.counts[:, steps]]
    covering = np.quantile(scores, _COVERAGE, 0) / _QUANTILE
    size = np.maximum(np.sqrt(np.square(scores).mean(0)), covering)
    return np.where(covering > 1, covering, np.minimum(size / _TOO_WIDE, 1))


def _drop_if_harmful(
    correction: Dense, run: Callable[[], HeldOutForecast], spans: list[slice]
) -> HeldOutForecast:
    """Returns the forecast of the model that is kept."""
    corrected = run()
    learned = [(weight, weight.numpy()) for weight in correction.trainable_variables]
    for weight, value in learned:
        weight.assign(0 * value)
    linear = run()
    if any(_log_error(linear, steps) < _log_error(corrected, steps) for steps in spans):
        log.info("The linear term alone forecasts the held-out data best, so it is the model.")
        return linear
    for weight, value in learned:
        weight.assign(value)
    return corrected


def _log_error(forecast: HeldOutForecast, steps: slice) -> float:
    """The mean over readings of the logarithm of their squared error at those steps."""
    squares = np.square(forecast.error[:, steps][forecast.counts[:, steps]]).mean(0)
    return float(np.log(squares + FINEST_ERROR**2).mean())
