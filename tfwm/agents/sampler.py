"""Draws the batches that a learner wants."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.images import sized_like
from tfwm.core.rows import Rows, concatenate_rows
from tfwm.core.tasks import Task
from tfwm.data.dataset import Dataset
from tfwm.data.replay import Replay
from tfwm.nn.execution import Execution

_EXTREMES = {"longest": max, "shortest_terminated": min}  # Of the episodes' lengths.


class Sampler:
    """Makes this worker's part of each batch, whose windows have `length` rows."""

    def __init__(
        self, config: Config, length: int, tasks: Sequence[Task], execution: Execution
    ) -> None:
        self.size, self.dataset_share = config.batch_size, config.dataset_share
        self.length, self.tasks, self.execution = length, tasks, execution

    def __call__(
        self, sources: Sequence[Sequence[Dataset | Replay]], rng: np.random.Generator
    ) -> list[Rows]:
        """For each task, windows [B, T, ...] from its one source, or its dataset and its replay."""
        batches = []
        for task, share, own in zip(self.tasks, self.shares, sources, strict=True):
            counts = zip(own, self._divide(share) if len(own) == 2 else [share], strict=True)
            parts = [source.sample(count, self.length, rng) for source, count in counts if count]
            parts = [task.spaces.with_signals(sized_like(part, parts[0], 2)) for part in parts]
            rows = parts[0] if len(parts) == 1 else concatenate_rows(parts)
            rows["key"] = rng.integers(2**31, size=share, dtype=np.int32)
            for name, extreme in _EXTREMES.items():
                value = extreme(getattr(source._lengths, name) for source in own)
                rows[name] = np.full(share, value, np.float32)
            if "cost" in rows:
                recent = own[-1].costs.watch() if isinstance(own[-1], Replay) else np.nan
                rows["recent_cost"] = np.full(share, recent, np.float32)
            batches.append(rows)
        return batches

    def _divide(self, windows: int) -> list[int]:
        """Between a dataset and a replay. Rounding leaves out neither."""
        recorded = math.floor(windows * self.dataset_share + 0.5)
        if 0 < self.dataset_share < 1 and windows > 1:
            recorded = min(max(recorded, 1), windows - 1)
        return [recorded, windows - recorded]

    def blank(self) -> list[Rows]:
        """Zeros in the form of a batch, in a number that suits any number of replicas."""
        replicas, batches = self.execution.replicas, []
        share = -(-self.size // (replicas * len(self.tasks))) * replicas
        for task in self.tasks:
            rows = task.spaces.blank_rows(share, self.length)
            per_window = [*_EXTREMES, *["recent_cost"] * ("cost" in rows)]
            rows |= {name: np.zeros(share, np.float32) for name in per_window}
            batches.append(rows | {"key": np.zeros(share, np.int32)})
        return batches

    @functools.cached_property
    def shares(self) -> list[int]:
        """How many windows of each task this worker samples."""
        execution, tasks = self.execution, len(self.tasks)
        if execution.strategy is None:
            return _spread(self.size, tasks)
        if self.size % (execution.replicas * tasks):
            raise UsageError(
                f"batch_size is {self.size}; with {execution.replicas} replicas, make it a "
                f"multiple of {execution.replicas * tasks}, or set strategy to single."
            )
        devices = len(execution.strategy.extended.worker_devices)
        return [self.size // tasks // execution.replicas * devices] * tasks


def _spread(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]
