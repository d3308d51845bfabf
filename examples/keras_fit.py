"""Keras-style fitting with Keras's own callbacks. Arguments are presets, such as `debug`."""

import sys

import gymnasium as gym
import keras

import tfwm

env = gym.make("Pendulum-v1")
agent = tfwm.Agent(env, configs=sys.argv[1:], eval_every=500, eval_eps=5)
agent.summary()
history = agent.fit(
    env,
    steps=min(5000, agent.config.steps),
    validation_data=gym.make("Pendulum-v1"),
    callbacks=[
        keras.callbacks.EarlyStopping(
            "eval_return", mode="max", patience=3, restore_best_weights=True
        ),
        keras.callbacks.CSVLogger("pendulum.csv"),
    ],
)
print("Returns:", history.history["eval_return"])
agent.save("pendulum_agent")
agent.export("pendulum_export")
