"""Draws the batches that a learner wants, and takes back what an update says of their rows."""

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfwm.config.schema import Config
from tfwm.contracts import Window
from tfwm.core.errors import UsageError, choose
from tfwm.core.images import sized_like
from tfwm.core.rows import STORED, Array, Rows, concatenate_rows, index_rows
from tfwm.core.tasks import Task
from tfwm.datasets.dataset import Dataset
from tfwm.execution.graphs import Execution
from tfwm.replay.buffer import Replay
from tfwm.replay.selectors import Selector, SideColumn, Uniform, make_selector

PRIORITY = "priority"  # Among what an update sends back, beside the `STORED` columns.
_EXTREMES = {"longest": max, "shortest_terminated": min}  # Of the episodes' lengths.

TaskSources: TypeAlias = Sequence[Sequence[Dataset | Replay]]
"""For each task: its one source, or its dataset and its replay."""


class DatasetRows:
    """A dataset as one stream of numbered rows, which is how a `Replay` presents itself."""

    streams = 1

    def __init__(self, dataset: Dataset) -> None:
        self._table, self.capacity, self.held = dataset._table, len(dataset), range(len(dataset))

    def column(self, key: str, rows: Array) -> Array:
        key = choose(key, self._table.columns, "column")
        return self._table.columns[key][self._table.locate(rows)]

    def sample(self, count: int, length: int, rng: np.random.Generator, starts: Array) -> Rows:
        return self._table.sample(count, length, rng, starts)


class Notes(NamedTuple):
    """What an agent keeps about the rows of one source."""

    selector: Selector
    stored: dict[str, SideColumn]


class Selection(NamedTuple):
    """Windows that a selector chose from one source. `rows` [B, T] numbers their rows."""

    source: Replay | DatasetRows
    notes: Notes
    rows: Array


class Notebook:
    """The `Notes` on each source, for as long as that source lives.

    Args:
        stored: As `Learner.stored_sizes`.
    """

    def __init__(self, config: Config, stored: Mapping[str, int]) -> None:
        self.config, self.stored = config, {STORED + name: size for name, size in stored.items()}
        self._notes = weakref.WeakKeyDictionary[Dataset | Replay, Notes]()
        selector = make_selector(config)
        self.needs_priorities = selector.needs_priorities
        self.hears_updates = bool(stored) or selector.needs_priorities
        # Uniform windows need no notes, and the sources draw them more quickly.
        self.is_needed = bool(stored) or type(selector) is not Uniform

    def __getitem__(self, source: Dataset | Replay) -> Notes:
        if source not in self._notes:
            columns = {name: SideColumn((size,), np.float32) for name, size in self.stored.items()}
            self._notes[source] = Notes(make_selector(self.config), columns)
        return self._notes[source]


