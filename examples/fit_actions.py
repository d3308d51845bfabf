"""Fits torques by gradient, to bring a hanging pendulum to a speed: python fit_actions.py RUN"""

import sys
from typing import Any

import gymnasium as gym
import keras
import tensorflow as tf

import tfwm

HORIZON, SPEED, MOST_TORQUE = 10, 1.5, 2.0


def fit_actions(model: Any, state: Any, steps: int = 100) -> tf.Tensor:
    """The torques [HORIZON, 1] after which the model expects `SPEED`."""
    plan, optimizer = tf.Variable(tf.zeros([1, HORIZON, 1])), keras.optimizers.Adam(0.05)

    @tf.function
    def improve() -> None:
        with tf.GradientTape() as tape:
            future = model.rollout(state, MOST_TORQUE * tf.tanh(plan), samples=16)
            loss = tf.square(future["observations"][0, -1, 2] - SPEED)
        optimizer.apply([tape.gradient(loss, plan)], [plan])

    for _ in range(steps):
        improve()
    return MOST_TORQUE * tf.tanh(plan[0])


if __name__ == "__main__":
    model, env = tfwm.load(sys.argv[1]).world_model, gym.make("Pendulum-v1")
    env.reset(seed=0)
    env.unwrapped.state[:] = 3.1416, 0.0
    observation, *_ = env.step([0.0])
    for torque in fit_actions(model, model.encode(observation[None, None])).numpy():
        observation, *_ = env.step(torque)
    print(f"Asked for {SPEED} radians a second, and the pendulum reached {observation[2]:.2f}")
