"""Finds what a goal environment would pay for another goal."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorRewardWrapper, VectorWrapper

_CHANGE_REWARDS = (
    *(gymnasium.RewardWrapper, wrappers.NormalizeReward),
    *(VectorRewardWrapper, wrappers.vector.NormalizeReward),
)

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class GoalReward:
    """An environment's functions of (achieved, desired, info). A call gives the reward."""

    compute_reward: Callable[..., Any]
    compute_terminated: Callable[..., Any] | None = None
    transforms: tuple[Callable[..., Any], ...] = ()  # Those of wrappers, innermost first.

    def __call__(self, achieved: Any, desired: Any, info: Any) -> Any:
        reward = self.compute_reward(achieved, desired, info)
        for transform in self.transforms:
            reward = np.vectorize(transform, otypes=[float])(reward)
        return reward


def find_goal_reward(env: gymnasium.Env) -> GoalReward | None:
    if not env.has_wrapper_attr("compute_reward"):
        return None
    ends = env.has_wrapper_attr("compute_terminated") and env.get_wrapper_attr("compute_terminated")
    return behind_wrappers(GoalReward(env.get_wrapper_attr("compute_reward"), ends or None), env)


def behind_wrappers(reward: GoalReward | None, env: Any) -> GoalReward | None:
    """`reward` as it comes out of the wrappers of `env`, or None if that cannot be known."""
    if not isinstance(env, gymnasium.Wrapper | VectorWrapper) or hasattr(env, "compute_reward"):
        return reward
    if not (reward := behind_wrappers(reward, env.env)) or not isinstance(env, _CHANGE_REWARDS):
        return reward
    if isinstance(env, wrappers.TransformReward):
        return dataclasses.replace(reward, transforms=(*reward.transforms, env.func))
    log.warning(
        "There is no hindsight, as %s changes the rewards that compute_reward gives. Give that "
        "wrapper a compute_reward of its own, or use TransformReward on each environment.",
        type(env).__name__,
    )
    return None
