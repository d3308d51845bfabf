"""Puts columns that were logged at any times, in one file or several, on one steady clock."""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.recording import Recording
from tfwm.datasets.readers.logs.steps import GAP, MOST_GAPS, usual_step

STEADY_SHARE = 0.9  # Of a column's steps that are near the usual one, if a clock drives it.
UNSTEADY_GAP = 5  # For a reading without a steady rate, in its longer steps.
MOST_UPSAMPLING, MOST_VALUES = 10, 2 * 10**8
ON_TIME = 1e-4  # In periods. Stamps are not exact in floating point.
UNITS = "period is in seconds, or in the time column's own unit if that holds plain numbers."

log = logging.getLogger("tfwm")


class Samples(NamedTuple):
    """One column's values [N] or [N, D], at times [N] that never go back."""

    source: object
    times: Array
    values: Array


Run = dict[str, list[Samples]]
"""All that was recorded of each column, of one machine and on one clock."""


class Signal:
    """A column as a function of time. It is known in stretches, between which it has gaps."""

    def __init__(self, samples: Samples, period: float, is_reading: bool) -> None:
        self.times, self.values, self.period = samples.times, samples.values, period
        steps = np.diff(self.times)
        self.step = usual_step(steps) if len(steps) else np.inf
        if len(steps) and np.mean(np.abs(steps / self.step - 1) < 0.5) >= STEADY_SHARE:
            limit, last = GAP * max(period, self.step), self.step
        elif len(steps) and is_reading:
            limit, last = max(GAP * period, UNSTEADY_GAP * np.quantile(steps, 0.9)), 0
        else:  # An input that is logged when it changes holds until it does.
            limit = last = np.inf
        is_last = np.append(steps > limit, True)
        self.spans = np.where(is_last, 0 if is_reading else last, np.append(steps, 0))
        self.starts = self.times[np.roll(is_last, 1)]
        self.stops = (self.times + self.spans)[is_last]
        # A reading is known at its stretch's last moment, and an input only before it.
        self.stops += ON_TIME * period * (1 if is_reading else -1)

    def stretch(self, times: Array) -> Array:
        """The number of the stretch that each time is in, or -1."""
        found = np.searchsorted(self.starts, times + ON_TIME * self.period, side="right") - 1
        return np.where(times <= self.stops[found], found, -1)

    def at(self, times: Array) -> Array:
        return np.apply_along_axis(lambda x: np.interp(times, self.times, x), 0, self.values)

    def mean(self, times: Array) -> Array:
        """Over the period that starts at each time, with each value held until the next."""
        known = self._integral(np.ones(len(self.times)), times)
        return np.apply_along_axis(lambda x: self._integral(x, times) / known, 0, self.values)

    def total(self, times: Array) -> Array:
        """Likewise, with each value shared out over the time until the next."""
        return self._integral(self.values.ravel() / self.spans, times)

    def _integral(self, rates: Array, times: Array) -> Array:
        before = np.append(0, np.cumsum(rates[:-1] * self.spans[:-1]))
        ends = np.stack([times, times + self.period])
        row = (np.searchsorted(self.times, ends, side="right") - 1).clip(0)
        start, stop = before[row] + rates[row] * (ends - self.times[row]).clip(0, self.spans[row])
        return stop - start


def resample(recordings: Sequence[Recording], columns: Columns, period: float) -> Recording:
    """A row for each period in which every column is known, labelled by its episode."""
    names = [str(x.source) for x in recordings]
    source = " and ".join(names) if len(names) < 3 else f"{names[0]} and the other files"
    for name in columns.quantities:
        if not any(np.isfinite(x.values.get(name, np.nan)).any() for x in recordings):
            raise UsageError(f"There is no column '{name}' with values in {source}. Name another.")
    runs = _runs(recordings, columns)
    parts = [
        _on_grid(x, columns, period, source) for x in runs if len(x) == len(columns.quantities)
    ]
    is_first = np.concatenate([np.zeros(0, bool), *(first for first, _ in parts)])
    if is_first.all():
        spans = (f"{x.source} spans {_span(x.times)}" for x in recordings[:5])
        raise UsageError(
            f"No two times {period:g} apart have a value of every column: {', '.join(spans)}. "
            f"Give a shorter period, and files that overlap in time. {UNITS}"
        )
    if gaps := sum(first[1:].sum() for first, _ in parts):
        log.warning("%s: %d gap(s) are too long to bridge. Each starts an episode.", source, gaps)
    if lacking := len(runs) - len(parts):
        log.warning("Leaving out %d episode(s) of %s in which a column is empty.", lacking, source)
    log.info("Resampled %s to %d rows, %g apart.", source, len(is_first), period)
    values = {name: np.concatenate([x[name] for _, x in parts]) for name in columns.quantities}
    return Recording(source, np.arange(len(is_first)), values, np.cumsum(is_first), None)


