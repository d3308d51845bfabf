"""Steps and CPU seconds until Pendulum scores -200, beside Stable-Baselines3's default SAC.

    python benchmarks/race.py tfwm --seed 0
    python benchmarks/race.py sac --seed 0    in an environment that has stable-baselines3

Both are scored on the same 20 episodes after every 200 steps. The seconds include importing and
compiling, and leave out the scoring.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym

TASK, GOAL, PERIOD, EPISODES, LIMIT = "Pendulum-v1", -200, 200, 20, 20_000


def tfwm(seed: int) -> tuple[Any, Callable[[], Any]]:
    """A learner with `predict`, and a call that trains it for one more period."""
    from tfwm import Agent

    env = gym.make(TASK)
    agent = Agent(env, seed=seed)
    return agent, lambda: agent.fit(env, steps=PERIOD, verbose=0)


def sac(seed: int) -> tuple[Any, Callable[[], Any]]:
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", TASK, seed=seed)
    return model, lambda: model.learn(PERIOD, reset_num_timesteps=False)


def score(learner: Any) -> float:
    env, total = gym.make(TASK), 0.0
    for seed in range(EPISODES):
        (observation, _), state, done = env.reset(seed=seed), None, False
        while not done:
            action, state = learner.predict(observation, state, deterministic=True)
            observation, reward, _, done, _ = env.step(action)
            total += float(reward)
    return total / EPISODES


def main() -> None:
    learners = {"tfwm": tfwm, "sac": sac}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner", choices=learners)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    learner, train = learners[args.learner](args.seed)
    scoring = 0.0
    for steps in range(PERIOD, LIMIT + 1, PERIOD):
        train()
        paused = time.process_time()
        if (result := score(learner)) >= GOAL or steps == LIMIT:
            print(f"{args.learner}: {result:.0f} after {steps} steps and {paused - scoring:.0f} s")
            return
        scoring += time.process_time() - paused


if __name__ == "__main__":
    main()
