"""Hindsight relabelling (Andrychowicz et al., 2017) of training windows."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces

ACHIEVED, DESIRED = "obs_achieved_goal", "obs_desired_goal"
_PROBES = 101  # Unlike any size of a goal, so that no axis is taken for another.

GoalReward = Callable[[Array, Array, Any], Any]

log = logging.getLogger("tfwm")


def has_goals(spaces: Spaces) -> bool:
    leaves = spaces.observations
    return {ACHIEVED, DESIRED} <= leaves.keys() and leaves[ACHIEVED].shape == leaves[DESIRED].shape


class Hindsight:
    """Gives a `share` of episodes a goal that they went on to achieve.

    All of an episode's rows in a window get the same goal, since a recurrent model would otherwise
    learn that goals jump.
    """

    def __init__(
        self, compute_reward: GoalReward, share: float, frames: int, batched: bool
    ) -> None:
        self.compute_reward, self.share, self.frames = compute_reward, share, frames
        self._takes_batches = batched

    @classmethod
    def if_possible(cls, compute_reward: GoalReward, share: float, spaces: Spaces) -> Self | None:
        """Tries `compute_reward` on a batch of goals, and then on one at a time."""
        shape, problem = spaces.observations[DESIRED].shape, "it gives no single number"
        goals = np.zeros([_PROBES, *shape], np.float32)
        for batched in (True, False):
            hindsight = cls(compute_reward, share, spaces.action_repeat or 1, batched)
            try:
                if hindsight._reward(goals, goals).shape == (_PROBES,):
                    return hindsight
            except Exception as error:  # The user's code may raise anything.
                problem = repr(error)
        log.warning("There is no hindsight, as compute_reward fails on goals alone: %s.", problem)
        return None

    def __call__(self, rows: Rows, length: int, rng: np.random.Generator) -> Rows:
        """The first `length` rows of windows [B, T, ...]. The later ones only supply goals."""
        size, total = rows["is_first"].shape
        starts = rows["is_first"] | (np.arange(total) == 0)
        episode = np.cumsum(starts).reshape(size, total) - 1
        first, counts = np.flatnonzero(starts), np.bincount(episode.ravel())
        achieved = rows[ACHIEVED].reshape(size * total, *rows[ACHIEVED].shape[2:])
        goals, chosen = achieved[first + rng.integers(counts)], rng.random(len(first)) < self.share

        rows = {key: column[:, :length].copy() for key, column in rows.items()}
        episode = episode[:, :length]
        # Nothing says whether an episode would also have ended under another goal.
        chosen[episode[rows["is_terminal"]]] = False
        if not (where := chosen[episode]).any():
            return rows
        reached, goal = rows[ACHIEVED][where], goals[episode[where]]
        reward = self.frames * self._reward(reached, goal)
        if self.frames == 1:  # What is not for the goal stays, such as a penalty for effort.
            reward += rows["reward"][where] - self._reward(reached, rows[DESIRED][where])
        rows[DESIRED][where], rows["reward"][where] = goal, reward * ~rows["is_first"][where]
        return rows

    def _reward(self, achieved: Array, desired: Array) -> Array:
        if self._takes_batches:
            return np.asarray(self.compute_reward(achieved, desired, _infos(len(achieved))), "f")
        pairs = zip(achieved, desired, strict=True)
        return np.array([self.compute_reward(*pair, {}) for pair in pairs], "f").reshape(-1)


def _infos(count: int) -> Array:
    return np.array([{} for _ in range(count)])
