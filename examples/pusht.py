"""Clones human demonstrations of Push-T, scores the policy and films it.

    pip install ".[pusht]"
    python examples/pusht.py pusht_cchi_v7_replay.zarr

The file is Diffusion Policy's, with 206 demonstrations. The policy sees the five-number state.
"""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np

import tfwm

TASK = "gym_pusht:gym_pusht/PushT-v0"
SETTINGS: dict[str, dict[str, Any]] = {
    "diffusion_bc": {"updates": 15_000, "offline": {"history": 2, "chunk": 12, "execute": 8}},
    "ibc": {"updates": 6_000, "offline": {"history": 2, "chunk": 4, "execute": 4}},
}


def make_env() -> gym.Env:
    return gym.make(TASK, visualization_width=256, visualization_height=256)


def train(dataset: Path, method: str, logdir: Path, **settings: Any) -> tfwm.Agent:
    # The environment's spaces pick `state` out of the file's fields.
    agent = tfwm.Agent(make_env, method, eval_eps=0, holdout=0, **SETTINGS[method] | settings)
    agent.fit(tfwm.load_dataset(dataset), logdir=logdir)
    return agent


def play(agent: tfwm.Agent, seed: int, frames: list[np.ndarray] | None = None) -> float:
    """One episode's score, as the paper has it: the best reward. Films it into `frames`."""
    with make_env() as env:
        observation, _ = env.reset(seed=seed)
        state, best, done = None, 0.0, False
        while not done:
            action, state = agent.predict(observation, state)
            observation, reward, terminated, truncated, _ = env.step(action)
            best, done = max(best, float(reward)), terminated or truncated
            if frames is not None:
                frames.append(env.render())
    return best


def score(agent: tfwm.Agent, episodes: int = 50) -> list[float]:
    """The scores from the paper's test seeds."""
    return [play(agent, 100_000 + episode) for episode in range(episodes)]


def film(agent: tfwm.Agent, path: Path, episodes: int = 3) -> None:
    frames: list[np.ndarray] = []
    for episode in range(episodes):
        play(agent, 100_000 + episode, frames)
    imageio.imwrite(path, frames[::2], duration=50, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--method", choices=SETTINGS, default="diffusion_bc")
    parser.add_argument("--logdir", type=Path, help="by default logdir/pusht-METHOD")
    parser.add_argument("--updates", type=int)
    parser.add_argument("--episodes", type=int, default=50)
    args = parser.parse_args()

    logdir = args.logdir or Path(f"logdir/pusht-{args.method}")
    updates = args.updates or SETTINGS[args.method]["updates"]
    agent = train(args.dataset, args.method, logdir, updates=updates)
    print(f"Score over {args.episodes} episodes: {np.mean(score(agent, args.episodes)):.3f}")
    film(agent, logdir / "pusht.gif")
    print(f"Video: {logdir / 'pusht.gif'}")


if __name__ == "__main__":
    main()