class Sampler:
    """Makes this worker's part of each batch of `size` windows.

    Args:
        past: The rows before each window that only fill the learner's history or context.
    """

    def __init__(
        self,
        notebook: Notebook,
        size: int,
        window: Window,
        past: int,
        tasks: Sequence[Task],
        execution: Execution,
    ) -> None:
        self.notebook, self.size, self.window, self.past = notebook, size, window, past
        self.length, self.tasks, self.execution = past + window.length, tasks, execution

    def __call__(
        self,
        sources: TaskSources,
        rng: np.random.Generator,
        selections: Sequence[Sequence[Selection]] = (),
    ) -> list[Rows]:
        """For each task, windows [B, T, ...]: those of `selections`, or else uniform ones."""
        batches = []
        for index, (task, share) in enumerate(zip(self.tasks, self.shares, strict=True)):
            if selections:
                parts = [self._read(selection, rng) for selection in selections[index]]
            else:
                counts = self._divide(sources[index], share)
                parts = [source.sample(count, self.length, rng) for source, count in counts]
            parts = [task.spaces.with_signals(sized_like(part, parts[0], 2)) for part in parts]
            rows = parts[0] if len(parts) == 1 else concatenate_rows(parts)
            rows["key"] = rng.integers(2**31, size=share, dtype=np.int32)
            for name, extreme in _EXTREMES.items():
                value = extreme(getattr(source._lengths, name) for source in sources[index])
                rows[name] = np.full(share, value, np.float32)
            rows["data_rows"] = np.full(share, sum(map(len, sources[index])), np.float32)
            if "cost" in rows:
                newest = sources[index][-1]
                recent = newest.costs.mean() if isinstance(newest, Replay) else np.nan
                rows["recent_cost"] = np.full(share, recent, np.float32)
            batches.append(self._nothing_stored(share) | rows)
        return batches

    def select(self, sources: TaskSources, rng: np.random.Generator) -> list[list[Selection]]:
        """For each task and source, the selector's windows."""
        return [
            [self._select(source, count, rng) for source, count in self._divide(of_task, share)]
            for of_task, share in zip(sources, self.shares, strict=True)
        ]

    def write_back(self, selections: Sequence[Sequence[Selection]], results: Rows) -> None:
        """Takes an update's priorities [B, T or fewer] and stored values [B, T, size]."""
        start = 0
        for source, notes, rows in (selection for task in selections for selection in task):
            values, rows = (
                index_rows(results, np.s_[start : start + len(rows)]),
                rows[:, self.past :],
            )
            start += len(rows)
            if (priority := values.pop(PRIORITY, None)) is not None:
                notes.selector.update(
                    source, rows[:, : priority.shape[1]].ravel(), priority.ravel()
                )
            for name, value in values.items():
                finite = np.isfinite(value).all(-1)  # Or one overflow would spoil a row for good.
                notes.stored[name].values[rows[finite] % source.capacity] = value[finite]

    def blank(self) -> list[Rows]:
        """Zeros in the form of a batch, in a number that suits any number of replicas."""
        replicas, batches = self.execution.replicas, []
        share = -(-self.size // (replicas * len(self.tasks))) * replicas
        for task in self.tasks:
            rows = task.spaces.blank_rows(share, self.length) | self._nothing_stored(share)
            per_window = [*_EXTREMES, "data_rows", *(["recent_cost"] if "cost" in rows else [])]
            rows |= {name: np.zeros(share, np.float32) for name in per_window}
            batches.append(rows | {"key": np.zeros(share, np.int32)})
        return batches

    @functools.cached_property
    def shares(self) -> list[int]:
        """How many windows of each task this worker samples."""
        execution, tasks = self.execution, len(self.tasks)
        if execution.strategy is None:
            return [self.size // tasks + (index < self.size % tasks) for index in range(tasks)]
        if self.size % (execution.replicas * tasks):
            raise UsageError(
                f"batch_size is {self.size}; with {execution.replicas} replicas, make it a "
                f"multiple of {execution.replicas * tasks}, or set strategy to single."
            )
        devices = len(execution.strategy.extended.worker_devices)
        return [self.size // tasks // execution.replicas * devices] * tasks

    def _divide(
        self, sources: Sequence[Dataset | Replay], windows: int
    ) -> list[tuple[Dataset | Replay, int]]:
        """Between a dataset and a replay. Rounding leaves out neither."""
        if len(sources) == 1:
            return [(sources[0], windows)]
        share = self.notebook.config.dataset_share
        recorded = math.floor(windows * share + 0.5)
        if 0 < share < 1 and windows > 1:
            recorded = min(max(recorded, 1), windows - 1)
        return [
            pair for pair in zip(sources, (recorded, windows - recorded), strict=True) if pair[1]
        ]

    def _select(self, data: Dataset | Replay, count: int, rng: np.random.Generator) -> Selection:
        source, notes = data if isinstance(data, Replay) else DatasetRows(data), self.notebook[data]
        held, chosen = source.held, np.asarray(notes.selector.sample(source, count, rng))
        is_numbers = chosen.shape == (count,) and chosen.dtype.kind in "iu"
        if not (is_numbers and held.start <= chosen.min() and chosen.max() < held.stop):
            raise UsageError(
                f"The replay selector must return {count} whole numbers from {held}, not {chosen}."
            )
        # A learner that observes only some rows of a window learns from its first.
        before = self.past + rng.integers(
            1 if self.window.observed else self.window.length, size=count
        )
        steps = np.arange(self.length) - before[:, None]
        inside = (chosen.astype(np.int64)[:, None] - held.start + steps * source.streams) % len(
            held
        )
        return Selection(source, notes, held.start + inside)

    def _read(self, selection: Selection, rng: np.random.Generator) -> Rows:
        source, notes, rows = selection
        if notes.stored and getattr(source, "hindsight", None):
            raise UsageError(
                "What the learner stores with a row, such as a state, would belong to another "
                "goal after hindsight. Set hindsight to 0, or store nothing."
            )
        windows = source.sample(len(rows), self.length, rng, rows[:, 0] - source.held.start)
        for name, column in notes.stored.items():
            column.admit(source)
            windows[name] = column.values[rows % source.capacity]
        return windows

    def _nothing_stored(self, windows: int) -> Rows:
        sizes = self.notebook.stored.items()
        return {name: np.zeros([windows, self.length, size], np.float32) for name, size in sizes}
