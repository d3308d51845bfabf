"""How busy the loop keeps a device, for which a fixed wait stands in.

    python -m benchmarks.pipeline
    python -m benchmarks.pipeline --configs dmc_vision --update_ms 100

The simulators, the policy, sampling and the logs are real. Only the update is replaced, so this
says nothing about any GPU. By default, eight pixel environments run in workers.
"""

import argparse
import tempfile
import time
from typing import Any

import gymnasium as gym
import numpy as np

import tfwm


class Screen(gym.Env):
    """A 64x64 picture that takes `render_ms` of a core to draw."""

    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, render_ms: float = 3) -> None:
        self.seconds = render_ms / 1000

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action: Any) -> Any:
        self.time += 1
        return self.draw(), float(action[0]), False, self.time == 500, {}

    def draw(self) -> np.ndarray:
        end = time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        return self.np_random.integers(256, size=(64, 64, 3), dtype=np.uint8)


def measure(args: argparse.Namespace, *, overlap: bool) -> tuple[float, float]:
    """The stand-in's busy share and the frames a second, once the start is over."""
    import tensorflow as tf

    task = None if args.configs else f"{__file__}:Screen"
    settings = {"envs": args.envs, "overlap": overlap, "prefill": 200, "pretrain": 2}
    agent = tfwm.Agent(task, args.configs, **settings, eval_eps=0, video=False)
    assembly, spans, metrics = agent._assembly, [], tf.zeros(1)

    def stand_in(batches: Any) -> tf.Tensor:
        start = time.perf_counter()
        time.sleep(args.update_ms / 1000)
        spans.append((start, agent._trainer.progress.frames))
        return metrics

    assembly.start_update, assembly.metric_names = stand_in, ["stand_in/failing"]
    with tempfile.TemporaryDirectory() as run:
        agent.fit(steps=args.steps, verbose=0, logdir=run)
    spans = spans[len(spans) // 10 :]
    seconds, frames = np.subtract(spans[-1], spans[0])
    return (len(spans) - 1) * args.update_ms / 1000 / seconds, frames / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", nargs="+", default=[], help="presets that name a task")
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--update_ms", type=float, default=30)
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    for overlap in (False, True):
        busy, speed = measure(args, overlap=overlap)
        print(f"overlap {str(overlap).lower()}: busy {busy:.1%}, {speed:.0f} frames/s")


if __name__ == "__main__":
    main()
