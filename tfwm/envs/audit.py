"""Plays an environment at random and lists every way in which it breaks Gymnasium's contract.

Training stops at the first breach. The audit carries on wherever it can, to show them all.
"""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from tfwm.core.errors import RunError, UsageError
from tfwm.core.masks import masks_in
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf, Spaces
from tfwm.envs.contract import checked_reset, checked_step, exit_as_failure
from tfwm.envs.gym_spaces import (
    NUMERIC,
    action_leaves,
    bounds,
    is_excluded,
    label,
    mask_order,
    observation_leaves,
    walk,
)
from tfwm.envs.info import read_cost
from tfwm.envs.masks import ActionMask, ask_for_masks
from tfwm.envs.options import EnvOptions
from tfwm.envs.reward import is_storable, read_reward
from tfwm.envs.suites.graphics import explaining_opengl

MOST_STEPS = 1100  # Past the end of a typical episode.
MOST_SECONDS = 5.0
REPEATED_STEPS = 10


class Finding(NamedTuple):
    message: str
    fatal: bool  # Whether training cannot work with it.


def audit(env: gymnasium.Env, options: EnvOptions) -> list[Finding]:
    """Everything found wrong with `env`, each problem once, the fatal ones first."""
    return sorted(_Audit(env, options).run(), key=lambda finding: not finding.fatal)


