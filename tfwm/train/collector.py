"""Steps one task's environments with a policy."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.core.errors import RunError
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.envs.group import EnvGroup
from tfwm.envs.group.clocked import ClockedGroup
from tfwm.envs.info import Info
from tfwm.storage.metrics import Record
from tfwm.train.signals import environment_call

LATE_MS = 10


class Step(NamedTuple):
    """A row from each environment, and what it took.

    Attributes:
        episodes: The return, decisions and info of each that ended here.
        figures: For the log.
    """

    rows: Rows
    frames: int
    decisions: int
    episodes: list[tuple[float, int, Info]]
    figures: Record


class Collector:
    """Starts a new episode in every environment. Its randomness comes from `rng` alone.

    Args:
        lock: Held while a policy is called.
    """

    def __init__(
        self,
        group: EnvGroup,
        rng: np.random.Generator,
        hold: int = 1,
        lock: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self.group, self.rng, self.hold = group, rng, hold
        self._lock = lock or contextlib.nullcontext()
        self._random = np.zeros([len(group), group.spaces.action_size], np.float32)
        self._left = np.zeros(len(group), int)  # Steps for which `_random` is still held.
        self._rows: Rows = {}
        self._policy: Policy | None = None
        self._state = np.zeros(0)
        self._returns, self._lengths = np.zeros(len(group)), np.zeros(len(group), int)
        self._was_overridden = False

    def step(self, policy: Policy | None) -> Step:
        """With no `policy`, actions are uniformly random. An ended episode is reset instead."""
        group, size = self.group, len(self.group)
        ended = self._rows["is_last"] if self._rows else np.ones(size, bool)
        action = self._wander() if policy is None or ended.all() else self._act(policy)
        seeds = {int(index): int(self.rng.integers(2**31)) for index in np.flatnonzero(ended)}
        with environment_call():
            self._rows, frames = group.step(action, seeds)
        rows, overridden = self._rows, find_overridden(group.spaces, action, self._rows)
        if policy and overridden.any():
            self._state = as_executed(policy, self._state, rows["action"], overridden)
        if policy is None and "action_mask" in group.spaces.signals:
            overridden[:] = False  # A random choice that was made legal is no intervention.

        self._returns = np.where(ended, 0, self._returns + rows["reward"])
        self._lengths = np.where(ended, 0, self._lengths + 1)
        episodes = [
            (float(self._returns[index]), int(self._lengths[index]), group.info(int(index)))
            for index in np.flatnonzero(rows["is_last"])
        ]
        return Step(rows, frames, size - len(seeds), episodes, self._figures(overridden[~ended]))

    def _figures(self, overridden: Array) -> Record:
        figures = {}
        self._was_overridden |= bool(overridden.any())
        if self._was_overridden and len(overridden):
            figures["intervention_share"] = float(overridden.mean())
        if isinstance(self.group, ClockedGroup) and self.group.lateness is not None:
            late = 1000 * self.group.lateness
            figures |= {"lateness_ms": late, "lateness_max_ms": late}
            figures["late_share"] = float(late > LATE_MS)
        return figures

    def _wander(self) -> Array:
        """Uniform actions, held as long as a policy's noise is."""
        fresh = random_actions(self.group.spaces, len(self.group), self.rng)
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
        with self._lock:
            action, self._state = policy(self._rows, self._state, is_first)
        if not np.isfinite(action).all():
            raise RunError(
                "The policy chose an action that is not finite, so the run stops before the "
                "environment sees it. Try precision float32 or, in a new logdir, lower rates."
            )
        return action


def find_overridden(spaces: Spaces, chosen: Array, rows: Rows) -> Array:
    """[N]: where the environment executed another action than `chosen` [N, A]."""
    differs = (rows["action"] != chosen).any(-1) & ~rows["is_first"]
    if differs.any():  # Rounding to the space's own type does not count.
        differs &= (rows["action"] != spaces.flatten_action(spaces.nest_action(chosen))).any(-1)
    return differs


def as_executed(policy: Policy, state: Array, executed: Array, where: Array) -> Array:
    """`state`, in which the rows `where` [N] remember `executed` [N, A] as their last action."""
    return np.where(where[:, None], policy.with_previous(state, executed), state)


def precompile(policy: Policy, group: EnvGroup) -> None:
    """Compiles `policy` for `group`, which is not touched."""
    rows = group.spaces.blank_rows(len(group))
    action, state = policy(rows, policy.initial(len(group)), rows["is_first"])
    as_executed(policy, state, action, rows["is_first"])


def random_actions(spaces: Spaces, rows: int, rng: np.random.Generator) -> Array:
    """Raw actions [rows, action_size], uniform over the whole space."""
    parts = []
    for leaf in spaces.action:
        values = rng.uniform(
            leaf.low, np.add(leaf.high, leaf.kind == "discrete"), (rows, leaf.size)
        )
        parts.append(np.floor(values) if leaf.kind == "discrete" else values)
    return np.concatenate(parts, -1, dtype=np.float32)
