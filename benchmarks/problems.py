"""Small control problems of the kinds that users bring, each with a hand-written controller.

    tfwm train --task benchmarks/problems.py:Stage --steps 6000
    python -m benchmarks.solve Stage    # trains and scores

A policy's score is (its return - random) / (reference - random), all on the same episodes: 0 is
random play, and 1 the controller. A problem is solved at a score of `solved`, after `steps` steps.
Like most users' environments, they end their own episodes and declare no time limit.
"""

import collections
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Problem(gym.Env):
    """Subclasses give `begin`, `advance`, `observe` and `reference`."""

    length = 50
    steps = 6000
    solved = 0.9

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)[()]), action
        reward, terminated = self.advance(action)
        self.t += 1
        return self.observe(), float(reward), bool(terminated), self.t >= self.length, self.info()

    def info(self) -> dict:
        return {}

    def random(self) -> Any:
        return self.action_space.sample()


def vector(size: int) -> Box:
    return Box(-np.inf, np.inf, (size,), np.float64)


class Stage(Problem):
    """Move a mass to a goal through a delayed actuator. Hitting an end stop ends it, at -50."""

    observation_space = Dict(
        observation=vector(4),
        achieved_goal=Box(-1, 1, (2,), np.float64),
        desired_goal=Box(-1, 1, (2,), np.float64),
    )
    action_space = Box(-10, 10, (2,), np.float32)  # Newtons.

    def begin(self) -> None:
        self.position, self.goal = self.np_random.uniform(-0.4, 0.4, (2, 2))
        self.velocity, self.delayed = np.zeros(2), collections.deque([np.zeros(2)] * 2)

    def advance(self, action: Any) -> tuple[float, bool]:
        self.delayed.append(np.array(action, float))
        self.velocity += 0.05 * (self.delayed.popleft() - 2 * self.velocity) / 2
        self.position += 0.05 * self.velocity
        crashed = np.abs(self.position).max() > 1
        return self.compute_reward(self.position, self.goal, {}) - 50 * crashed, crashed

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def observe(self) -> Any:
        seen = np.clip(self.position + self.np_random.normal(0, 0.001, 2), -1, 1)
        return {
            "observation": np.r_[seen, self.velocity],
            "achieved_goal": seen,
            "desired_goal": self.goal.copy(),
        }

    def info(self) -> dict:
        return {
            "is_success": np.linalg.norm(self.position - self.goal) < 0.05,
            "cost": float(np.linalg.norm(self.velocity) > 0.4),
        }  # Over the speed limit.

    def reference(self) -> Any:
        return np.clip(20 * (self.goal - self.position) - 9 * self.velocity, -10, 10)


class SparseStage(Stage):
    """The same, at -1 for every step that is not within 5 cm of the goal."""

    steps = 10_000

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05)


class Gamble(Problem):
    """Take or leave an offer. One usually pays but is bad on average; the other is the reverse."""

    observation_space, action_space, length = Discrete(2), Discrete(2), 20

    def begin(self) -> None:
        self.offer = int(self.np_random.integers(2))

    def advance(self, action: Any) -> tuple[float, bool]:
        payoff = (40 if self.np_random.random() < 0.1 else -1) * (1, -1)[self.offer]
        self.begin()
        return action * payoff, False

    def observe(self) -> Any:
        return self.offer

    def reference(self) -> Any:
        return 1 - self.offer


class Oven(Problem):
    """Hold a lagging temperature in kelvin. Every reward is near -500, and one sensor is stuck."""

    observation_space, action_space, length = vector(3), Box(0, 2000, (1,), np.float32), 150

    def begin(self) -> None:
        self.target, self.air = self.np_random.uniform(400, 500), self.np_random.uniform(380, 520)
        self.element = self.air

    def advance(self, action: Any) -> tuple[float, bool]:
        self.element += 0.2 * (300 + 0.15 * action[0] - self.element)
        self.air += 0.08 * (self.element - self.air)
        return -500 - abs(self.air - self.target), False

    def observe(self) -> Any:
        return np.array([self.air + self.np_random.normal(0, 0.5), self.target, 101_325.0])

    def reference(self) -> Any:
        return np.clip([(self.target - 300) / 0.15 + 25 * (self.target - self.air)], 0, 2000)


