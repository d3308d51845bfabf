"""Memory and speed of the replay and of datasets, each at two sizes a factor of ten apart.

    python benchmarks/memory.py

Every measurement has a fresh process. Times are CPU time, so other work disturbs them little.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil

from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.dataset import Dataset
from tfwm.datasets.load import load_dataset
from tfwm.replay.buffer import Replay

MB = 1e6
STREAMS = 4
BATCH = (16, 64)
ACTION = (Leaf((), "vector", (6,), "float32", (-1.0,) * 6, (1.0,) * 6),)
SPACES = {
    "24 numbers": Spaces((Leaf((), "vector", (24,), "float32"),), ACTION),
    "64x64x3 frames": Spaces((Leaf((), "image", (64, 64, 3), "uint8"),), ACTION),
}


def resident() -> int:
    return psutil.Process().memory_info().rss


def peak_resident() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def sampling_ms(source: Replay | Dataset) -> float:
    rng = np.random.default_rng(0)
    times = []
    for _ in range(300):
        start = time.thread_time()
        source.sample(*BATCH, rng)
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def measure_replay(name: str, rows: int) -> str:
    spaces = SPACES[name]
    step = {key: np.ones((STREAMS, *shape), kind) for key, (shape, kind) in spaces.columns.items()}
    before = resident()
    # A capacity that is never reached is the worst case: the replay has room to spare.
    replay = Replay(spaces, 10**12, STREAMS)
    for _ in range(rows // STREAMS):
        replay.add(step)
    raw, used = rows * spaces.row_bytes, resident() - before
    peak = max(peak_resident() - before, used)
    return (
        f"| {name} | {rows:,} | {raw / MB:,.0f} MB | {used / raw:.2f} | {peak / raw:.2f} "
        f"| {sampling_ms(replay):.2f} ms |"
    )


def write_d4rl(path: Path, steps: int) -> None:
    """Hopper's shapes, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, shape in {"observations": (11,), "actions": (3,), "rewards": ()}.items():
            file[name] = rng.random((steps, *shape), np.float32)
        file["terminals"] = np.zeros(steps, bool)
        file["timeouts"] = np.arange(steps) % 1000 == 999


def measure_dataset(path: Path) -> str:
    before, start = resident(), time.process_time()
    dataset = load_dataset(path)
    seconds, peak = time.process_time() - start, peak_resident() - before
    return (
        f"| {dataset.steps:,} | {len(dataset) * dataset.spaces.row_bytes / MB:,.0f} MB "
        f"| {seconds:.2f} s | {peak / MB:,.0f} MB | {sampling_ms(dataset):.2f} ms |"
    )


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print("| replay of | rows | raw | resident / raw | peak / raw | a 16 x 64 batch |")
    print("|---|---|---|---|---|---|")
    for name, rows in zip(SPACES, (1_000_000, 200_000), strict=True):
        for size in (rows // 10, rows):
            print(in_fresh_process(measure_replay, name, size), flush=True)
    print("\n| dataset steps | raw | reading | peak memory | a 16 x 64 batch |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "steps.hdf5"
        for steps in (1_000_000, 10_000_000):
            in_fresh_process(write_d4rl, path, steps)
            print(in_fresh_process(measure_dataset, path), flush=True)


if __name__ == "__main__":
    main()
