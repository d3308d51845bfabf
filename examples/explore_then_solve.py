"""Explore Pendulum once without reward, then learn two tasks with no further simulator step.

Arguments are presets, such as `debug`. The same from the command line:

    python train.py --configs plan2explore --task gym_Pendulum-v1 --steps 10000 --logdir explored
    python train.py --task gym_Pendulum-v1 --init_from explored --dataset explored \
        --reward examples/explore_then_solve.py:spin --updates 1000 --logdir spin
"""

import sys

import numpy as np

import tfwm


def hold_up(observation: np.ndarray, action: np.ndarray) -> float:
    cos, sin, speed = observation
    return -(np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * action[0] ** 2)


def spin(observation: np.ndarray, action: np.ndarray) -> float:
    """The angular velocity, which is positive anticlockwise."""
    return observation[2]


if __name__ == "__main__":
    task, presets = "gym_Pendulum-v1", sys.argv[1:]
    explorer = tfwm.Agent(task, configs=["plan2explore", *presets], eval_eps=0)
    explorer.fit(steps=min(10_000, explorer.config.steps), logdir="explored")
    for name in ("hold_up", "spin"):
        agent = tfwm.Agent(task, configs=presets, init_from="explored", reward=f"{__file__}:{name}")
        agent.fit("explored", updates=min(1000, agent.config.updates))
        print(name, agent.evaluate()["mean_return"])
