"""Your own Gymnasium environment, with no wrapper and no registration.

python examples/own_environment.py
python train.py --task examples/own_environment.py:Reach --task_args.size 50 --steps 3000
"""

import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

import tfwm


class Reach(gymnasium.Env):
    """Steer a point to a goal. Observations and actions are in whatever units suit the task."""

    def __init__(self, size: float = 100.0) -> None:
        self.size = size
        self.observation_space = Dict(position=Box(0, size, (2,)), goal=Box(0, size, (2,)))
        self.action_space = Box(-size / 10, size / 10, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(0, self.size, (2, 2)).astype(np.float32)
        self.time = 0
        return {"position": self.position, "goal": self.goal}, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self.position = np.clip(self.position + action, 0, self.size)
        self.time += 1
        reward = -float(np.linalg.norm(self.position - self.goal)) / self.size
        return {"position": self.position, "goal": self.goal}, reward, False, self.time == 30, {}


if __name__ == "__main__":
    agent = tfwm.Agent(Reach, configs=sys.argv[1:], discount=0.95)
    print("Before:", agent.evaluate(Reach)["mean_return"])
    agent.fit(Reach, steps=min(3000, agent.config.steps))
    print("After:", agent.evaluate(Reach)["mean_return"])
