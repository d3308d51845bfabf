"""Runs whole episodes and scores them."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.config.values import Episodes, coerce
from tfwm.core.errors import UsageError
from tfwm.envs.group import EnvGroup
from tfwm.envs.group.clocked import ClockedGroup
from tfwm.storage.metrics import Means
from tfwm.train.collector import as_executed, find_overridden, precompile
from tfwm.train.delay import Delay
from tfwm.train.signals import environment_call

LONGEST_EPISODE = 200_000  # Decisions that are played of an episode with no known time limit.
ENDLESS_LENGTH = 10_000  # Decisions over which a task is scored whose episodes never end.
_STREAM_GAP = 0x9E3779B9  # The golden share of all keys, so that no two episodes' keys meet.

log = logging.getLogger("tfwm")


def evaluate(
    policy: Policy,
    group: EnvGroup,
    episodes: int,
    seed: int,
    watch: Callable[[int], None] = lambda episode: None,
) -> dict[str, Any]:
    """Scores `episodes` episodes, of which episode i is reset with `seed` + i.

    That seed also gives the episode its own stream of the policy's noise. Seed 0's is `predict`'s.
    A task counts as endless if its first episode has not ended after `LONGEST_EPISODE`.

    Args:
        watch: Called after each step with the episode that the group's first member is in.
    """
    if episodes < 1 or seed < 0:
        raise UsageError("Evaluation needs 1 or more episodes and a seed of 0 or more.")
    coerce("episodes", episodes, Episodes)
    size, declared = len(group), group.spaces.episode_length
    limit = declared or (ENDLESS_LENGTH if group.is_endless else LONGEST_EPISODE)
    # Members past the last episode run spare ones, which are not counted.
    returns, infos = np.zeros(episodes + 1), Means()
    started = finished = 0
    episode, length = np.zeros(size, int), np.zeros(size, int)
    ended, keys = np.ones(size, bool), np.zeros(size, np.int32)
    state, action = policy.initial(size), np.zeros([size, group.spaces.action_size], np.float32)
    delay = Delay(policy.controller.latency)
    if isinstance(group, ClockedGroup):
        precompile(policy, group)
    while finished < episodes:
        seeds = {}
        for member in np.flatnonzero(ended):
            seeds[int(member)], episode[member] = seed + started, min(started, episodes)
            keys[member] = ((seed + started) * _STREAM_GAP + 2**31) % 2**32 - 2**31
            started += 1
        with environment_call():
            rows, _ = group.step(action, seeds)
            watch(int(episode[0]))
        if (overridden := find_overridden(policy.codec.spaces, action, rows)).any():
            state = as_executed(policy, state, rows["action"], overridden)
        np.add.at(returns, episode, rows["reward"])
        length = np.where(ended, 0, length + 1)
        ended = rows["is_last"] | (length >= limit)
        if group.is_endless is None and not declared:
            if length[0] == ENDLESS_LENGTH:
                log.warning("An episode is still going on. If it never ends, set time_limit.")
            if ended.any():
                group.is_endless = not rows["is_last"].any()
            if group.is_endless:
                log.warning("The task is endless, and is scored over %d decisions.", ENDLESS_LENGTH)
                return evaluate(policy, group, episodes, seed, watch)
        if (ended & ~rows["is_last"]).any() and not group.is_endless:
            log.warning("An episode was cut off after %d decisions. Set time_limit.", limit)
        for member in np.flatnonzero(ended & (episode < episodes)):
            infos.add(group.info(int(member)))
            finished += 1
        action, state = policy(delay(rows), state, rows["is_first"], keys)
    info = dict(sorted(infos.take().items()))
    return score(returns[:episodes].tolist()) | ({"info": info} if info else {})


def score(returns: list[float]) -> dict[str, Any]:
    return {
        "mean_return": float(np.mean(returns)),
        "std_return": float(np.std(returns)),
        "episodes": len(returns),
        "returns": returns,
    }
