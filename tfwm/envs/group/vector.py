"""A group made of a Gymnasium vector environment."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import NormalizeObservation

from tfwm.core.errors import RunError, UsageError
from tfwm.core.masks import masks_in
from tfwm.core.rows import Array, Rows, stack_rows
from tfwm.envs.contract import exit_as_failure
from tfwm.envs.environment import CANNOT_RENDER, episode_length
from tfwm.envs.frames import as_rgb, observed_frame, resize
from tfwm.envs.goals import behind_wrappers, find_goal_reward
from tfwm.envs.group.base import EnvGroup
from tfwm.envs.gym_spaces import add_frame, describe_spaces, needs_frame
from tfwm.envs.info import Info, final_step, member_info, read_info
from tfwm.envs.masks import METHOD
from tfwm.envs.options import EnvOptions
from tfwm.envs.recorder import Recorder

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
        # Before Gymnasium 1.4, vector environments of the same task share one metadata dict.
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode))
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
        self._infos: dict[int, Any] = {}  # At each member's last decision.
        self._ask_for_masks = _mask_method(env) if "action_mask" in self.spaces.signals else None

    def __len__(self) -> int:
        return self._env.num_envs

    def step(self, actions: Array, seeds: dict[int, int]) -> tuple[Rows, int]:
        with exit_as_failure(), _noticing_deaths(self._env.unwrapped):
            observations = self._move(actions, seeds)
        for index in seeds:
            self._rows[index] = self._recorders[index].first_row(observations[index])
        rows = stack_rows([self._rows[index] for index in range(len(self))])
        return rows, sum(recorder.frames for recorder in self._recorders)

    def info(self, member: int) -> Info:
        return read_info(self._infos[member]) | self._recorders[member].totals

    @exit_as_failure()
    def render(self) -> Array | None:
        frames = self._env.render() if self._env.render_mode == "rgb_array" else None
        if frames is None:
            return observed_frame(self.spaces, self._rows.get(0, {}))
        return as_rgb(np.asarray(frames[0]))

    def goal_reward(self) -> Any:
        env = self._env.unwrapped
        if isinstance(env, AsyncVectorEnv):
            return behind_wrappers(self._spare(env.env_fns[0]), self._env)
        if isinstance(env, SyncVectorEnv):
            return behind_wrappers(find_goal_reward(env.envs[0]), self._env)
        return None

    def close(self) -> None:
        self._close_spare()

    def _move(self, actions: Array, seeds: dict[int, int]) -> list[Any]:
        """Steps or resets every member. Returns observations that start the reset ones."""
        if len(seeds) == len(self):
            return self._reset(seeds)
        autoresets = self._resets_itself and all(self._recorders[index].ended for index in seeds)
        if not autoresets and not _resets_members(self._env.unwrapped):
            raise UsageError(f"This vector environment cannot reset one member. {_ALTERNATIVE}")
        observations = self._advance(actions, seeds)
        return self._reset(seeds) if seeds and not autoresets else observations

    def _advance(self, actions: Array, waiting: dict[int, int]) -> list[Any]:
        """Records a decision of each member that is not waiting. Returns the last observations."""
        deciding = [index for index in range(len(self)) if index not in waiting]
        executed = np.zeros_like(actions)
        for index in deciding:
            executed[index] = self.spaces.flatten_action(
                self._recorders[index].decide(actions[index])
            )
        while deciding:
            for index, recorder in enumerate(self._recorders):
                if recorder.mask:  # None can pause, and its mask may have changed since it decided.
                    executed[index] = recorder.legal(executed[index])
            batch, rewards, terminated, truncated, info = self._env.step(
                self.spaces.nest_action(executed)
            )
            ended = np.logical_or(terminated, truncated)
            self._read_masks(batch, info)
            complete = []
            for index in deciding:
                replaced = ended[index] and self._mode is AutoresetMode.SAME_STEP
                final, infos = final_step(info, index) if replaced else (None, info)
                self._infos[index] = member_info(infos, index)
                outcome = rewards[index], terminated[index], truncated[index], self._infos[index]
                if self._recorders[index].add_frame(*outcome):
                    complete.append((index, final))
            observations = self._split(batch) if complete else []
            for index, final in complete:
                observation = observations[index] if final is None else final
                self._rows[index] = self._recorders[index].row(observation)
                deciding.remove(index)
            if self._mode is AutoresetMode.DISABLED and ended.any():
                # Or it refuses to step again.
                self._read_masks(*_reset_some(self._env, ended), ended)
        return observations

    def _reset(self, seeds: dict[int, int]) -> list[Any]:
        each = [int(seeds[index]) if index in seeds else None for index in range(len(self))]
        seed: Any = each if _resets_members(self._env.unwrapped) else each[0]
        mask = np.array([index in seeds for index in range(len(self))])
        if mask.all():
            batch, info = self._env.reset(seed=seed, options=None)
        else:
            batch, info = _reset_some(self._env, mask, seed)
        self._read_masks(batch, info, mask)
        return self._split(batch)

    def _read_masks(self, batch: Any, info: Any, members: Array | None = None) -> None:
        if "action_mask" not in self.spaces.signals:
            return
        asked = self._ask_for_masks() if self._ask_for_masks else None
        for index, observation in enumerate(iterate(self._env.observation_space, batch)):
            if (mask := self._recorders[index].mask) and (members is None or members[index]):
                masks = masks_in(observation, member_info(info, index))
                mask.read(masks if asked is None else [*masks, asked[index]])

    def _split(self, batch: Any) -> list[Any]:
        observations = list(iterate(self._env.observation_space, batch))
        if not self._observes_frame:
            return observations
        frames: Any = self._env.render()
        return [
            add_frame(observation, resize(as_rgb(frame), self._image_size))
            for observation, frame in zip(observations, frames, strict=True)
        ]


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives all members' `action_masks()`: the outermost layer that has it, or they."""
    if hasattr(env, METHOD):
        return getattr(env, METHOD)
    if isinstance(env, VectorWrapper):
        return _mask_method(env.env)
    if _resets_members(env) and all(env.call("has_wrapper_attr", METHOD)):
        return functools.partial(env.call, METHOD)
    return None


