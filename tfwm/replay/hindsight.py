"""Hindsight relabelling (Andrychowicz et al., 2017) of training windows."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.envs.goals import GoalReward

ACHIEVED, DESIRED = "obs_achieved_goal", "obs_desired_goal"
_PROBES = 101  # Unlike any size of a goal, so that no axis is taken for another.
_TOLERANCE = 0.05  # By how much real rewards may differ in scale or offset, as a share of them.

log = logging.getLogger("tfwm")


def has_goals(spaces: Spaces) -> bool:
    leaves = spaces.observations
    return {ACHIEVED, DESIRED} <= leaves.keys() and leaves[ACHIEVED].shape == leaves[DESIRED].shape


class Hindsight:
    """Gives a `share` of episodes a goal that they went on to achieve.

    All of an episode's rows in a window get the same goal, since a recurrent model would otherwise
    learn that goals jump. The real rows that it is shown decide whether `compute_reward` can be
    believed, and whether reaching a goal ends an episode.

    Args:
        reward: Of achieved and desired goals [N, ...], for one frame.
        frames: In a decision.
        ending: The reward at a goal, if that is known to end the episode.
    """

    def __init__(
        self, reward: Callable[[Array, Array], Array], share: float, frames: int, ending: float
    ) -> None:
        self._reward, self.share, self.frames = reward, share, frames
        # The highest goal reward with which an episode went on, and higher ones that ended one.
        self._goes_on, self._endings = -np.inf, np.array([ending])
        self._moments: Any = 0.0
        self._size = 0.0
        self._has_warned = False

    @classmethod
    def if_possible(
        cls, function: Callable[..., Any] | None, share: float, spaces: Spaces
    ) -> Self | None:
        """Tries a `compute_reward` on a batch of goals, and then on one at a time."""
        if function is None:
            return None

        def batched(achieved: Array, desired: Array) -> Array:
            return np.asarray(function(achieved, desired, np.array([{} for _ in achieved])), "f")

        def one_by_one(achieved: Array, desired: Array) -> Array:
            pairs = zip(achieved, desired, strict=True)
            return np.array([function(*pair, {}) for pair in pairs], "f").reshape(-1)

        shape, problem = spaces.observations[DESIRED].shape, "it gives no single number"
        goals = np.zeros([_PROBES, *shape], np.float32)
        terminated = function.compute_terminated if isinstance(function, GoalReward) else None
        ends = False
        with contextlib.suppress(Exception):  # It may need a real info, and the rows will tell.
            ends = bool(terminated and terminated(goals[0], goals[0], {}))
        for reward in (batched, one_by_one):
            try:
                if (best := reward(goals, goals)).shape == (_PROBES,):
                    ending = best[0] if ends else -np.inf
                    return cls(reward, share, spaces.action_repeat or 1, ending)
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
        achieved, desired = (np.concatenate(rows[key]) for key in (ACHIEVED, DESIRED))
        goals, chosen = achieved[first + rng.integers(counts)], rng.random(len(first)) < self.share
        real = self._reward(achieved, desired).reshape(size, total)
        self._observe(rows, real)

        rows = {key: column[:, :length].copy() for key, column in rows.items()}
        episode, real = episode[:, :length], real[:, :length]
        # Nothing says whether an episode would also have ended under another goal.
        chosen[episode[rows["is_terminal"]]] = False
        if not (where := chosen[episode]).any():
            return rows
        new = real.copy()
        new[where] = self._reward(rows[ACHIEVED][where], goals[episode[where]])
        if not self._is_believable(new[where]):
            return rows
        if len(self._endings):
            where = self._end_at_goal(rows, where, new, episode)
        # What is not for the goal stays, such as a penalty for effort.
        reward = rows["reward"] - real + new if self.frames == 1 else self.frames * new
        rows["reward"][where] = (reward * ~rows["is_first"])[where]
        rows[DESIRED][where] = goals[episode[where]]
        return rows

    def _observe(self, rows: Rows, real: Array) -> None:
        """Takes in real rows, and what `compute_reward` says of them."""
        steps = ~rows["is_first"]
        self._goes_on = real[steps & ~rows["is_terminal"]].max(initial=self._goes_on)
        endings = np.union1d(self._endings, real[rows["is_terminal"]])
        self._endings = endings[endings > self._goes_on]

        # A crash may have a penalty of its own, and a last decision may have fewer frames.
        steps &= ~rows["is_last"] | ((real > self._goes_on) & (self.frames == 1))
        steps[:, 0] = False
        # The frames of a decision lie between its row and the one before.
        paid = (self.frames * real + (self.frames - 1) / 2 * (np.roll(real, 1, 1) - real))[steps]
        effort = np.abs(rows["action"][steps], dtype=float)
        costs = [effort, effort**2, np.linalg.norm(effort, axis=-1)]
        terms = np.column_stack([np.ones_like(paid), paid, *costs, rows["reward"][steps] - paid])
        self._moments += terms.T @ terms

    def _is_believable(self, new: Array) -> bool:
        """Whether real rewards, apart from effort, have `compute_reward`'s scale and offset."""
        moments = self._moments
        if not moments[0, 0]:
            return False
        self._size = max(self._size, float(np.mean(np.square(self.frames * new))))
        limit = _TOLERANCE**2 * max(self._size * moments[0, 0], moments[1, 1])
        for terms in (2, -1):  # Without effort, and then with it.
            error = np.linalg.lstsq(moments[:terms, :terms], moments[:terms, -1], 1e-12)[0][:2]
            if error @ moments[:2, :2] @ error <= limit:
                return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Hindsight is off while the environment pays other rewards than compute_reward "
                "gives. Put any scale, offset or bonus of the reward in compute_reward too."
            )
        return False

    def _end_at_goal(self, rows: Rows, where: Array, new: Array, episode: Array) -> Array:
        """Ends each episode in `where` on reaching its `new` goal. Returns the rows up to there.

        The rest keeps its real goal, and becomes an episode of its own.
        """
        hits = np.argwhere(where & (new > self._goes_on) & ~rows["is_first"])
        _, earliest = np.unique(episode[tuple(hits.T)], return_index=True)
        for window, step in hits[earliest]:
            same = episode[window] == episode[window, step]
            if new[window, step] < self._endings[0]:  # No real row says whether it would end.
                where[window, same] = False
                continue
            rows["is_last"][window, step] = rows["is_terminal"][window, step] = True
            where[window, step + 1 :] &= ~same[step + 1 :]
            following = np.s_[window, step + 1 : step + 2]
            rows["is_first"][following], rows["reward"][following] = True, 0
        return where
