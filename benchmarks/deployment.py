"""Exports a trained run on a Box task both ways, and scores and times each in its own runtime.

python -m benchmarks.deployment RUN Pendulum-v1
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfwm

EPISODES = 50
Step = Callable[..., dict[str, Any]]


def saved_model(path: Path) -> tuple[Step, int]:
    """The policy's one signature, and the size of its state."""
    policy = tf.saved_model.load(str(path)).signatures["serving_default"]

    def step(**inputs: np.ndarray) -> dict[str, Any]:
        return {name: value.numpy() for name, value in policy(**inputs).items()}

    return step, policy.structured_outputs["state"].shape[1]


def litert(path: Path) -> tuple[Step, int]:
    runner = Interpreter(str(path)).get_signature_runner("serving_default")
    return runner, runner.get_input_details()["state"]["shape"][1]


def drive(step: Step, size: int, env: gym.Env) -> tuple[float, float]:
    """The mean return, and the median milliseconds of a step."""
    total, times, state = 0.0, [], np.zeros([1, size], np.float32)
    for seed in range(EPISODES):
        (obs, _), is_first, done = env.reset(seed=seed), True, False
        while not done:
            start = time.perf_counter()
            out = step(obs=obs[None], state=state, is_first=np.array([is_first]))
            times.append(1000 * (time.perf_counter() - start))
            obs, reward, terminated, truncated, _ = env.step(out["action"][0])
            state, is_first, done = out["state"], False, terminated or truncated
            total += float(reward)
    return total / EPISODES, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("env", help="its Gymnasium name")
    args = parser.parse_args()
    agent = tfwm.load(args.run)
    print("| runtime | return | ms a step | kB |\n|---|---|---|---|")
    print(f"| the agent | {agent.evaluate(episodes=EPISODES)['mean_return']:.1f} | | |")
    for name, load in (("savedmodel", saved_model), ("litert", litert)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "policy")
            agent.export(path, name)  # type: ignore[arg-type]
            size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
            score, milliseconds = drive(*load(path), gym.make(args.env))
            print(f"| {name} | {score:.1f} | {milliseconds:.2f} | {size / 1000:.0f} |")


if __name__ == "__main__":
    main()
