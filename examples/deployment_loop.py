"""Drives Pendulum from a SavedModel. It imports no tfwm: python deployment_loop.py EXPORT"""

import sys

import gymnasium as gym
import tensorflow as tf

policy = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
state = tf.zeros([1, policy.structured_outputs["state"].shape[1]])
env, total, episodes = gym.make("Pendulum-v1"), 0.0, 10
for seed in range(episodes):
    (obs, _), is_first, done = env.reset(seed=seed), True, False
    while not done:
        out = policy(obs=tf.constant([obs]), state=state, is_first=tf.constant([is_first]))
        obs, reward, terminated, truncated, _ = env.step(out["action"][0].numpy())
        state, is_first, done, total = out["state"], False, terminated or truncated, total + reward
print("Mean return:", total / episodes)