class Inventory(Problem):
    """Order 0 to 8 items, which arrive two days later, against random demand."""

    observation_space, action_space, length, steps = vector(3), Discrete(9), 40, 10_000

    def begin(self) -> None:
        self.stock, self.ordered = int(self.np_random.integers(12)), [0, 0]

    def advance(self, action: Any) -> tuple[float, bool]:
        self.stock += self.ordered.pop(0)
        self.ordered.append(int(action))
        sold = min(self.stock, self.np_random.poisson(3))
        self.stock -= sold
        return 10 * sold - 4 * action - self.stock, False

    def observe(self) -> Any:
        return np.array([self.stock, *self.ordered], float)

    def reference(self) -> Any:
        return int(np.clip(11 - self.stock - sum(self.ordered), 0, 4))


class Unstable(Problem):
    """A linear plant that runs away, with a quadratic cost that spans four orders of magnitude."""

    observation_space, action_space = vector(2), Box(-3, 3, (1,), np.float32)
    solved = 0.999  # Random play is hundreds of times worse than the controller.

    def begin(self) -> None:
        self.x = self.np_random.uniform(-1, 1, 2)

    def advance(self, action: Any) -> tuple[float, bool]:
        self.x = self.x + 0.1 * np.array([self.x[1], 0.5 * self.x[0] + action[0]])
        return -(self.x @ self.x) - 0.1 * action[0] ** 2, False

    def observe(self) -> Any:
        return self.x.copy()

    def reference(self) -> Any:
        return np.clip([-3.2 * self.x[0] - 3.8 * self.x[1]], -3, 3)


class Cluttered(Stage):
    """The stage without its end stops' penalty, among 30 sensors that read only noise."""

    observation_space = vector(36)

    def advance(self, action: Any) -> tuple[float, bool]:
        reward, crashed = super().advance(action)
        self.velocity *= np.abs(self.position) <= 1
        self.position = np.clip(self.position, -1, 1)
        return reward + 50 * crashed, False

    def observe(self) -> Any:
        return np.r_[self.position, self.velocity, self.goal, self.np_random.normal(size=30)]


class Battery(Problem):
    """Buy power when it is cheap and sell it half a day later. Charging loses money at first."""

    observation_space, action_space, length, steps = (
        vector(3),
        Box(-1, 1, (1,), np.float32),
        96,
        10_000,
    )

    def begin(self) -> None:
        self.charge, self.phase = 0.0, self.np_random.uniform(0, 2 * np.pi)

    def advance(self, action: Any) -> tuple[float, bool]:
        moved = np.clip(self.charge + action[0] / 16, 0, 1) - self.charge
        self.charge += moved
        price = 50 + 30 * np.sin(self.phase)
        self.phase += 2 * np.pi / 48
        return -price * moved - 2 * abs(moved), False

    def observe(self) -> Any:
        return np.array([self.charge, np.sin(self.phase), np.cos(self.phase)])

    def reference(self) -> Any:
        return np.array([-np.sign(np.sin(self.phase)) * (abs(np.sin(self.phase)) > 0.5)])


class Jobs(Problem):
    """Take the best job on offer. Breaking the mask, in the observation and `info`, raises."""

    observation_space = Dict(pay=Box(0, 1, (6,), np.float64), action_mask=MultiBinary(6))
    action_space, length = Discrete(6), 20

    def begin(self) -> None:
        self.pay = self.np_random.random(6)
        self.mask = self.np_random.permutation(np.int8([1, 1, 1, 0, 0, 0]))

    def advance(self, action: Any) -> tuple[float, bool]:
        if not self.mask[action]:
            raise ValueError(f"Job {action} is not on offer.")
        reward = self.pay[action]
        self.begin()
        return reward, False

    def observe(self) -> Any:
        return {"pay": self.pay.copy(), "action_mask": self.mask.copy()}

    def info(self) -> dict:
        return {"action_mask": self.mask.copy()}

    def random(self) -> Any:
        return self.action_space.sample(self.mask)

    def reference(self) -> Any:
        return int(np.argmax(self.pay * self.mask))


def mean_return(problem: type[Problem], controller: str, episodes: int, seed: int) -> float:
    """`controller` is "random" or "reference". Episode i is reset with `seed` + i."""
    env, total = problem(), 0.0
    env.action_space.seed(seed)
    for episode in range(episodes):
        env.reset(seed=seed + episode)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(getattr(env, controller)())
            total, ended = total + reward, terminated or truncated
    return total / episodes
