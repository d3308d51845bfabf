"""Steps one task's environments and fills its replay."""

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.core.errors import RunError
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.data.replay import Replay
from tfwm.envs.group import EnvGroup
from tfwm.envs.info import Info
from tfwm.run.signals import environment_call


class Collector:
    """Starts a new episode in every environment. Its randomness comes from `rng` alone."""

    def __init__(
        self, group: EnvGroup, replay: Replay, rng: np.random.Generator, hold: int = 1
    ) -> None:
        self.group, self.replay, self.rng, self.hold = group, replay, rng, hold
        self._random = np.zeros([len(group), replay.spaces.action_size], np.float32)
        self._left = np.zeros(len(group), int)  # Steps for which `_random` is still held.
        self.finished: list[tuple[float, int, Info]] = []  # Return, decisions and info.
        self._rows: Rows = {}
        self._policy: Policy | None = None
        self._state = np.zeros(0)
        self._returns, self._lengths = np.zeros(len(group)), np.zeros(len(group), int)

    def step(self, policy: Policy | None) -> tuple[int, int]:
        """Adds a row for each environment, and returns the frames and decisions that it took.

        With no `policy`, actions are uniformly random. An ended episode is reset, not stepped.
        """
        size = len(self.group)
        ended = self._rows["is_last"] if self._rows else np.ones(size, bool)
        action = self._wander() if policy is None or ended.all() else self._act(policy)
        seeds = {int(index): int(self.rng.integers(2**31)) for index in np.flatnonzero(ended)}
        with environment_call():
            self._rows, frames = self.group.step(action, seeds)
        self.replay.add(self._rows)

        self._returns = np.where(ended, 0, self._returns + self._rows["reward"])
        self._lengths = np.where(ended, 0, self._lengths + 1)
        for index in np.flatnonzero(self._rows["is_last"]):
            total, length = float(self._returns[index]), int(self._lengths[index])
            self.finished.append((total, length, self.group.info(int(index))))
        return frames, size - len(seeds)

    def _wander(self) -> Array:
        """Uniform actions, held as long as a policy's noise is."""
        fresh = random_actions(self.replay.spaces, len(self.group), self.rng)
        if self.hold == 1:
            return fresh
        lengths = 2 ** np.arange(self.hold.bit_length())
        drawn = self.rng.choice(lengths, len(fresh), p=1 / lengths / np.sum(1 / lengths))
        due = self._left == 0
        self._random = np.where(due[:, None], fresh, self._random)
        self._left = np.where(due, drawn, self._left) - 1
        return self._random

    def _act(self, policy: Policy) -> Array:
        is_first = self._rows["is_first"]
        if policy is not self._policy:
            # It takes over mid-episode with no memory, as it does in every training window.
            self._policy, is_first = policy, np.ones_like(is_first)
            self._state = policy.reseed(policy.initial(len(is_first)), self.rng)
        action, self._state = policy(self._rows, self._state, is_first)
        if not np.isfinite(action).all():
            raise RunError(
                "The policy chose an action that is not finite, so the run stops before the "
                "environment sees it. Try precision float32 or, in a new logdir, lower rates."
            )
        return action


def random_actions(spaces: Spaces, rows: int, rng: np.random.Generator) -> Array:
    """Raw actions [rows, action_size], uniform over the whole space."""
    parts = []
    for leaf in spaces.action:
        values = rng.uniform(
            leaf.low, np.add(leaf.high, leaf.kind == "discrete"), (rows, leaf.size)
        )
        parts.append(np.floor(values) if leaf.kind == "discrete" else values)
    return np.concatenate(parts, -1, dtype=np.float32)
