"""One reward-free run on Pendulum, used for two tasks and as a simulator.

python -m benchmarks.reuse
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import tfwm
from examples import explore_then_solve

TASK, EPISODES, STEPS = "gym_Pendulum-v1", 50, 200
CONTEXT, HORIZON = 5, 15


def solve(explored: Path, name: str, seed: int) -> float:
    """The mean return under the reward function `name`, learned with no simulator step."""
    start, reward = time.perf_counter(), f"{explore_then_solve.__file__}:{name}"
    agent = tfwm.Agent(TASK, init_from=str(explored), reward=reward, seed=seed, eval_eps=0)
    agent.fit(explored, updates=1000, verbose=0)
    print(f"{name}: {time.perf_counter() - start:.0f} s, ", end="")
    return agent.evaluate(episodes=EPISODES)["mean_return"]


def prediction_errors(agent: tfwm.Agent) -> tuple[float, float]:
    """Mean absolute errors at the last predicted step: the model's, and that of standing still."""
    env, rng = gym.make("Pendulum-v1"), np.random.default_rng(0)
    actions = rng.uniform(-2, 2, (EPISODES, STEPS, 1)).astype(np.float32)
    seen = np.array(
        [
            [env.reset(seed=10_000 + index)[0], *(env.step(action)[0] for action in episode)]
            for index, episode in enumerate(actions)
        ]
    )
    model, still = [], []
    for now in range(CONTEXT - 1, STEPS - HORIZON, 20):
        first = now - CONTEXT + 1
        dream = agent.imagine(
            seen[:, first : now + 1], actions[:, first:now], actions[:, now : now + HORIZON]
        )
        model.append(np.abs(dream["observations"][:, -1] - seen[:, now + HORIZON]))
        still.append(np.abs(seen[:, now] - seen[:, now + HORIZON]))
    return float(np.mean(model)), float(np.mean(still))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", type=Path, default=Path("logdir/reuse"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    explored = args.logdir / f"explored-{args.seed}"
    if not explored.exists():
        explorer = tfwm.Agent(TASK, "plan2explore", seed=args.seed, eval_eps=0)
        explorer.fit(steps=10_000, verbose=0, logdir=explored)
    model, still = prediction_errors(tfwm.load(explored))
    print(f"Error after {HORIZON} steps: {model:.3f}, and {still:.3f} for the last observation")
    print(f"return {solve(explored, 'hold_up', args.seed):.0f}")
    print(f"mean angular velocity {solve(explored, 'spin', args.seed) / STEPS:.2f}")


if __name__ == "__main__":
    main()
