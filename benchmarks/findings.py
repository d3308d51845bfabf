"""Trains runs that are broken on purpose and healthy ones, and prints what their reports find.

    python -m benchmarks.findings
    python -m benchmarks.findings collapsed healthy_pendulum --logdir logdir/findings

A broken run must get the finding of its name, and a healthy one none.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

HERE = Path(__file__).parent
PENDULUM = "--task gym_Pendulum-v1"
# Each run is one or more `tfwm train` commands on the same directory.
RUNS = {
    "below_random": ["--task findings.py:Loan --steps 2400 --discount 0.5"],
    "collapsed": [f"--task findings.py:failing_motor --steps {steps}" for steps in (2400, 3200)],
    "no_reward": ["--task findings.py:unrewarded --steps 2400"],
    "uniform": [f"{PENDULUM} --steps 2400 --actor_critic.entropy 1000"],
    "weak_model": [f"{PENDULUM} --steps 2400 --world_model.lr 1e-8"],
    "healthy_pendulum": [f"{PENDULUM} --steps 3200"],
    "healthy_cartpole": ["--task gym_CartPole-v1 --steps 3200"],
    "healthy_reach": ["--task ../examples/own_environment.py:Reach --steps 3200"],
}


class Loan(gym.Env):
    """Borrowing pays at once, and costs three times as much in instalments."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.debt, self.day = 0.0, 0
        return np.float32([self.debt]), {}

    def step(self, action: Any) -> Any:
        instalment = self.debt / 20
        self.debt, self.day = self.debt - instalment + 3 * action[0], self.day + 1
        return np.float32([self.debt]), float(action[0] - instalment), False, self.day == 100, {}


def unrewarded() -> gym.Env:
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 0.0)


def failing_motor() -> gym.Env:
    """Pendulum, with no torque once the run has been resumed."""
    env, works = gym.make("Pendulum-v1"), os.environ.get("RESUMES", "0") == "0"
    return gym.wrappers.TransformAction(env, lambda torque: works * torque, env.action_space)


def tfwm(*words: object, resumes: int = 0) -> None:
    command = [sys.executable, "-m", "tfwm", *map(str, words)]
    variables = os.environ | {"RESUMES": str(resumes)}
    subprocess.run(command, cwd=HERE, env=variables, check=True, stdout=sys.stderr)


def findings_of(name: str, run: Path, seed: int) -> list[str]:
    common = ("--eval_every", 400, "--seed", seed, "--logdir", run)
    for resumes, flags in enumerate(RUNS[name]):
        tfwm("train", *flags.split(), *common, resumes=resumes)
    tfwm("report", run, "--no-video")
    return re.findall(r'data-finding="(\w+)"', (run / "report.html").read_text("utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logdir", type=Path, default=Path("logdir/findings"))
    args = parser.parse_args()
    print("| run | findings | right |\n|---|---|---|")
    for name in args.names:
        found = findings_of(name, args.logdir.resolve() / f"{name}-{args.seed}", args.seed)
        right = not found if name.startswith("healthy") else name in found
        print(f"| {name} | {', '.join(found) or 'none'} | {right} |", flush=True)


if __name__ == "__main__":
    main()
