"""Times one agent's update and action on synthetic data, for `speed` and `gpu`."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import psutil

from tfwm.config.loading import load_config
from tfwm.core.spaces import Leaf, Spaces
from tfwm.core.tasks import Task
from tfwm.replay.buffer import Replay


class Case(NamedTuple):
    presets: str
    pixels: bool
    baselines: dict[str, tuple[float, float]]  # In milliseconds.
    settings: Mapping[str, Any] = {}


def timings(function: Callable[[], Any], seconds: float = 5.0, calls: int = 3) -> list[float]:
    """Milliseconds of at least that many calls, after one to warm up."""
    function()
    times: list[float] = []
    while len(times) < calls or sum(times) < 1000 * seconds:
        start = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start))
    return times


def synthetic_replay(pixels: bool, rows: int = 1000) -> Replay:
    seen = (
        Leaf((), "image", (64, 64, 3), "uint8") if pixels else Leaf((), "vector", (24,), "float32")
    )
    action = Leaf((), "vector", (6,), "float32", (-1.0,) * 6, (1.0,) * 6)
    spaces, rng = Spaces((seen,), (action,), 500), np.random.default_rng(0)
    replay = Replay(spaces, rows, 1)
    sizes = {"uint8": 255, "float32": 1, "bool": 0}
    columns = spaces.columns.items()
    replay.extend({k: (sizes[t] * rng.random((rows, 1, *s))).astype(t) for k, (s, t) in columns})
    return replay


def measure(case: Case, overrides: dict[str, Any]) -> dict[str, float]:
    from benchmarks.flops import count_flops
    from tfwm.agents.assembly import Assembly

    config = load_config(case.presets.split(), {**case.settings, **overrides}, pixels=case.pixels)
    replay = synthetic_replay(case.pixels)
    assembly = Assembly(config, [Task("synthetic", replay.spaces)])
    batches = assembly.sample([[replay]], np.random.default_rng(0))
    before = time.perf_counter()
    assembly.update(batches)
    result = {"first": 1000 * (time.perf_counter() - before)}
    result["start"] = 1000 * (time.time() - psutil.Process().create_time())
    result["update"] = statistics.median(timings(lambda: assembly.update(batches)))
    policy, rows = assembly.policy("sample"), {"obs": batches[0]["obs"][:1, 0]}
    state, is_first = policy.initial(1), np.zeros(1, bool)
    result["action"] = statistics.median(timings(lambda: policy(rows, state, is_first)))
    result["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Timed beside the update, since a shared machine's speed drifts within minutes.
    result["matmul"] = matmul_ms("float32")
    # As one program: concurrent ones repeat a little work, which earns no credit.
    graph = assembly.execution.compile(assembly.trace).get_concrete_function(batches).graph
    return result | {"rate": count_flops(graph) / result["update"] / 1e6}


def matmul_ms(dtype: str) -> float:
    import tensorflow as tf

    x = tf.cast(tf.random.normal([2048, 2048]), dtype)
    return min(timings(lambda: (x @ x)[0, 0].numpy(), seconds=0, calls=10))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
