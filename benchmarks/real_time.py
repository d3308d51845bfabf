"""Learns on a clock, and reports the score, the wall time, the steps' lateness and the memory.

    python -m benchmarks.real_time --task problems.py:Stage --seeds 0 1 2

Run it on a quiet machine. The task needs a `reference()` controller, which scores 1 where random
play scores 0. Other flags go to `tfwm train`, which starts with nothing cached. Lateness is taken
from the times at which the plant's `step` was called, and not from the run's own log.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import tfwm
from tfwm.config.imports import import_callable
from tfwm.storage.metrics import read_metrics

GOALS = {"seconds": 360, "share_over_10_ms": 0.01, "latest_ms": 200, "peak_gb": 4}


class Timed(gym.Wrapper):
    """Writes to `record` when each step began, and how long after the one before."""

    def __init__(self, task: str, record: str) -> None:
        super().__init__(import_callable(task, "task")())
        self.record, self.times = Path(record), []
        self.record.touch(exist_ok=False)  # A second copy fails.

    def reset(self, **options: Any) -> Any:
        result = super().reset(**options)
        self.previous = time.perf_counter()
        return result

    def step(self, action: Any) -> Any:
        now = time.perf_counter()
        self.times.append((time.time(), now - self.previous))
        self.previous = now
        return super().step(action)

    def close(self) -> None:
        self.record.write_text(json.dumps(self.times))


def train(args: argparse.Namespace, flags: list[str], seed: int, folder: Path) -> dict[str, float]:
    record, plant = folder / "times.json", f"{__file__}:Timed"
    settings = {"task": plant, "task_args.task": args.task, "task_args.record": record}
    settings |= {"control_hz": args.hz, "steps": args.steps, "seed": seed, "logdir": folder / "run"}
    words = [f"--{key}={value}" for key, value in settings.items()]
    start, cold = time.time(), os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    process = subprocess.Popen([sys.executable, "-m", "tfwm", "train", *flags, *words], env=cold)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.time() - start
    if status:
        sys.exit("Training failed.")
    times, gaps = np.array(json.loads(record.read_text())).T
    late = 1000 * (gaps - 1 / args.hz)
    lines = read_metrics(folder / "run")
    return {
        "seconds": seconds,
        "first_step_at": times[0] - start,
        "share_over_10_ms": np.mean(late > 10),
        "latest_ms": late.max(),
        "logged_latest_ms": max(line.get("lateness_max_ms", 0) for line in lines),
        "updates": lines[-1]["updates"],
        "peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
    }


def mean_return(env: gym.Env, act: Callable[[], Any], seeds: range) -> float:
    total = 0.0
    for seed in seeds:
        env.reset(seed=seed)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(act())
            total, ended = total + float(reward), terminated or truncated
    return total / len(seeds)


def score(task: str, run: Path, seeds: range) -> float:
    env = import_callable(task, "task")()
    env.action_space.seed(seeds.start)
    random, reference = (
        mean_return(env, x, seeds) for x in (env.action_space.sample, env.reference)
    )
    agent = tfwm.load(run, trust=True, control_hz=0, task_args={})
    reached = agent.evaluate(env, len(seeds), seeds.start)["mean_return"]
    return (reached - random) / (reference - random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--task", required=True, help="path.py:Name")
    parser.add_argument("--hz", type=float, default=20)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=100, help="for the score")
    parser.add_argument("--solved", type=float, default=0.9)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        folders = {seed: Path(tempfile.mkdtemp(dir=root)) for seed in args.seeds}
        # Scores come last: a child's peak memory would include the TensorFlow loaded here.
        results = {seed: train(args, flags, seed, folder) for seed, folder in folders.items()}
        for seed, result in results.items():
            episodes = range(1000 * (seed + 1), 1000 * (seed + 1) + args.episodes)
            result["score"] = score(args.task, folders[seed] / "run", episodes)
            missed = [name for name, limit in GOALS.items() if result[name] >= limit]
            missed += ["score"] * (result["score"] < args.solved)
            figures = ", ".join(f"{name} {value:.4g}" for name, value in result.items())
            print(f"seed {seed}: {figures}. Missed: {', '.join(missed) or 'nothing'}.")


if __name__ == "__main__":
    main()
