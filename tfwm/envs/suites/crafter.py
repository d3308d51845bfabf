"""Crafter (Hafner, 2022) as a Gymnasium environment."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from tfwm.core.errors import choose, import_extra
from tfwm.core.rows import Array
from tfwm.envs.arguments import blaming_arguments, read_arguments
from tfwm.envs.options import EnvOptions

FRAME_LIMIT = 10_000


def make_crafter(variant: str, options: EnvOptions) -> gymnasium.Env:
    """The variant `reward` or `noreward`. `task_args` go to `crafter.Env`."""
    name = choose(f"crafter_{variant}", ("crafter_reward", "crafter_noreward"), "task")
    crafter = import_extra("crafter", "crafter", f"The task {name}")
    arguments = {
        "size": options.image_size,
        "reward": name == "crafter_reward",
        "length": FRAME_LIMIT,
        **read_arguments(crafter.Env, options.task_args, name),
    }
    limit = arguments["length"] = options.time_limit or arguments["length"]
    with blaming_arguments(options.task_args, name):
        env = CrafterEnv(functools.partial(crafter.Env, **arguments))
        return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


class CrafterEnv(gymnasium.Env):
    """Adapts the game that `make_game(seed=...)` returns, which has Gym's old interface."""

    def __init__(self, make_game: Callable[..., Any]) -> None:
        self._make_game = make_game
        self._game = make_game(seed=0)
        width, height, channels = self._game.observation_space.shape
        self.observation_space = Box(0, 255, (height, width, channels), np.uint8)
        self.action_space = Discrete(self._game.action_space.n)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        # The constructor is the only place where Crafter takes a seed.
        self._game = self._make_game(seed=int(self.np_random.integers(2**31)))
        return self._game.reset(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        image, reward, done, info = self._game.step(action)
        died = info["discount"] == 0
        unlocked = {f"log_{name}": count > 0 for name, count in info["achievements"].items()}
        return image, reward, died, bool(done) and not died, info | unlocked
