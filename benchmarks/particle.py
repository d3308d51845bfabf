"""The particle task of the implicit cloning paper (Florence et al. 2021), and its demonstrator.

    python train.py --task benchmarks/particle.py:Particle ...

A point mass must visit one goal and then settle at another. The demonstrator's set point jumps
from the first to the second, a discontinuity that regression smooths over.
"""

from typing import Any

import gymnasium as gym
import numpy as np

STEPS = 50
REACH = 0.05
SWITCH = 0.01


class Particle(gym.Env):
    """Observes position, velocity and both goals. The last step pays 1 for a success."""

    def __init__(self, dimensions: int = 2) -> None:
        self.dimensions = dimensions
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4 * dimensions,), np.float32)
        self.action_space = gym.spaces.Box(0, 1, (dimensions,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.first, self.second = self.np_random.random((3, self.dimensions))
        self.velocity = np.zeros(self.dimensions)
        self.steps, self.visited = 0, False
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for _ in range(10):
            acceleration = 10 * (action - self.position) - 5 * self.velocity
            self.position = self.position + 0.005 * self.velocity
            self.velocity = self.velocity + 0.005 * acceleration
        self.steps += 1
        self.visited |= self.distance(self.first) < REACH
        done = self.steps == STEPS
        success = done and self.visited and self.distance(self.second) < REACH
        return self._observe(), float(success), False, done, {}

    def distance(self, goal: np.ndarray) -> float:
        return float(np.linalg.norm(self.position - goal))

    def _observe(self) -> np.ndarray:
        parts = [self.position, self.velocity, self.first, self.second]
        return np.concatenate(parts, dtype=np.float32)


def demonstrations(dimensions: int, episodes: int = 2000) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`. Their seeds are far from any evaluation's."""
    env, steps = Particle(dimensions), []
    for episode in range(episodes):
        observation, _ = env.reset(seed=1_000_000 + episode)
        goal = env.first
        for _ in range(STEPS):
            if env.distance(env.first) < SWITCH:
                goal = env.second
            reached, reward, _, done, _ = env.step(goal)
            steps.append((observation, goal, reward, done, reached))
            observation = reached
    names = ("observations", "actions", "rewards", "timeouts", "next_observations")
    columns = map(np.array, zip(*steps, strict=True))
    return dict(zip(names, columns, strict=True), action_space=env.action_space)
