"""Pendulum made awkward, as users' own environments are."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import RescaleAction, TransformObservation, TransformReward


def rescaled() -> gymnasium.Env:
    """Observations times 1,000 and shifted, rewards times 0.001, actions from 0 to 500."""
    env = RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(500))
    env = TransformObservation(env, lambda x: 1000 * x + 5000, Box(-3000, 13000, (3,)))
    return TransformReward(env, lambda reward: 0.001 * reward)


def no_velocity() -> gymnasium.Env:
    """Only the angle is seen, so the agent needs memory."""
    return TransformObservation(gymnasium.make("Pendulum-v1"), lambda x: x[:2], Box(-1, 1, (2,)))
