"""One Gymnasium environment that takes flat actions and gives rows."""

import math
import warnings
from typing import Any

import gymnasium
import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.masks import masks_in
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces
from tfwm.envs.contract import checked_reset, checked_step, exit_as_failure, require_env
from tfwm.envs.frames import as_rgb, observed_frame, resize
from tfwm.envs.gym_spaces import add_frame, describe_spaces, needs_frame
from tfwm.envs.info import Info, read_info
from tfwm.envs.masks import ask_for_masks, find_masks
from tfwm.envs.options import EnvOptions
from tfwm.envs.recorder import Recorder
from tfwm.envs.suites.graphics import explaining_opengl, prepare_mujoco

CANNOT_RENDER = (
    "observation.inputs asks for images, but the environment's observation has none and it "
    "cannot render any. Create it with render_mode='rgb_array', or set observation.inputs to auto."
)


class Environment:
    """Repeats actions, keeps the time limit and checks everything that `env` returns."""

    def __init__(self, env: gymnasium.Env, options: EnvOptions) -> None:
        self._env = require_env(env, "the environment")
        prepare_mujoco()  # Its constructor may have been the first to import it.
        self._image_size = options.image_size
        self._can_render = env.render_mode == "rgb_array"
        self._observes_frame = needs_frame(env.observation_space, options)
        if self._observes_frame and not self._can_render:
            raise UsageError(CANNOT_RENDER)
        length = episode_length(_frame_limit(env), options)
        self.spaces = describe_spaces(env.observation_space, env.action_space, options, length)
        self._recorder = Recorder(self.spaces, options)
        self._row: Rows = {}
        self._frame: Array | None = None
        self._info: Any = {}

    @exit_as_failure()
    @explaining_opengl()
    def reset(self, seed: int | None = None) -> Rows:
        """Starts an episode and returns its first row."""
        observation, info = checked_reset(self._env, None if seed is None else int(seed))
        self._read_masks(observation, info)
        self._row = self._recorder.first_row(self._complete(observation))
        return self._row

    @exit_as_failure()
    def step(self, action: Array) -> tuple[Rows, int]:
        """Makes one decision, float32 [A]. Returns its row and the number of frames it took."""
        native = self._recorder.decide(action)
        complete = False
        while not complete:
            observation, reward, terminated, truncated, self._info = checked_step(self._env, native)
            complete = self._recorder.add_frame(reward, terminated, truncated, self._info)
            self._read_masks(observation, self._info, ended=terminated or truncated)
            complete = complete or not self._recorder.may_repeat(native)
        self._row = self._recorder.row(self._complete(observation))
        return self._row, self._recorder.frames

    def find_masks(self) -> Spaces:
        """Its spaces, which are masked only if it has masks. Finding out may take a reset."""
        return find_masks(self.spaces, lambda: self.reset(0))

    def info(self) -> Info:
        """What the latest step reported."""
        return read_info(self._info) | self._recorder.totals

    def render(self) -> Array | None:
        """The present scene as uint8 [H, W, 3], or else an observed image, or else None."""
        if self._frame is None and self._can_render and self._row:
            try:
                self._frame = self._draw()
            except Exception as error:  # No video is worth a run.
                self._can_render = False
                warnings.warn(f"The environment cannot render: {error}", stacklevel=2)
        return observed_frame(self.spaces, self._row) if self._frame is None else self._frame

    def _read_masks(self, observation: Any, info: Any, *, ended: bool = False) -> None:
        if mask := self._recorder.mask:
            # sb3-contrib never calls the method after an episode's end, so it need not work there.
            mask.read(masks_in(observation, info) + ([] if ended else ask_for_masks(self._env)))

    def _complete(self, observation: Any) -> Any:
        self._frame = self._draw() if self._observes_frame else None
        if self._frame is None:
            return observation
        return add_frame(observation, resize(self._frame, self._image_size))

    @exit_as_failure()
    @explaining_opengl()
    def _draw(self) -> Array:
        try:
            frame: Any = self._env.render()
        except (NotImplementedError, gymnasium.error.DependencyNotInstalled) as error:
            raise UsageError(f"The environment's render() is not usable: {error!r}") from error
        if np.ndim(frame) not in (2, 3):
            raise UsageError(
                "Expected render() to return an image of shape [H, W, 3], but received "
                f"{type(frame).__name__} of shape {list(np.shape(frame))}."
            )
        return as_rgb(np.asarray(frame))


def episode_length(frame_limit: int | None, options: EnvOptions) -> int | None:
    """The most decisions in an episode, given the environment's own limit in frames."""
    limits = [limit for limit in (frame_limit, options.time_limit) if limit]
    return math.ceil(min(limits) / options.action_repeat) if limits else None


def _frame_limit(env: gymnasium.Env) -> int | None:
    # A TimeLimit around an unregistered environment appears in no spec.
    if env.has_wrapper_attr("_max_episode_steps"):
        return env.get_wrapper_attr("_max_episode_steps")
    return env.spec.max_episode_steps if env.spec else None
