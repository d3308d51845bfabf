"""A group whose members take turns in this process."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, stack_rows
from tfwm.envs.contract import close_env
from tfwm.envs.environment import Environment
from tfwm.envs.goals import find_goal_reward
from tfwm.envs.group.base import EnvGroup, common_spaces
from tfwm.envs.info import Info
from tfwm.envs.options import EnvOptions


class LocalGroup(EnvGroup):
    """Steps `envs`, which stay the caller's to close unless they came from `create`."""

    first: gymnasium.Env

    def __init__(self, envs: Sequence[gymnasium.Env], options: EnvOptions) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(
                f"The {len(envs)} environments are not separate objects, so their episodes would "
                "mix. Have the function create a new one on each call, or set envs to 1."
            )
        self._members = [Environment(env, options) for env in envs]
        self.first, self._cleanup = envs[0], contextlib.ExitStack()
        self.spaces = common_spaces([member.spaces for member in self._members])

    @classmethod
    def create(cls, make: Callable[[], gymnasium.Env], options: EnvOptions, count: int) -> Self:
        with contextlib.ExitStack() as cleanup:
            envs = []
            for _ in range(count):
                envs.append(make())
                cleanup.callback(close_env, envs[-1])
            group = cls(envs, options)
            group._cleanup = cleanup.pop_all()
        return group

    def __len__(self) -> int:
        return len(self._members)

    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        results = [
            (member.reset(seeds[index]), 0) if index in seeds else member.step(actions[index])
            for index, member in enumerate(self._members)
        ]
        return stack_rows([row for row, _ in results]), sum(frames for _, frames in results)

    def info(self, member: int) -> Info:
        return self._members[member].info()

    def render(self) -> Array | None:
        return self._members[0].render()

    def goal_reward(self) -> Any:
        return find_goal_reward(self.first)

    def close(self) -> None:
        self._cleanup.close()
