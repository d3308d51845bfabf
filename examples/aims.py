"""Has a trained Pendulum agent follow a speed, within a limit: python aims.py RUN"""

import sys

import gymnasium as gym
import tensorflow as tf

import tfwm


def spin(observation: tf.Tensor, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    return -tf.square(observation[:, 2] - context[:, 0])


def speeding(observation: tf.Tensor, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    return tf.abs(observation[:, 2]) - 7


if __name__ == "__main__":
    agent = tfwm.load(sys.argv[1], mppi={"objective": spin, "constraint": speeding})
    env, state = gym.make("Pendulum-v1"), None
    observation, _ = env.reset(seed=0)
    for wanted in (5.0, -5.0):
        speeds = []
        for _ in range(100):
            action, state = agent.predict(observation, state, context=[wanted])
            observation, *_ = env.step(action)
            speeds.append(observation[2])
        print(f"Asked for {wanted}, reached {sum(speeds[-40:]) / 40:.1f} radians a second.")
