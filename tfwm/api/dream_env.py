"""A learned world model as a Gymnasium environment."""

from typing import Any, ClassVar

import gymnasium
import numpy as np

from tfwm.agents.imagination import Imagination, draw_keys
from tfwm.api.inputs import read_action, read_forecast, read_observation
from tfwm.core.errors import UsageError
from tfwm.core.images import resample
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.envs.frames import observed_frame
from tfwm.envs.gym_spaces import to_gymnasium


class DreamEnv(gymnasium.Env):
    """Episodes begin at one of the real `starts` [N, ...], or at `options["observation"]`.

    They terminate with the chance that the model predicts, and are truncated at the task's limit.
    A model with measured disturbances needs `options["forecast"]` [H, D], whose last row is held.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 25}  # type: ignore[misc]

    def __init__(self, imagination: Imagination, starts: Rows) -> None:
        self._imagination, self._starts, self._spaces = (
            imagination,
            starts,
            imagination.codec.spaces,
        )
        self.observation_space = to_gymnasium(self._spaces.observation)
        self.action_space = to_gymnasium(self._spaces.controls().action)
        self.render_mode = "rgb_array" if self._spaces.has_images else None
        self._state: Any = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._forecast = read_forecast(self._spaces, (options or {}).get("forecast"), ())[0]
        if options and "observation" in options:
            self._row = read_observation(self._spaces, options["observation"])[0]
        elif self._starts:
            count = len(next(iter(self._starts.values())))
            self._row = index_rows(self._starts, self.np_random.integers(count))
            for key, leaf in self._spaces.observations.items():
                if leaf.kind == "image":  # A dataset's starts are kept at the networks' size.
                    self._row[key] = resample(self._row[key], leaf.shape)
        else:
            raise UsageError(
                "This agent holds no first observation to start from. Call "
                'reset(options={"observation": ...}), fit it, or save it with include_private=True.'
            )
        first = {**self._row, "action": np.zeros(self._spaces.action_size, np.float32)}
        keys = draw_keys(self.np_random, 1)
        self._state, _ = self._imagination.observe(None, index_rows(first, None), keys)
        self._steps = 0
        return self._spaces.nest_observation(self._row), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        raw = read_action(self._spaces, action, "action", ())
        raw = np.append(raw, self._forecast[min(self._steps, len(self._forecast) - 1)])
        self._state, rows = self._imagination.step(self._state, raw[None], self.np_random)
        self._row, self._steps = index_rows(rows, 0), self._steps + 1
        terminated = bool(self.np_random.random() > self._row["continuation"])
        truncated = self._steps == self._spaces.episode_length
        observation = self._spaces.nest_observation(self._row)
        info = {"novelty": float(self._row["novelty"])} if "novelty" in self._row else {}
        return observation, float(self._row["reward"]), terminated, truncated, info

    def render(self) -> Array | None:
        return observed_frame(self._spaces, self._row)
