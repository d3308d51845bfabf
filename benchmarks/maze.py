"""A long task with a sparse reward, and data of mixed quality for it.

    python train.py --task benchmarks/maze.py:Maze ...

A point must cross a maze from S to G, which takes about 50 steps at best. Only arriving pays. The
data's episodes are too short to hold a whole crossing, so a policy has to join their pieces.
"""

from typing import Any

import gymnasium as gym
import numpy as np

LAYOUT = (
    "#########",
    "#S..#...#",
    "##..#.#.#",
    "#..##.#.#",
    "#.....#G#",
    "#########",
)
STEPS = 200
SPEED = 0.25  # Cells per step.
PIECE = 40  # Steps in an episode of the data.

Cell = tuple[int, int]
GRID = np.array([list(row) for row in LAYOUT])
FREE: list[Cell] = [(row, column) for row, column in np.argwhere(GRID != "#").tolist()]
START, GOAL = (next(cell for cell in FREE if GRID[cell] == letter) for letter in "SG")


class Maze(gym.Env):
    """Observes its position and sets its velocity. It slides along walls."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, max(GRID.shape), (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        start = (options or {}).get("start", START)
        self.position, self.steps = start + self.np_random.uniform(0.2, 0.8, 2), 0
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        for move in np.diag(SPEED * np.clip(action, -1, 1)):
            if GRID[cell_at(self.position + move)] != "#":
                self.position = self.position + move
        self.steps += 1
        arrived = cell_at(self.position) == GOAL
        return self.position.astype(np.float32), float(arrived), arrived, self.steps >= STEPS, {}


def cell_at(position: np.ndarray) -> Cell:
    return int(position[0]), int(position[1])


def routes(target: Cell) -> dict[Cell, Cell]:
    """For each cell, the next one on a shortest way to `target`."""
    onward, queue = {target: target}, [target]
    for row, column in queue:
        for cell in ((row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)):
            if GRID[cell] != "#" and cell not in onward:
                onward[cell] = (row, column)
                queue.append(cell)
    return onward


def mixed_data(episodes: int = 600, seed: int = 0) -> dict[str, Any]:
    """The arguments of `Dataset.from_arrays`.

    Each episode heads from one random cell to another, with a skill from none to full. The rest of
    each action is noise that drifts slowly, as a person's errors do.
    """
    env, rng, steps = Maze(), np.random.default_rng(seed), []
    starts = [cell for cell in FREE if cell != GOAL]
    for _ in range(episodes):
        options = {"start": starts[rng.integers(len(starts))]}
        observation, _ = env.reset(seed=int(rng.integers(10**6, 10**9)), options=options)
        onward = routes(FREE[rng.integers(len(FREE))])
        skill, drift = rng.random(), rng.normal(size=2)
        for step in range(1, PIECE + 1):
            heading = np.add(onward[cell_at(observation)], 0.5) - observation
            drift = 0.8 * drift + 0.6 * rng.normal(size=2)
            action = np.clip(skill * np.clip(2 * heading, -1, 1) + (1 - skill) * drift, -1, 1)
            reached, reward, arrived, _, _ = env.step(action)
            cut = step == PIECE and not arrived
            steps.append((observation, action, reward, arrived, cut, reached))
            observation = reached
            if arrived:
                break
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    columns = map(np.array, zip(*steps, strict=True))
    return dict(zip(names, columns, strict=True), action_space=env.action_space)
