"""Hindsight relabelling (Andrychowicz et al., 2017) of training windows."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces

ACHIEVED, DESIRED = "obs_achieved_goal", "obs_desired_goal"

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

    def __init__(self, compute_reward: GoalReward, share: float, spaces: Spaces) -> None:
        self.compute_reward, self.share = compute_reward, share
        self.frames = spaces.action_repeat or 1
        goals = np.zeros([7, *spaces.observations[DESIRED].shape], np.float32)
        self._takes_batches = False
        self._reward(goals, goals)
        try:
            self._takes_batches = np.shape(compute_reward(goals, goals, _infos(7))) == (7,)
        except (TypeError, ValueError, IndexError):
            log.info("compute_reward takes one goal at a time, which slows hindsight down.")

    @classmethod
    def if_possible(cls, compute_reward: GoalReward, share: float, spaces: Spaces) -> Self | None:
        try:
            return cls(compute_reward, share, spaces)
        except KeyError as error:
            log.warning("There is no hindsight, since compute_reward needs %s from info.", error)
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
        where = chosen[episode[:, :length]]
        if not where.any():
            return rows
        reached, goal = rows[ACHIEVED][where], goals[episode[:, :length][where]]
        old, new = self._reward(reached, rows[DESIRED][where]), self._reward(reached, goal)
        rows[DESIRED][where] = goal
        # Only the goal's part changes, so a penalty for crashing or for effort stays.
        rows["reward"][where] += self.frames * (new - old) * ~rows["is_first"][where]
        if (ended := rows["is_terminal"][where]).any():
            # An episode that ended because it reached the old goal would not have ended.
            rows["is_terminal"][where] = ended & (old < self._reward(reached, reached))
        return rows

    def _reward(self, achieved: Array, desired: Array) -> Array:
        if self._takes_batches:
            return np.asarray(self.compute_reward(achieved, desired, _infos(len(achieved))), "f")
        pairs = zip(achieved, desired, strict=True)
        return np.array([self.compute_reward(*pair, {}) for pair in pairs], "f").reshape(-1)


def _infos(count: int) -> Array:
    return np.array([{} for _ in range(count)])
