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
_LEAST_GAIN, _WIDEST_TIE = 0.005, 0.1
_BEHAVIOR_UPDATES = 3000

log = logging.getLogger("tfwm")


class EarlyStopping:
    """Judges a moving average of the model's weights, which is steadier than any one of them.

    A few held-out rows cannot tell close errors apart. Of the weights that tie with the best and
    beat the first, the latest are kept, since they have learned the most from the other rows.

    Once those are back in place and calibrated, behaviours that learn from rewards go on in the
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
        self._tie = 1 + min(sum(map(len, held_out)) ** -0.5, _WIDEST_TIE)
        self._kept = self._average = self._read()
        self._errors = [self.forecaster.error()] if progress.updates else []
        self._began = self._improved_at = self._kept_at = progress.updates
        self._record = min(self._errors, default=math.inf)
        self._stops_at = math.inf

    @property
    def is_done(self) -> bool:
        return self.progress.updates >= self._stops_at

    def observe(self, *, is_last: bool) -> dict[str, float]:
        """Call it every `AVERAGE_EVERY` updates, and after the last. Returns figures to log."""
        if self._stops_at < math.inf:
            self._assign(self._kept)  # Or the running statistics would drift from under it.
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
        self._errors.append(error if math.isfinite(error) else math.inf)
        if error <= min(self._errors[0], self._tie * min(self._errors)):
            self._kept, self._kept_at = self._average, updates
        if error < (1 - _LEAST_GAIN) * self._record:
            self._record, self._improved_at = error, updates
        patience = max(_PATIENCE, (self._improved_at - self._began) / 2)
        if is_last or updates - self._improved_at >= patience:
            log.info("The model keeps its weights from update %s.", f"{self._kept_at:,}")
            self.keep_best()
            self._kept = self._read()
            self.optimizer.pause(True)
            self._stops_at = updates + (_BEHAVIOR_UPDATES if self.is_rewarded else 0)
        return {"held_out_forecast_error": error}

    def keep_best(self, *, calibrated: bool = True) -> None:
        if self._errors:
            self._assign(self._kept)
        if calibrated:
            self.forecaster.calibrate()

    def close(self) -> None:
        self.optimizer.pause(False)

    def _read(self) -> dict[str, Array]:
        return {name: variable.numpy() for name, variable in self.variables.items()}

    def _assign(self, values: dict[str, Array]) -> None:
        for name, value in values.items():
            self.variables[name].assign(np.asarray(value, self.variables[name].dtype.name))
