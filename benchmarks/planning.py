"""The figures of docs/planning.md that benchmarks/learning.py does not cover.

    python -m benchmarks.planning pendulum cartpole_swingup   the planner beside the RSSM's actor
    python -m benchmarks.planning two_tasks                   one TD-MPC2 agent on two tasks

Agents are kept under --logdir, so `--mppi '{"horizon": 8}'` tries another planner on the same ones.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tfwm


class Comparison(NamedTuple):
    task: str
    presets: list[str]
    frames: tuple[int, int]  # Halfway through learning, and at its end.
    episodes: int


COMPARISONS = {
    "pendulum": Comparison("gym_Pendulum-v1", [], (1001, 5000), 50),
    "cartpole_swingup": Comparison("dmc_cartpole_swingup", ["dmc_proprio"], (10_000, 50_000), 10),
}
LAPTOP = ["tdmpc2", "size1m", "laptop"]


def compare(name: str, seed: int, logdir: Path, mppi: dict[str, Any]) -> None:
    task, presets, frames, episodes = COMPARISONS[name]
    paths = {count: logdir / f"{name}-{seed}-{count}" for count in frames}
    if not all(path.exists() for path in paths.values()):
        agent = tfwm.Agent(task, presets, seed=seed, eval_eps=0)
        for done, count in itertools.pairwise((0, *frames)):
            agent.fit(steps=count - done, verbose=0)
            agent.save(paths[count])
    for count, path in paths.items():
        # Each training seed has its own episodes, so tuning on one leaves the others unseen.
        actor, planner = (
            np.array(tfwm.load(path, **how).evaluate(None, episodes, 1000 * seed)["returns"])
            for how in ({}, {"behavior": "mppi", "mppi": mppi})
        )
        gain = planner - actor
        scores = f"{actor.mean():.0f} | {planner.mean():.0f}"
        error = gain.std(ddof=1) / episodes**0.5
        print(f"| {name} | {count} | {seed} | {scores} | {gain.mean():+.0f} ± {error:.0f} |")


def two_tasks(seed: int) -> None:
    """Pendulum has 3 inputs and 1 action, and the reacher 10 and 2."""
    tasks = ["gym_Pendulum-v1", "gym_Reacher-v5"]
    agent = tfwm.Agent(tasks, LAPTOP, seed=seed, eval_eps=0, prefill=2000, pretrain=1000)
    agent.fit(steps=8000, verbose=0)
    for task in tasks:
        random = tfwm.Agent(task, behavior="random")
        scores = [who.evaluate(task, episodes=20)["mean_return"] for who in (agent, random)]
        print(f"{task}: {scores[0]:.1f}, and {scores[1]:.1f} for Random")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=[*COMPARISONS, "two_tasks"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--logdir", type=Path, default=Path("logdir/planning"))
    parser.add_argument("--mppi", type=json.loads, default={})
    args = parser.parse_args()
    for name in args.names:
        if name == "two_tasks":
            two_tasks(args.seeds[0])
        else:
            print("| task | frames | seed | actor | planner | gain |\n" + "|---" * 6 + "|")
            for seed in args.seeds:
                compare(name, seed, args.logdir, args.mppi)


if __name__ == "__main__":
    main()
