"""A run's figures: their means, metrics.jsonl and TensorBoard events."""

import collections
import contextlib
import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.files import atomic_write, writing
from tfwm.core.rows import Array

METRICS = "metrics.jsonl"

Record = dict[str, float]


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """The lines of a run's log, without one that a crash cut short."""
    records = []
    with contextlib.suppress(FileNotFoundError):
        for line in (run / METRICS).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
    return records


def series(records: Iterable[Mapping[str, Any]], x: str, y: str) -> Array:
    """[2, T]: the values of `x` and `y` in the lines where both are finite."""
    pairs = [(line.get(x), line[y]) for line in records if y in line]
    points = np.array(pairs, float).reshape(-1, 2)
    return points[np.isfinite(points).all(1)].T


class Means:
    """Averages the values added under each name, except for two kinds.

    Counts of skipped updates keep their latest value, and `_max_ms` figures their largest.
    """

    def __init__(self) -> None:
        self._totals: Record = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)

    def add(self, record: Record) -> None:
        for name, value in record.items():
            if not math.isfinite(value):  # From an update that was skipped.
                continue
            if name.endswith("/skipped"):
                self._totals[name], self._counts[name] = value, 1
            elif name.endswith("_max_ms"):
                self._totals[name], self._counts[name] = max(value, self._totals[name]), 1
            else:
                self._totals[name] += value
                self._counts[name] += 1

    def take(self) -> Record:
        means = {name: total / self._counts[name] for name, total in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return means


class MetricsWriter:
    """Continues a run's logs from `step`, dropping whatever was logged after it."""

    def __init__(self, run: Path, step: int) -> None:
        self._path = run / METRICS
        kept = [record for record in read_metrics(run) if record["step"] <= step and step]
        with atomic_write(self._path) as file:
            file.writelines(_line(record).encode() for record in kept)
        self._events = run / f"events.out.tfevents.{time.time_ns()}"
        self._write_event(0, file_version="brain.Event:2")
        # TensorBoard hides the earlier events from a restart's step on.
        self._write_event(step + 1, session_log={"status": "START"})

    def write(self, record: Mapping[str, float]) -> None:
        with writing(self._path), self._path.open("a") as file:
            file.write(_line(record))
        values = [{"tag": k, "simple_value": v} for k, v in record.items() if k != "step"]
        self._write_event(int(record["step"]), summary={"value": values})

    def write_gif(self, name: str, step: int, gif: bytes) -> None:
        value = {"tag": name, "image": {"encoded_image_string": gif}}
        self._write_event(step, summary={"value": [value]})

    def _write_event(self, step: int, **content: Any) -> None:
        # Written here and now: TensorBoard's own writer has a thread that hangs on a full disk.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step, **content)
        with writing(self._events), self._events.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def _line(record: Mapping[str, Any]) -> str:
    # JSON has no NaN.
    finite = {k: v if v is None or math.isfinite(v) else None for k, v in record.items()}
    return json.dumps(finite) + "\n"
