"""What `python -m benchmarks.speed --gpu` prints.

Updates and actions are timed on synthetic batches, with and without loops inside CUDA graphs.
The frames/s, the device's use and its memory are from a real run on walker_walk with eight
environments, after it has compiled.
"""

import contextlib
import importlib.metadata
import math
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import tfwm
from benchmarks.timing import Case, in_new_process, measure

CASES = {
    "ours_state": Case("", False, {}),
    "ours_pixels": Case("", True, {}),
    "v3_12m_pixels": Case("dreamer_v3 size12m", True, {}),
    "v3_50m_pixels": Case("dreamer_v3 size50m", True, {}),
    "tdmpc2_5m": Case("tdmpc2", False, {}),
    "tdmpc2_48m": Case("tdmpc2 size48m", False, {}),
}
WHOLE_LOOPS = "--xla_gpu_enable_command_buffer=+WHILE"
PREFILL, WARM_UP, FRAMES = 2000, 400, 4000
COLUMNS = [
    *("case", "update with whole loops, ms", "stepped by the host", "action, ms"),
    *("ran on", "frames/s", "device use", "device GiB"),
]


def query(fields: str) -> str:
    which = f"--id={os.environ['CUDA_VISIBLE_DEVICES']}", f"--query-gpu={fields}"
    command = ["nvidia-smi", *which, "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


@contextlib.contextmanager
def watching() -> Iterator[list[tuple[float, ...]]]:
    """A list that grows by the time, the device's use in percent, and its MiB."""
    readings: list[tuple[float, ...]] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            line = query("utilization.gpu,memory.used").replace("[N/A]", "nan")  # As under MIG.
            readings.append((time.perf_counter(), *map(float, line.split(","))))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield readings
        finally:
            done.set()
        watcher.result()


def whole_run(case: Case, overrides: dict[str, Any]) -> list[str]:
    """How it ran, its frames/s, the device's mean use, and its peak memory."""
    import keras

    from tfwm.execution.hardware import describe

    presets = ["dmc_vision" if case.pixels else "dmc_proprio", *case.presets.split()]
    settings = {"envs": 8, "prefill": PREFILL, "pretrain": 1, "eval_eps": 0, "video": False}
    agent = tfwm.Agent("dmc_walker_walk", presets, **settings | overrides)
    marks: list[tuple[float, int]] = []

    class Marker(keras.callbacks.Callback):
        def on_log(self, step: int, figures: dict[str, float]) -> None:
            if step >= PREFILL + WARM_UP:
                marks.append((time.perf_counter(), step))

    with watching() as readings:
        agent.fit(steps=PREFILL + WARM_UP + FRAMES, callbacks=[Marker()], verbose=0)
    (start, first), (end, last) = marks[0], marks[-1]
    _, use, memory = zip(*(x for x in readings if start <= x[0] <= end), strict=True)
    speed = f"{(last - first) / (end - start):.0f}"
    device = f"{statistics.mean(use):.0f}%", f"{max(memory) / 1024:.1f}"
    return [describe(agent._assembly.execution), speed, *device]


def update_with_whole_loops(case: Case, overrides: dict[str, Any]) -> float:
    """Milliseconds, or NaN if this TensorFlow aborts on the flag, as 2.18 does."""
    with mock.patch.dict(os.environ, XLA_FLAGS=f"{os.environ['XLA_FLAGS']} {WHOLE_LOOPS}"):
        try:
            return in_new_process(measure, case, overrides)["update"]
        except BrokenProcessPool:
            return math.nan


def report(names: list[str], overrides: dict[str, Any]) -> None:
    if not shutil.which("nvidia-smi"):
        sys.exit("--gpu needs an NVIDIA driver, and nvidia-smi was not found. Run without --gpu.")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    os.environ.update(CUDA_VISIBLE_DEVICES=first, CUDA_DEVICE_ORDER="PCI_BUS_ID")  # As nvidia-smi.
    card = query("name,driver_version")
    tensorflow, cores = importlib.metadata.version("tensorflow"), len(os.sched_getaffinity(0))
    print(f"tfwm {tfwm.__version__}, TensorFlow {tensorflow}, {card}, {cores} cores\n")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in names or CASES:
        stepped = in_new_process(measure, CASES[name], overrides)
        whole = update_with_whole_loops(CASES[name], overrides)
        times = (f"{x:.2f}" for x in (whole, stepped["update"], stepped["action"]))
        cells = [name, *times, *in_new_process(whole_run, CASES[name], overrides)]
        print("|", " | ".join(cells), "|", flush=True)
