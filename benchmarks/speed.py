"""Update time, acting latency, start-up and memory, beside the authors' own code.

    python -m benchmarks.speed [CASE ...]
    python -m benchmarks.speed v3_1m_state --sheeprl VENV/bin/sheeprl
    python -m benchmarks.speed ours_state --scaling
    python -m benchmarks.speed --gpu

Each case has a fresh process, synthetic data with 24 inputs or 64x64x3 images and 6 actions, and
`precision auto`. Use a quiet machine. The baselines are medians of the authors' code in float32 on
2 cores, measured in December 2026 on two kinds of CPU: DreamerV3 e3f0224 on JAX 0.11.2 (0.10.2
with AVX-512), DreamerV2 07d906e on TensorFlow 2.22 and TD-MPC2 e9f5932 on PyTorch 2.13. They are
scaled by how long a 2048x2048 product takes here, so the ratios are estimates.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from tfwm.core.config.loading import load_config
from tfwm.core.spaces import Leaf, Spaces
from tfwm.core.tasks import Task
from tfwm.data.replay import Replay

MATMUL_MS = (101, 90)  # Like every pair below: with AVX2, and with AVX-512 bfloat16.
SHEEPRL = """
exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=gym env.id=Pendulum-v1 env.num_envs=1 env.sync_env=True
env.capture_video=False algo.cnn_keys.encoder=[] algo.cnn_keys.decoder=[]
algo.mlp_keys.encoder=[state] algo.learning_starts=1024 algo.replay_ratio=1 buffer.size=10000
num_threads=2
"""


class Case(NamedTuple):
    presets: str
    pixels: bool
    baselines: dict[str, tuple[float, float]]  # In milliseconds.
    settings: Mapping[str, Any] = {}


CASES = {
    "v3_1m_state": Case(
        "dreamer_v3 size1m",
        False,
        {"update": (755, 657), "action": (1.64, 1.09), "start": (41_000, 31_000)},
    ),
    "v3_1m_pixels": Case("dreamer_v3 size1m", True, {"update": (5530, 4764)}),
    "v3_12m_state": Case("dreamer_v3 size12m", False, {"update": (5338, 5291)}),
    "v2_plan2explore": Case("dreamer_v2 dmc_vision plan2explore", True, {"update": (15790, 13749)}),
    "tdmpc2_5m": Case(
        "tdmpc2",
        False,
        {"update": (542, 461), "action": (520, 430)},
        {"tdmpc2.termination_scale": 0},  # The baseline has no such head.
    ),
    "ours_state": Case("", False, {}),
    "ours_pixels": Case("", True, {}),
}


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


def sheeprl_ms(program: str) -> float:
    """An update of SheepRL's DreamerV3 of 0.64M parameters: the cost of each further step."""

    def run(updates: int) -> float:
        flags = [*SHEEPRL.split(), f"algo.total_steps={1024 + updates}"]
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            subprocess.run([program, *flags], cwd=folder, check=True, capture_output=True)
            return 1000 * (time.perf_counter() - start)

    run(1)  # Fills the file cache.
    return (run(45) - run(5)) / 40


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(names: list[str], overrides: dict[str, Any]) -> None:
    kind = int("avx512_bf16" in Path("/proc/cpuinfo").read_text())
    if kind:
        print(f"A bfloat16 product takes {in_new_process(matmul_ms, 'bfloat16'):.0f} ms.\n")
    print("| case | update, ms | GFLOP/s | product, ms | its GFLOP/s | action, ms ", end="")
    print("| start, s | GiB | times faster |\n" + "|---" * 9 + "|")
    for name in names:
        result = in_new_process(measure, CASES[name], overrides)
        scale = result["matmul"] / MATMUL_MS[kind]
        ratios = ", ".join(
            f"{what} {baseline[kind] * scale / result[what]:.2f}"
            for what, baseline in CASES[name].baselines.items()
        )
        update = f"{result['update']:.0f} | {result['rate']:.0f}"
        product = f"{result['matmul']:.0f} | {2 * 2048**3 / result['matmul'] / 1e6:.0f}"
        rest = f"{result['action']:.2f} | {result['start'] / 1000:.0f} | {result['memory']:.2f}"
        print(f"| {name} | {update} | {product} | {rest} | {ratios} |", flush=True)


def scaling(name: str, overrides: dict[str, Any]) -> None:
    """Ten times the batch, and ten times the length, imagining from every state."""
    print("| batch | update, ms | tracing and compiling, s | GiB |\n|---|---|---|---|")
    for size, length in ((16, 32), (160, 32), (16, 320)):
        shape = {"batch_size": size, "batch_length": length, "actor_critic.starts": 0}
        result = in_new_process(measure, CASES[name], overrides | shape)
        compiling = (result["first"] - result["update"]) / 1000
        figures = f"{result['update']:.0f} | {compiling:.0f} | {result['memory']:.1f}"
        print(f"| {size}x{length} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"))
    parser.add_argument("--scaling", action="store_true", help=scaling.__doc__)
    parser.add_argument("--sheeprl", help="the program, from an environment of its own")
    parser.add_argument("--gpu", action="store_true", help="a table to paste, for one NVIDIA GPU")
    args = parser.parse_args()
    os.environ.setdefault("TF_XLA_FLAGS", "")  # Starts are timed with nothing cached.
    if args.gpu:
        from benchmarks import gpu

        gpu.report(args.cases, dict(args.set))
    elif args.scaling:
        for name in args.cases or ["ours_state"]:
            scaling(name, dict(args.set))
    else:
        compare(args.cases or list(CASES), dict(args.set))
    if args.sheeprl:
        print(f"\nSheepRL's update, beside v3_1m_state: {sheeprl_ms(args.sheeprl):.0f} ms")


if __name__ == "__main__":
    main()
