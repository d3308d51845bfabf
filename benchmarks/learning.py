"""Trains named suites over seeds and prints a table. Interrupt it at will: it resumes.

    python benchmarks/learning.py pendulum cartpole
    python benchmarks/learning.py walker_walk --seeds 0 --published curves.csv

Each suite leaves SUITE.png under --logdir. `--published` adds points from a CSV file with the
columns method, input, task, frames and mean_return. `lunar_lander` and `tdmpc2_pixels` need the
`video` extra, and the former `pip install box2d`.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tfwm.storage.metrics import read_metrics

HERE = Path(__file__).parent
PENDULUM = "--task gym_Pendulum-v1 --steps 5000"
DREAMER_V3 = "--configs dmc_proprio dreamer_v3 size1m"
TDMPC2 = "--configs tdmpc2 size1m laptop"
PROPRIO, VISION = "--configs dmc_proprio --task dmc_", "--configs dmc_vision --task dmc_"
SMALL = "--network.units 128 --rssm.deter 128 --rssm.hidden 128 --prefill 1000 --train_every 4"
CONTROL = """acrobot_swingup cartpole_balance cartpole_balance_sparse cartpole_swingup
cartpole_swingup_sparse cheetah_run cup_catch finger_spin finger_turn_easy finger_turn_hard
hopper_hop hopper_stand pendulum_swingup quadruped_run quadruped_walk reacher_easy reacher_hard
walker_run walker_stand walker_walk"""
FEW_CLASSES = "--rssm.stoch 16 --rssm.classes 8"


class Suite(NamedTuple):
    flags: str
    seeds: int = 3
    episodes: int = 10
    reward_unit: float = 1.0  # Returns are divided by it, to compare with the unscaled task.
    beside_random: bool = False  # Whether random actions are scored on the same episodes.


SUITES = {
    "pendulum": Suite(PENDULUM, episodes=50),
    **{
        f"pendulum_{precision}": Suite(f"{PENDULUM} --precision {precision}", episodes=50)
        for precision in ("float32", "mixed_bfloat16")
    },
    "cartpole": Suite("--task gym_CartPole-v1 --steps 15000"),
    "rescaled": Suite("--task pendulums.py:rescaled --steps 6000", 1, 50, reward_unit=1e-3),
    "no_velocity": Suite("--task pendulums.py:no_velocity --steps 12000", 1, 50),
    "tdmpc2_pendulum": Suite(f"{TDMPC2} {PENDULUM}", episodes=20),
    "tdmpc2_pixels": Suite(f"{TDMPC2} {PENDULUM} --observation.inputs image", 1, 20),
    "tdmpc2_cartpole": Suite(f"{TDMPC2} --task gym_CartPole-v1 --steps 15000", 1),
    "tdmpc2_swingup": Suite(f"{TDMPC2} dmc_proprio --task dmc_cartpole_swingup --steps 60000", 1),
    "lunar_lander": Suite("--task gym_LunarLander-v3 --steps 50000", episodes=50),
    **{
        task: Suite(f"{PROPRIO}{task} --steps 100000", 1, 30 if "quadruped" in task else 10)
        for task in (*CONTROL.split(), "dog_stand")
    },
    **{
        body.lower(): Suite(f"--task gym_{body}-v5 --steps 50000", 2)
        for body in ("Walker2d", "HalfCheetah", "Ant")
    },
    **{
        f"vision_{task}": Suite(f"{VISION}{task} --steps 100000", 1)
        for task in ("cheetah_run", "cup_catch", "finger_spin", "walker_walk")
    },
    "vision_cartpole_balance": Suite(f"{VISION}cartpole_balance --steps 50000", 2),
    "vision_explored_balance": Suite(
        "--configs dmc_vision plan2explore --task dmc_cartpole_balance --steps 50000",
        seeds=1,
        beside_random=True,
    ),
    "dreamer_v3": Suite(f"{DREAMER_V3} --task dmc_cartpole_balance --steps 50000", 1),
    "dreamer_v3_laptop": Suite(f"{DREAMER_V3} laptop --task dmc_cartpole_balance --steps 50000", 1),
    **{
        name: Suite(f"--configs {name} laptop {SMALL} {flags}", 1, 20, beside_random=True)
        for name, flags in {
            "dreamer_v1": "--task gym_CartPole-v1 --steps 8000",
            "dreamer_v2": f"{FEW_CLASSES} --task gym_CartPole-v1 --steps 8000",
            "r2dreamer": f"{FEW_CLASSES} --task gym_CartPole-v1 --steps 15000",
        }.items()
    },
    "crafter": Suite("--configs crafter --steps 30000", 1, 50, beside_random=True),
}


def tfwm(*words: object) -> str:
    command = [sys.executable, "-m", "tfwm", *map(str, words)]
    return subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(suite: Suite, seed: int, run: Path) -> dict[str, Any]:
    """The score of the last checkpoint, and the minutes of the command that finished training."""
    result = run / "result.json"
    if not result.exists():
        before = os.times()
        tfwm("train", *suite.flags.split(), "--seed", seed, "--logdir", run)
        after = os.times()
        evaluation = ("eval", run, "--episodes", suite.episodes, "--json")
        score = json.loads(tfwm(*evaluation))
        if suite.beside_random:
            score["random"] = json.loads(tfwm(*evaluation, "--behavior", "random"))
        cpu = sum(after[2:4]) - sum(before[2:4])
        times = {"minutes": (after.elapsed - before.elapsed) / 60, "cpu_minutes": cpu / 60}
        result.write_text(json.dumps(score | times))
    return json.loads(result.read_text())


def draw(name: str, runs: list[Path], published: Path | None) -> None:
    figure = Figure((6, 3.6), layout="tight")
    axes = figure.add_subplot(title=name, xlabel="frames", ylabel="return")
    for index, run in enumerate(runs):
        points = [
            (r["frames"], r["train_return"]) for r in read_metrics(run) if "train_return" in r
        ]
        axes.plot(*zip(*points, strict=True), "C0", alpha=0.7, label=None if index else "tfwm")
    rows = csv.DictReader(published.read_text().splitlines()) if published else []
    wanted = ("vision" if name.startswith("vision_") else "proprio", name.removeprefix("vision_"))
    curves: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        if (row["input"], row["task"]) == wanted and float(row["frames"]) <= axes.get_xlim()[1]:
            point = (float(row["frames"]), float(row["mean_return"]))
            curves.setdefault(row["method"], []).append(point)
    for index, (method, points) in enumerate(curves.items(), start=1):
        axes.plot(*zip(*points, strict=True), f"C{index}o--", label=method)
    axes.legend()
    figure.savefig(runs[0].parent / f"{name}.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--logdir", type=Path, default=Path("logdir/benchmarks"))
    parser.add_argument("--published", type=Path)
    args = parser.parse_args()
    print("| suite | seed | return | minutes | CPU minutes |\n|---|---|---|---|---|")
    for name in args.suites:
        suite = SUITES[name]
        runs = {s: args.logdir.resolve() / f"{name}-{s}" for s in args.seeds or range(suite.seeds)}
        for seed, run in runs.items():
            result = measure(suite, seed, run)
            score = f"{result['mean_return'] / suite.reward_unit:.1f}"
            if suite.beside_random:
                score += f" (Random {result['random']['mean_return']:.1f})"
            times = f"{result['minutes']:.1f} | {result['cpu_minutes']:.1f}"
            print(f"| {name} | {seed} | {score} | {times} |")
        draw(name, list(runs.values()), args.published)


if __name__ == "__main__":
    main()
