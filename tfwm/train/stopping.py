"""`updates: auto`: trains a world model for as long as its held-out forecasts improve."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.agents.forecast import Forecaster
from tfwm.core.rows import Array
from tfwm.datasets.dataset import Dataset
from tfwm.storage.checkpoints import Progress

AVERAGE_EVERY, CHECK_EVERY = 20, 100  # Updates.
_AVERAGED_SHARE = 1 / 3  # The average is over about the last third of the updates.
_PATIENCE = 1500  # Updates, or half of those that the best took if that is more.
_LEAST_GAIN = 0.005
_BEHAVIOR_UPDATES = 3000

log = logging.getLogger("tfwm")


class EarlyStopping:
    """Judges a moving average of the model's weights, which is steadier than any one of them.

    Once the best is back in place and calibrated, behaviours that learn from rewards go on in the
    frozen model for a while.
    """

    def __init__(self, assembly: Assembly, held_out: Sequence[Dataset], progress: Progress) -> None:
        self.progress, self.is_rewarded = progress, assembly.tasks[0].spaces.rewarded
        self.forecaster, self.optimizer = Forecaster(assembly, held_out), assembly.learner.optimizer
        # The statistics go with the weights, but the optimiser's state does not.
        self.variables = {
            name: variable
            for name, variable in assembly.scope.variables.items()
            if name.startswith(("model/", "inputs/")) and "/optimizer/" not in name
        }
        self._best = self._average = self._read()
        self._best_error = self.forecaster.error() if progress.updates else math.inf
        self._began = self._best_at = progress.updates
        self._stops_at = math.inf

    @property
    def is_done(self) -> bool:
        return self.progress.updates >= self._stops_at

    def observe(self, *, is_last: bool) -> dict[str, float]:
        """Call it every `AVERAGE_EVERY` updates, and after the last. Returns figures to log."""
        if self._stops_at < math.inf:
            self._assign(self._best)  # Or the running statistics would drift from under it.
            return {}
        updates, live = self.progress.updates, self._read()
        share = AVERAGE_EVERY / (_AVERAGED_SHARE * (updates - self._began))
        self._average = {
            name: x + max(0, 1 - share) * (self._average[name] - x)
            if self.variables[name].trainable
            else x
            for name, x in live.items()
        }
        if updates % CHECK_EVERY and not is_last:
            return {}
        self._assign(self._average)
        error = self.forecaster.error()
        self._assign(live)
        if error < (1 - _LEAST_GAIN) * self._best_error:
            self._best, self._best_error, self._best_at = self._average, error, updates
        if is_last or updates - self._best_at >= max(_PATIENCE, (self._best_at - self._began) / 2):
            log.info("The model keeps its weights from update %s.", f"{self._best_at:,}")
            self.keep_best()
            self._best = self._read()
            self.optimizer.pause(True)
            self._stops_at = updates + (_BEHAVIOR_UPDATES if self.is_rewarded else 0)
        return {"held_out_forecast_error": error}

    def keep_best(self, *, calibrated: bool = True) -> None:
        if self._best_error < math.inf:
            self._assign(self._best)
        if calibrated:
            self.forecaster.calibrate()

    def close(self) -> None:
        self.optimizer.pause(False)

    def _read(self) -> dict[str, Array]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def _assign(self, values: dict[str, Array]) -> None:
        for name, value in values.items():
            self.variables[name].assign(np.asarray(value, self.variables[name].dtype.name))