def _runs(recordings: Sequence[Recording], columns: Columns) -> list[Run]:
    """Files that have every column stand alone. Others are joined, by their labels if any."""
    pieces = [piece for recording in recordings for piece in _pieces(recording)]
    if all(len(x.values) == len(columns.quantities) for x in recordings):
        return [{name: [samples] for name, samples in piece.items()} for _, piece in pieces]
    labels = dict.fromkeys(label for label, _ in pieces if label) or {"": None}
    runs: dict[str, Run] = {label: collections.defaultdict(list) for label in labels}
    for label, piece in pieces:
        for owner, name in itertools.product([label] if label else runs, piece):
            runs[owner][name].append(piece[name])
    return list(runs.values())


def _pieces(recording: Recording) -> Iterator[tuple[str, dict[str, Samples]]]:
    """Each label's columns, cut where the time goes back."""
    assert recording.times is not None
    order, source = recording.in_sequence(), recording.source
    is_other = np.diff(recording.labels[order]) != 0
    is_back = (np.diff(recording.times[order]) < 0) & ~is_other
    if is_back.any():
        first = recording.rows[order[1:]][is_back][0]
        problem = (
            f"The time in {source} goes back at {is_back.sum():,} row(s), first at row {first}."
        )
        if is_back.sum() > max(MOST_GAPS * len(order), 3):
            raise UsageError(f"{problem} Sort the log by time.")
        log.warning("%s Each starts an episode.", problem)
    for rows in np.split(order, np.flatnonzero(is_other | is_back) + 1):
        piece = {}
        for name, values in recording.values.items():
            if len(known := rows[np.isfinite(values[rows]).reshape(len(rows), -1).all(axis=1)]):
                piece[name] = Samples(source, recording.times[known], values[known])
        yield (recording.label_names or [""])[recording.labels[rows[0]]], piece


def _end_to_end(name: str, pieces: list[Samples], origin: float) -> Samples:
    """With times from `origin`, and only the last of the rows that share one."""
    pieces = sorted(pieces, key=lambda piece: piece.times[0])
    for early, late in itertools.pairwise(pieces):
        if late.times[0] < early.times[-1]:
            raise UsageError(
                f"'{name}' is recorded twice for the same time: in {early.source} for "
                f"{_span(early.times)}, and in {late.source} for {_span(late.times)}. To join "
                "files, give each column once, with a time that never goes back, such as UTC."
            )
    times = np.concatenate([piece.times for piece in pieces]) - origin
    times = times.round(6) if abs(origin) > 1e8 else times  # A date has no finer digits.
    is_kept = np.append(np.diff(times) > 0, True)
    values = np.concatenate([piece.values for piece in pieces])
    return Samples(pieces[0].source, times[is_kept], values[is_kept])


def _on_grid(
    run: Run, columns: Columns, period: float, source: str
) -> tuple[Array, dict[str, Array]]:
    """Which rows start an episode [N], and each column's values in them."""
    readings = columns.readings
    origin = max(min(piece.times[0] for piece in run[name]) for name in readings)
    signals = {
        name: Signal(_end_to_end(name, pieces, origin), period, name in readings)
        for name, pieces in run.items()
    }
    # Only where one reading is known, so that a stray date costs no memory.
    starts, stops = signals[readings[0]].starts / period, signals[readings[0]].stops / period
    finest = min(signal.step for signal in signals.values())
    size = (stops - starts).sum() * sum(signal.values[0].size for signal in signals.values())
    if MOST_UPSAMPLING * period * (1 + ON_TIME) < finest < np.inf or size > MOST_VALUES:
        raise UsageError(
            f"period is {period:g}, which is too short for {source}, whose fastest column has "
            f"steps of {finest:g}. Give a longer one. {UNITS}"
        )
    ticks = np.concatenate(list(map(np.arange, np.ceil(starts - ON_TIME), np.floor(stops) + 1)))
    stretches = np.stack([signal.stretch(ticks * period) for signal in signals.values()])
    is_known = (stretches >= 0).all(axis=0)
    times = ticks[is_known] * period
    values = {}
    for name, signal in signals.items():
        over_step = signal.total if name in columns.reward else signal.mean
        read = signal.at if name in readings else over_step
        values[name] = (read(times) if len(times) else signal.values[:0]).astype(np.float32)
    return np.abs(np.diff(stretches[:, is_known], prepend=-1)).sum(axis=0) > 0, values


def _span(times: Array | None) -> str:
    assert times is not None
    ends = times.min(), times.max()
    is_date = 1e8 < ends[0] <= ends[1] < 1e10
    return " to ".join(str(np.datetime64(int(x), "s")) if is_date else f"{x:g}" for x in ends)
