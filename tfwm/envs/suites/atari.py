"""Atari games with the preprocessing of Mnih et al. (2015)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from tfwm.config.values import Natural, coerce
from tfwm.core.errors import choose, import_extra
from tfwm.core.rows import Array
from tfwm.envs.frames import resize
from tfwm.envs.options import EnvOptions

FRAME_LIMIT = 108_000  # Thirty minutes of play.
STICKINESS = 0.25  # Machado et al. (2018).
DEFAULTS = {"grey": False, "sticky": False, "full_action_space": False, "noops": 30}


def make_atari(game: str, options: EnvOptions) -> gymnasium.Env:
    """The game `game`, one emulator frame a step. `task_args` may change any of `DEFAULTS`."""
    ale = import_extra("ale_py", "atari", f"The task atari_{game}")
    games = [f"atari_{rom}" for rom in ale.roms.get_all_rom_ids()]
    game = choose(f"atari_{game}", games, "task").removeprefix("atari_")
    settings = dict(DEFAULTS)
    for spelling, value in options.task_args.items():
        key = choose(spelling, DEFAULTS, "Atari setting in task_args")
        settings[key] = coerce(f"task_args.{key}", value, Natural if key == "noops" else bool)
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # Before the emulator prints its banner.
    emulator = ale.AtariEnv(
        game,
        obs_type="grayscale" if settings["grey"] else "rgb",
        frameskip=1,
        repeat_action_probability=STICKINESS if settings["sticky"] else 0.0,
        full_action_space=settings["full_action_space"],
        render_mode="rgb_array",
    )
    limited = gymnasium.wrappers.TimeLimit(emulator, options.time_limit or FRAME_LIMIT)
    return Preprocessing(limited, options.image_size, options.action_repeat, settings["noops"])


class Preprocessing(gymnasium.Wrapper):
    """Observes the maximum of the last two screens, as sprites flicker, at `size` pixels a side.

    Resizing costs as much as emulating, so the observation is only renewed every `repeat` frames
    and at the episode's end: the moments at which an agent with that action repeat looks.

    A reset waits for up to `noops` frames, since the emulator is deterministic.
    """

    def __init__(self, env: gymnasium.Env, size: int, repeat: int, noops: int) -> None:
        super().__init__(env)
        self._size = size
        self._repeat = repeat
        self._noops = noops
        self._frames = 0
        self._screen = env.observation_space.sample()
        self._observation = self._shrink(self._screen)
        self.observation_space = Box(0, 255, self._observation.shape, np.uint8)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        self._screen, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self._noops + 1)):
            self._screen, _, terminated, _, info = self.unwrapped.step(0)  # Outside the time limit.
            if terminated:
                self._screen, info = self.env.reset()
        self._frames = 0
        self._observation = self._shrink(self._screen)
        return self._observation.copy(), info

    def step(self, action: int) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        previous = self._screen
        self._screen, reward, terminated, truncated, info = self.env.step(action)
        self._frames += 1
        if terminated or truncated or self._frames % self._repeat == 0:
            self._observation = self._shrink(np.maximum(previous, self._screen))
        return self._observation.copy(), reward, terminated, truncated, info

    def _shrink(self, screen: Array) -> Array:
        return np.atleast_3d(resize(screen, self._size))