def _reset_some(env: VectorEnv, mask: Array, seed: Any = None) -> tuple[Any, Any]:
    """Resets the members in `mask` alone, and returns everyone's observations and info."""
    if isinstance(env, NormalizeObservation):  # It refuses, though it keeps nothing per member.
        batch, info = _reset_some(env.env, mask, seed)
        return env.observations(batch), info
    options = {"reset_mask": mask}
    problem = f"A wrapper in {env} must pass on `options` as it is, to reset some members alone"
    try:
        result = env.reset(seed=seed, options=options)
    except (ValueError, AssertionError, NotImplementedError) as error:
        if not options:  # The members got the mask, so the error is theirs.
            raise
        raise UsageError(f"{problem}, but it raised {error!r}. {_ALTERNATIVE}") from error
    if options and env is not env.unwrapped:  # Gymnasium takes the mask out as it obeys it.
        raise UsageError(f"{problem}, but it did not. {_ALTERNATIVE}")
    return result


def _resets_members(env: VectorEnv) -> bool:
    return isinstance(env, SyncVectorEnv | AsyncVectorEnv)


@contextlib.contextmanager
def _noticing_deaths(env: VectorEnv) -> Iterator[None]:
    """An AsyncVectorEnv only shows a broken pipe when one of its processes has exited."""
    try:
        yield
    except (EOFError, ConnectionError) as error:
        # An error that a member raised is passed on as it is, and its pipe is set to None.
        if not isinstance(env, AsyncVectorEnv) or None in env.parent_pipes:
            raise
        raise RunError(
            "A process of the AsyncVectorEnv has ended: its environment called sys.exit, crashed "
            "or ran out of memory. Use a SyncVectorEnv to see why."
        ) from error


def _require_resets(env: VectorEnv, mode: AutoresetMode, *, alone: bool) -> None:
    if alone and not _resets_members(env):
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
