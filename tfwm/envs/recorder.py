"""Turns what one environment returns into rows, and lets nothing broken through."""

from typing import Any

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.envs.gym_spaces import label
from tfwm.envs.info import Info, intervention, read_cost
from tfwm.envs.masks import ActionMask
from tfwm.envs.options import EnvOptions
from tfwm.envs.reward import is_storable, load_reward, read_reward


class Recorder:
    """Follows one environment through its episodes.

    An episode opens with `first_row`. Each decision is then `decide`, `add_frame` until that
    returns true, and `row`. The masks of each observation first go to `mask`.

    Attributes:
        frames: How many the current decision has used.
        ended: Whether a reset is due.
        totals: The episode's `cost` so far, if the environment reports one.
    """

    def __init__(self, spaces: Spaces, options: EnvOptions) -> None:
        self._spaces = spaces
        self._options = options
        self._leaves = spaces.observations
        self._action_shape = (spaces.action_size,)
        self._relabel = load_reward(options.reward, spaces) if options.reward else None
        self._episode = self._episode_frames = self.frames = 0
        self._action = np.zeros(self._action_shape, np.float32)
        self._reward = 0.0
        self._terminated = False
        self.ended = True
        self.mask = ActionMask(spaces) if "action_mask" in spaces.signals else None
        self._cost = 0.0
        self.totals: Info = {}

    def legal(self, action: Array) -> Array:
        """The nearest action in the space to float32 [A], with no choice that the mask forbids."""
        action = self._spaces.flatten_action(self._spaces.nest_action(action))
        seed = [self._episode, self._episode_frames]
        return self.mask.legal(action, seed) if self.mask else action

    def may_repeat(self, native: Any) -> bool:
        return not (self.mask and self.mask.forbidden(self._spaces.flatten_action(native)).size)

    def first_row(self, observation: Any) -> Rows:
        self._episode += 1
        self._episode_frames = self.frames = 0
        self._action = np.zeros(self._action_shape, np.float32)
        self._reward = self._cost = 0.0
        self.totals = {}
        self._terminated = self.ended = False
        return self.row(observation)

    def decide(self, action: Array) -> Any:
        """Starts a decision. Returns the native action nearest to float32 [A]."""
        if self.ended:
            raise UsageError("The environment has no episode under way. Reset it before stepping.")
        if action.shape != self._action_shape:
            raise UsageError(
                f"Expected an action of shape {list(self._action_shape)}, "
                f"but received {list(action.shape)}."
            )
        if not np.isfinite(action).all():
            raise RunError(
                f"The action after {self._when()} is not finite: {action}. It was not executed. "
                "The policy has probably diverged; try a lower learning rate."
            )
        native = self._spaces.nest_action(action)
        self._action = self._spaces.flatten_action(native)
        if self.mask and self.mask.forbidden(self._action).size:
            self._action = self.legal(action)
            native = self._spaces.nest_action(self._action)
        self._reward, self._cost, self.frames = 0.0, 0.0, 0
        return native

    def add_frame(self, reward: Any, terminated: Any, truncated: Any, info: Any = None) -> bool:
        """Counts one step of the simulator. Returns whether that completes the decision."""
        self.frames += 1
        self._episode_frames += 1
        if (executed := intervention(info)) is not None:
            self._action = self._read_intervention(executed)
        self._reward += read_reward(reward, "the environment as its reward")
        if not is_storable(self._reward):
            raise self._not_finite(f"reward ({reward})")
        self._add_cost(info)
        self._terminated = bool(terminated)
        timed_out = self._episode_frames == self._options.time_limit
        self.ended = self._terminated or bool(truncated) or timed_out
        return self.ended or self.frames == self._options.action_repeat

    def row(self, observation: Any) -> Rows:
        """The row of the decision that led to `observation`, which it copies."""
        is_first = self._episode_frames == 0
        row = self._spaces.flatten_observation(observation)
        for key, leaf in self._leaves.items():
            self._check(leaf, row[key], observation)
        row["action"] = self._action
        reward = self._relabel(row) if self._relabel and not is_first else self._reward
        row["reward"] = np.array(reward, np.float32)
        row["is_first"] = np.array(is_first)
        row["is_last"] = np.array(self.ended)
        row["is_terminal"] = np.array(self._terminated)
        row["is_padding"] = np.array(False)
        if self.mask:
            row["action_mask"] = self.mask.allowed & bool(self.mask.is_given)
        if self._options.costs:
            row["cost"] = np.array(self._cost, np.float32)
        return row

    def _add_cost(self, info: Any) -> None:
        cost = read_cost(info)
        if cost is not None:
            self._cost += cost
            self.totals["cost"] = self.totals.get("cost", 0.0) + cost
        elif self._options.costs:
            raise UsageError(
                f"cost_limit is set, but info has no finite number under 'cost' at {self._when()}. "
                "Report one at every step, and 0 where nothing is spent."
            )

    def _read_intervention(self, executed: Any) -> Array:
        """It may exceed a range, as a person can, but a choice must be one of the space's."""
        spaces = self._spaces
        try:
            action = spaces.flatten_action(executed)
            if action.shape != self._action_shape or not np.isfinite(action).all():
                raise UsageError(f"Expected one finite action, but received {executed!r}.")
            nearest = spaces.flatten_action(spaces.nest_action(action))
            if (action != nearest)[spaces.is_choice].any():
                raise UsageError(f"Expected a choice of the space, but received {executed!r}.")
        except UsageError as error:
            raise UsageError(
                f"info['intervene_action'] at {self._when()} does not fit the action_space. "
                f"{error} Give the action that was executed, or leave the key out."
            ) from error
        return action

    def _check(self, leaf: Leaf, stored: Array, observation: Any) -> None:
        if stored.shape != leaf.shape:
            raise self._unexpected(leaf, f"shape {list(leaf.shape)}", list(stored.shape))
        # Storing floats as integers would hide both a NaN and a picture scaled from 0 to 1.
        given = stored if stored.dtype.kind == "f" else np.asarray(leaf.pick(observation))
        if given.dtype.kind == "f" and not np.isfinite(given).all():
            raise self._not_finite(f"observation '{label(leaf.path)}'")
        if (wrong := leaf.outside(given)).size:
            received = f"the {given.dtype} {wrong[0]}" if given.dtype.kind == "f" else wrong[0]
            raise self._unexpected(leaf, leaf.allowed, received)

    def _unexpected(self, leaf: Leaf, expected: str, received: object) -> UsageError:
        return UsageError(
            f"Expected the observation '{label(leaf.path)}' to have {expected}, but received "
            f"{received} at {self._when()}. Make it agree with the observation_space."
        )

    def _not_finite(self, what: str) -> RunError:
        return RunError(
            f"The environment gave a non-finite {what} at {self._when()}. It was not stored. "
            "Fix the environment, or have it end the episode before its numbers diverge."
        )

    def _when(self) -> str:
        return f"step {self._episode_frames} of episode {self._episode}"