class _Audit:
    def __init__(self, env: gymnasium.Env, options: EnvOptions) -> None:
        self._env = env
        self._options = options
        # A copy, since an environment may replace or reseed its space on reset.
        self._actions = copy.deepcopy(env.action_space)
        self._findings: dict[str, Finding] = {}
        self._fields: list[tuple[Leaf, Any]] = []
        self._earlier: dict[str, tuple[Array, Array]] = {}  # By label: an array, and its copy.
        self._steps = 0
        self._mask: ActionMask | None = None  # Set if there may be masks.
        self._episodes: list[tuple[int, bool]] = []  # Each one's steps, and whether it terminated.

    def run(self) -> list[Finding]:
        self._check_spaces()
        try:
            with self._noting("raised"), exit_as_failure(), explaining_opengl():
                self._check_seeding()
                self._play()
                self._check_endings()
        except Exception as error:  # The user's code may raise anything.
            self._note("raised", f"The environment raised {error!r} {self._when()}.", fatal=True)
        return list(self._findings.values())

    def _note(self, topic: str, message: str, *, fatal: bool = False) -> None:
        self._findings.setdefault(topic, Finding(message, fatal))

    @contextlib.contextmanager
    def _noting(self, topic: str) -> Iterator[None]:
        try:
            yield
        except (UsageError, RunError) as error:
            self._note(topic, str(error), fatal=True)

    def _when(self) -> str:
        return f"at step {self._steps}" if self._steps else "on reset"

    def _check_spaces(self) -> None:
        for path, space in walk(self._env.observation_space):
            if isinstance(space, NUMERIC) and not is_excluded(path, self._options):
                leaf = Leaf(path, "vector", space.shape or (), str(space.dtype))
                self._fields.append((leaf, space))
        with self._noting("observation space"):
            observation_leaves(self._env.observation_space, self._options)
        with self._noting("action space"):
            leaves = action_leaves(self._actions)
            spaces = Spaces(leaves, leaves, mask_order=mask_order(self._actions))
            if self._options.action_masks and spaces.choices:
                self._mask = ActionMask(spaces)

    def _check_seeding(self) -> None:
        first, second = self._opening(), self._opening()
        if len(first) != len(second) or not all(map(_alike, first, second)):
            self._note(
                "seeding",
                "Equal seeds and actions gave different episodes, so runs will not repeat. Call "
                "super().reset(seed=seed) and draw every random number from self.np_random.",
            )

    def _opening(self) -> list[Array]:
        """The first few rewards, and the fields that the agent sees, under a fixed seed."""
        self._actions.seed(0)
        history = self._seen(self._reset(0))
        ended = False
        while not ended and self._steps < REPEATED_STEPS:
            observation, reward, ended = self._step()
            history += [*self._seen(observation), np.array(reward)]
        return history

    def _seen(self, observation: Any) -> list[Array]:
        values = []
        for leaf, _ in self._fields:
            with contextlib.suppress(LookupError, TypeError, ValueError):  # Noted already.
                values.append(np.array(leaf.pick(observation)))
        return values

    def _play(self) -> None:
        self._episodes.clear()
        self._reset(1)
        deadline = time.monotonic() + MOST_SECONDS
        for count in itertools.count(1):
            _, _, ended = self._step()
            # It takes a second episode to tell a time limit from a termination.
            waits = [terminated for _, terminated in self._episodes] == [True]
            if time.monotonic() > deadline or count >= MOST_STEPS * (2 if waits else 1):
                break
            if ended:
                self._reset(count + 1)

    def _check_endings(self) -> None:
        longest = max((steps for steps, _ in self._episodes), default=0)
        count = self._episodes.count((longest, True))
        if longest > 1 and count > max(len(self._episodes) / 2, 1):
            self._note(
                "time limit",
                f"{count} of {len(self._episodes)} episodes were terminated at step {longest}, and "
                "none lasted longer. If that is a time limit, report it as truncated alone: "
                "terminated tells the agent that nothing more could have been earned.",
            )

    def _reset(self, seed: int) -> Any:
        self._steps = 0
        observation, info = checked_reset(self._env, seed)
        self._read_masks(observation, info)
        self._check_observation(observation)
        return observation

    def _step(self) -> tuple[Any, Any, bool]:
        self._steps += 1
        observation, reward, *flags, info = checked_step(self._env, self._random_action())
        if any(flags):
            self._episodes.append((self._steps, bool(flags[0])))
        else:
            self._read_masks(observation, info)
        if self._options.costs and read_cost(info) is None:
            message = f"cost_limit needs info['cost'], which is missing {self._when()}."
            self._note("cost", message, fatal=True)
        self._check_observation(observation)
        with self._noting("reward type"):
            if not is_storable(read_reward(reward, "step() as its reward")):
                self._note("reward", f"The reward is {reward} {self._when()}.", fatal=True)
        if not all(isinstance(flag, bool | np.bool_) for flag in flags):
            self._note("flags", f"terminated and truncated should be bools, but are {flags}.")
        if not isinstance(info, Mapping):
            self._note("info", f"The info of step() should be a dict, not {type(info).__name__}.")
        return observation, reward, any(flags)

    def _read_masks(self, observation: Any, info: Any) -> None:
        if self._mask:
            self._mask.read(masks_in(observation, info) + ask_for_masks(self._env))

    def _random_action(self) -> Any:
        action = self._actions.sample()
        if not (self._mask and self._mask.is_given):
            return action
        spaces = self._mask.spaces
        return spaces.nest_action(self._mask.legal(spaces.flatten_action(action), [self._steps]))

    def _check_observation(self, observation: Any) -> None:
        for leaf, space in self._fields:
            name = f"The observation '{label(leaf.path)}'"
            try:
                value = np.asarray(leaf.pick(observation))
            except (LookupError, TypeError, ValueError) as error:
                self._note(name, f"{name} cannot be read {self._when()}: {error!r}.", fatal=True)
                continue
            for topic, problem, fatal in _problems(value, space):
                self._note(f"{name} {topic}", f"{name} {problem} {self._when()}.", fatal=fatal)
            earlier, as_it_was = self._earlier.get(name, (value, value))
            if earlier.tobytes() != as_it_was.tobytes():
                self._note(
                    f"{name} reuse",
                    f"{name} is overwritten in place by later steps. tfwm copies it, but other "
                    "tools may not; return a new array each time.",
                )
            self._earlier[name] = value, value.copy()


def _problems(value: Array, space: Any) -> Iterator[tuple[str, str, bool]]:
    """How one array disagrees with its space, as (topic, wording, fatal)."""
    if value.dtype.kind not in "biuf":
        yield "numbers", f"should hold numbers but holds {value.dtype}", True
        return
    if value.shape != space.shape:
        yield "shape", f"should have shape {list(space.shape)} but has {list(value.shape)}", True
    # A scalar may be a Python number, whose width is not the environment's choice.
    if value.dtype != space.dtype and (value.ndim or value.dtype.kind != space.dtype.kind):
        yield "dtype", f"should be {space.dtype} but is {value.dtype}", False
    if not np.isfinite(value).all():
        yield "finite", "is not finite", True
    elif value.shape == space.shape:
        low, high = bounds(space)
        outside = (value < low) | (value > high)
        if outside.any():
            wording = f"is {value[outside][0]}, outside {low[outside][0]} to {high[outside][0]},"
            yield "bounds", wording, isinstance(space, Discrete | MultiDiscrete)


def _alike(first: Array, second: Array) -> bool:
    if first.dtype.kind not in "biuf" or second.dtype.kind not in "biuf":
        return True  # That is a finding of its own.
    return first.shape == second.shape and np.allclose(first, second, atol=1e-5, equal_nan=True)
