"""Trains with nothing set on the problems of problems.py, and prints each run's score.

    python -m benchmarks.solve Stage Oven --seeds 0 1 2
    python -m benchmarks.solve mine.py:Tank --set actor_critic.commit=false
    python -m benchmarks.solve Stage --learner sb3      # needs stable-baselines3

Stable-Baselines3 runs its default SAC, or DQN where actions are choices, for as many steps.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium

from benchmarks import problems
from benchmarks.settings import add_settings
from tfwm.config.imports import import_callable

NAMES = ("Stage", "Gamble", "Oven", "Inventory", "Unstable", "Cluttered", "Battery")
EPISODES, FIRST_SEED = 200, 20_000

Predict = Callable[..., tuple[Any, Any]]


def train_agent(problem: type[problems.Problem], seed: int, **settings: Any) -> Any:
    import tfwm

    agent = tfwm.Agent(problem, seed=seed, eval_eps=0, **settings)
    agent.fit(problem, steps=problem.steps, verbose=0)
    return agent


def train_tfwm(problem: type[problems.Problem], seed: int, **settings: Any) -> Predict:
    return train_agent(problem, seed, **settings).predict


def train_sb3(problem: type[problems.Problem], seed: int, **settings: Any) -> Predict:
    from stable_baselines3 import DQN, SAC

    learner = DQN if isinstance(problem.action_space, gymnasium.spaces.Discrete) else SAC
    nested = isinstance(problem.observation_space, gymnasium.spaces.Dict)
    model = learner("MultiInputPolicy" if nested else "MlpPolicy", problem(), seed=seed, **settings)
    return model.learn(problem.steps).predict


def score(problem: type[problems.Problem], predict: Predict) -> float:
    env, total = problem(), 0.0
    for episode in range(EPISODES):
        (observation, _), state, ended = env.reset(seed=FIRST_SEED + episode), None, False
        while not ended:
            action, state = predict(observation, state, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, ended = total + reward, terminated or truncated
    random, reference = (
        problems.mean_return(problem, name, EPISODES, FIRST_SEED)
        for name in ("random", "reference")
    )
    return (total / EPISODES - random) / (reference - random)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--learner", choices=["tfwm", "sb3"], default="tfwm")
    add_settings(parser)
    args = parser.parse_args()
    settings = dict(args.set)
    train = train_tfwm if args.learner == "tfwm" else train_sb3
    print("| problem | seed | score | solved | CPU minutes |\n|---|---|---|---|---|")
    for name in args.names:
        problem = import_callable(name, "problem") if ":" in name else getattr(problems, name)
        for seed in args.seeds:
            start = time.process_time()
            result = score(problem, train(problem, seed, **settings))
            solved, minutes = result >= problem.solved, (time.process_time() - start) / 60
            print(f"| {name} | {seed} | {result:.4f} | {solved} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
