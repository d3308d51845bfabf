"""A group made of a Gymnasium vector environment."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, stack_rows
from tfwm.envs.environment import CANNOT_RENDER, episode_length
from tfwm.envs.frames import as_rgb, observed_frame, resize
from tfwm.envs.group.base import EnvGroup
from tfwm.envs.info import Info, member_info, read_info
from tfwm.envs.options import EnvOptions
from tfwm.envs.recorder import Recorder
from tfwm.envs.spaces import add_frame, describe_spaces, needs_frame

_ALTERNATIVE = "Pass a function that makes one environment instead, and set envs."


class VectorGroup(EnvGroup):
    """Steps a vector environment, which stays the caller's to close.

    Its members cannot sit a step out. One that waits for its reset is stepped with the rest, what
    it returns is dropped, and it is then reset alone. Where the environment's own next-step
    autoreset is enough and a lone reset might not be understood, that is used instead; seeds then
    apply only when all members are reset at once.
    """

    def __init__(self, env: VectorEnv, options: EnvOptions) -> None:
        self._env = env
        self._image_size = options.image_size
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_itself = (
            self._mode is AutoresetMode.NEXT_STEP
            and options.action_repeat == 1
            and not options.time_limit
            and not isinstance(env, AsyncVectorEnv)
        )
        _require_resets(env.unwrapped, self._mode, alone=not self._resets_itself)
        observation_space, action_space = env.single_observation_space, env.single_action_space
        self._observes_frame = needs_frame(observation_space, options)
        if self._observes_frame and env.render_mode != "rgb_array":
            raise UsageError(CANNOT_RENDER)
        if self._observes_frame and self._mode is AutoresetMode.SAME_STEP:
            raise UsageError(
                "A vector environment with same-step autoreset cannot render the last frame of an "
                f"episode, which observation.inputs needs. {_ALTERNATIVE}"
            )
        length = episode_length(env.spec.max_episode_steps if env.spec else None, options)
        self.spaces = describe_spaces(observation_space, action_space, options, length)
        self._recorders = [Recorder(self.spaces, options) for _ in range(env.num_envs)]
        self._rows: dict[int, Rows] = {}
        self._infos: dict[int, dict[str, Any]] = {}  # Everyone's, at each member's last decision.

    def __len__(self) -> int:
        return self._env.num_envs

    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        if len(seeds) == len(self):
            observations = self._reset(seeds)
        elif self._resets_itself:
            if not all(self._recorders[index].ended for index in seeds):
                raise UsageError(f"This vector environment cannot reset one member. {_ALTERNATIVE}")
            observations = self._advance(actions, seeds)
        else:
            observations = self._advance(actions, seeds)
            if seeds:
                observations = self._reset(seeds)
        for index in seeds:
            self._rows[index] = self._recorders[index].first_row(observations[index])
        rows = stack_rows([self._rows[index] for index in range(len(self))])
        return rows, sum(recorder.frames for recorder in self._recorders)

    def info(self, member: int) -> Info:
        return read_info(member_info(self._infos[member], member))

    def render(self) -> Array | None:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        if frames is None:
            return observed_frame(self.spaces, self._rows.get(0, {}))
        return as_rgb(np.asarray(frames[0]))

    def close(self) -> None:
        pass

    def _advance(self, actions: Array, waiting: dict[int, int]) -> list[Any]:
        """Records a decision of each member that is not waiting. Returns the last observations."""
        deciding = [index for index in range(len(self)) if index not in waiting]
        executed = np.zeros_like(actions)
        for index in deciding:
            self._recorders[index].decide(actions[index])
            executed[index] = actions[index]
        while deciding:
            batch, rewards, terminated, truncated, info = self._env.step(
                self.spaces.nest_action(executed)
            )
            ended = np.logical_or(terminated, truncated)
            complete = [
                index
                for index in deciding
                if self._recorders[index].add_frame(
                    rewards[index], terminated[index], truncated[index]
                )
            ]
            observations = self._split(batch) if complete else []
            for index in complete:
                replaced = ended[index] and self._mode is AutoresetMode.SAME_STEP
                final = info["final_obs"][index] if replaced else observations[index]
                self._rows[index] = self._recorders[index].row(final)
                self._infos[index] = info.get("final_info", {}) if replaced else info
                deciding.remove(index)
            if self._mode is AutoresetMode.DISABLED and ended.any():
                self._env.reset(options={"reset_mask": ended})  # Or it refuses to step again.
        return observations

    def _reset(self, seeds: dict[int, int]) -> list[Any]:
        each = [int(seeds[index]) if index in seeds else None for index in range(len(self))]
        takes_list = isinstance(self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed: Any = each if takes_list else each[0]
        mask = np.array([index in seeds for index in range(len(self))])
        batch, _ = self._env.reset(seed=seed, options=None if mask.all() else {"reset_mask": mask})
        return self._split(batch)

    def _split(self, batch: Any) -> list[Any]:
        observations = list(iterate(self._env.observation_space, batch))
        if not self._observes_frame:
            return observations
        frames: Any = self._env.render()
        return [
            add_frame(observation, resize(as_rgb(frame), self._image_size))
            for observation, frame in zip(observations, frames, strict=True)
        ]


def _require_resets(env: VectorEnv, mode: AutoresetMode, *, alone: bool) -> None:
    if alone and not isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        raise UsageError(
            f"{type(env).__name__} cannot reset one member alone, so it works only with next-step "
            f"autoreset, action_repeat 1 and time_limit 0. {_ALTERNATIVE}"
        )
    if (
        isinstance(env, AsyncVectorEnv)
        and not env.shared_memory
        and mode is AutoresetMode.NEXT_STEP
    ):
        raise UsageError(
            "An AsyncVectorEnv without shared memory still autoresets after it has been reset, "
            "which would corrupt episodes. Create it with shared_memory=True, or with another "
            "autoreset_mode."
        )
