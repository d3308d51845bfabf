"""What every group of environments offers."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium
import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.envs.contract import close_env
from tfwm.envs.goals import find_goal_reward
from tfwm.envs.info import Info
from tfwm.envs.masks import find_masks


class EnvGroup(abc.ABC):
    """N copies of a task that advance together, one row each per call.

    Attributes:
        first: Member 0, if it is in this process.
        is_endless: Whether episodes never end. None until an evaluation has found out.
    """

    spaces: Spaces
    first: gymnasium.Env | None = None
    is_endless: bool | None = None
    _spare_env: gymnasium.Env | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        """Resets the members that `seeds` lists, and steps the others.

        Args:
            actions: float32 [N, A]; ignored for members that are reset.
            seeds: By member. List all at first, and then each whose last row had `is_last`.

        Returns:
            Rows [N], and the frames that the members used in all.
        """

    @abc.abstractmethod
    def info(self, member: int) -> Info:
        """What `member` reported about the episode that the latest step ended."""

    @abc.abstractmethod
    def render(self) -> Array | None:
        """Member 0 as uint8 [H, W, 3], or None if there is no picture of it."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases what the group created. Environments that it was lent stay open."""

    def find_masks(self) -> Spaces:
        """Its spaces, which are masked only if it has masks. Finding out may take a reset."""
        actions = np.zeros([len(self), self.spaces.action_size], np.float32)
        seeds = dict.fromkeys(range(len(self)), 0)
        return find_masks(self.spaces, lambda: self.step(actions, seeds)[0])

    def goal_reward(self) -> Any:
        """The environments' `compute_reward` as a function in this process, or None."""
        return None

    def _spare(self, make: Callable[[], gymnasium.Env]) -> Any:
        """That of one more copy, where the members are in other processes and often busy."""
        self._spare_env = self._spare_env or make()
        return find_goal_reward(self._spare_env)

    def _close_spare(self) -> None:
        if self._spare_env:
            close_env(self._spare_env)
            self._spare_env = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def common_spaces(members: Sequence[Spaces]) -> Spaces:
    """The spaces that all members of a group have, or a refusal."""
    for index, spaces in enumerate(members):
        members[0].require_same(spaces, "environment 0", f"environment {index}")
    return members[0]
