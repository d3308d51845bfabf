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
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.timing import Case, in_new_process, matmul_ms, measure

MATMUL_MS = (101, 90)  # Like every pair below: with AVX2, and with AVX-512 bfloat16.
SHEEPRL = """
exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=gym env.id=Pendulum-v1 env.num_envs=1 env.sync_env=True
env.capture_video=False algo.cnn_keys.encoder=[] algo.cnn_keys.decoder=[]
algo.mlp_keys.encoder=[state] algo.learning_starts=1024 algo.replay_ratio=1 buffer.size=10000
num_threads=2
"""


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
