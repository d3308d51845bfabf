"""The time and memory that loading a CSV log takes.

    python benchmarks/logs.py

Every measurement has a fresh process, and includes importing pandas and Arrow.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tfwm.datasets.load import load_dataset

BLOCK_ROWS = 1000
# A label, then the rows, the columns, the separator, a number's format and the kind of time.
CASES = [
    ("seconds", 200_000, 6, ",", "0.4f", "seconds"),
    ("seconds", 2_000_000, 6, ",", "0.4f", "seconds"),
    ("ISO dates", 2_000_000, 6, ",", "0.4f", "iso"),
    ("NumPy's 19 digits, between spaces", 2_000_000, 6, " ", "0.18e", "seconds"),
    ("decimal commas, day-first dates", 2_000_000, 6, ";", "0,4f", "day first"),
    ("4 of 500 columns", 18_000, 500, ",", "0.4f", "seconds"),
]


def stamps(start: int, kind: str) -> list[str]:
    seconds = np.arange(start, start + BLOCK_ROWS)
    if kind == "seconds":
        return list(map(str, seconds.tolist()))
    dates = np.datetime_as_string(np.datetime64("2024-03-01T00:00:00") + seconds).tolist()
    return dates if kind == "iso" else [f"{x[8:10]}.{x[5:7]}.{x[:4]} {x[11:]}" for x in dates]


def write(path: Path, rows: int, columns: int, separator: str, style: str, kind: str) -> None:
    block = np.random.default_rng(0).normal(size=(BLOCK_ROWS, columns - 1))
    spec, mark = style.replace(",", "."), style[1]
    lines = [separator.join(format(x, spec).replace(".", mark) for x in row) for row in block]
    with path.open("w") as file:
        print("time", *(f"x{i}" for i in range(columns - 1)), sep=separator, file=file)
        for start in range(0, rows, BLOCK_ROWS):
            pairs = zip(stamps(start, kind), lines, strict=True)
            file.writelines(f"{stamp}{separator}{line}\n" for stamp, line in pairs)


def measure(path: Path, rows: int, quantities: int) -> tuple[float, float, int]:
    """Seconds on the clock, seconds of CPU time, and the peak of resident bytes."""
    *observation, action = (f"x{i}" for i in range(quantities))
    clock, cpu = time.perf_counter(), time.process_time()
    data = load_dataset(path, observation=observation, action=action, time="time")
    clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    assert (data.steps, data.episodes) == (rows, 1)
    unit = 1 if sys.platform == "darwin" else 1024
    return clock, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    print("| log | rows | file | clock | CPU time | peak memory |\n|---|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    for label, rows, columns, *spelling in CASES:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
            write(path := Path(folder, "log.csv"), rows, columns, *spelling)
            clock, cpu, peak = pool.submit(measure, path, rows, 5 if columns == 6 else 3).result()
            print(
                f"| {label} | {rows:,} | {path.stat().st_size / 1e6:.0f} MB | {clock:.1f} s "
                f"| {cpu:.1f} s | {peak / 1e6:.0f} MB |"
            )


if __name__ == "__main__":
    main()
