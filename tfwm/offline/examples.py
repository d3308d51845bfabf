"""Turns windows of rows into training examples.

A window's observation is at row 0, and the actions taken from there on are in rows 1 and later.
"""

from typing import NamedTuple

import tensorflow as tf

from tfwm.contracts import Batch, Observation
from tfwm.nn.convolutions import random_shift
from tfwm.ops.nests import each
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode


class Decisions(NamedTuple):
    """What was seen, and what was done next."""

    observation: Observation  # [B, ...]
    chunk: tf.Tensor  # [B, steps * A]
    valid: tf.Tensor  # [B], false for an episode's last row, where nothing was done


class Outcomes(NamedTuple):
    """What came of some steps. The return is `reward + discount * value(observation)`."""

    observation: Observation  # [B, ...]
    reward: tf.Tensor  # [B]
    discount: tf.Tensor  # [B]
    valid: tf.Tensor  # [B], false if the task went on but the window does not show where to


def decisions(batch: Batch) -> Decisions:
    """Each window's actions as one chunk. Past the episode's end, its last action repeats."""
    inside = same_episode(batch.is_first)[:, 1:]
    actions = tf.unstack(batch.action[:, 1:], axis=1)
    for step in range(1, len(actions)):
        actions[step] = tf.where(inside[:, step, None], actions[step], actions[step - 1])
    observation = each(lambda x: x[:, 0], batch.observation)
    return Decisions(observation, tf.concat(actions, -1), inside[:, 0])


def outcomes(batch: Batch, steps: int, gamma: float, shift: float = 0.0) -> Outcomes:
    """The result of each window's first `steps` actions. Its last observed row is row `steps`.

    `shift` is added to the reward of every step that was taken.
    """
    inside = same_episode(batch.is_first)[:, 1 : steps + 1]
    rewards = tf.where(inside, batch.reward[:, 1 : steps + 1] + shift, 0.0)
    ended = tf.reduce_any(inside & batch.is_terminal[:, 1 : steps + 1], 1)
    arrived = inside[:, -1] & ~batch.is_padding[:, steps]
    return Outcomes(
        observation=each(lambda x: x[:, -1], batch.observation),
        reward=tf.reduce_sum(rewards * [gamma**step for step in range(steps)], 1),
        discount=tf.where(ended, 0.0, gamma**steps),
        valid=ended | arrived,
    )


def augment(batch: Batch, noise: Noise, std: float) -> Batch:
    """Shifts each observed image by a few pixels, and adds noise of `std` to each vector entry."""
    observation = dict(batch.observation)
    if "image" in observation:
        frames = tf.unstack(observation["image"], axis=1)
        shifted = [random_shift(frame, noise.split(row)) for row, frame in enumerate(frames)]
        observation["image"] = tf.stack(shifted, 1)
    if std and "vector" in observation:
        shape = observation["vector"].shape[1:]
        observation["vector"] += std * noise.split("vector").normal(*shape)
    return batch._replace(observation=observation)
