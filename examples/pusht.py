"""Clones human demonstrations of Push-T, scores the policy and films it.

    pip install ".[datasets,pusht]"
    python examples/pusht.py pusht_cchi_v7_replay.zarr

The file is Diffusion Policy's, with 206 demonstrations. The policy sees the pusher and the T's
corners, which unlike the T's angle do not jump as it turns.
"""

import argparse
import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import zarr

import tfwm

TASK = "gym_pusht:gym_pusht/PushT-v0"
TEST_SEEDS = range(100_000, 100_050)
CORNERS = np.array([-60, 60, 15 + 120j, -15 + 120j])  # As x + iy, in the T's own frame.
CHUNKS = {"history": 2, "chunk": 12, "execute": 8, "relative": True, "observation_noise": 0.04}
SETTINGS: dict[str, dict[str, Any]] = {
    "diffusion_bc": {"updates": 15_000, "offline": CHUNKS, "diffusion": {"dropout": 0.2}},
    "flow_bc": {"updates": 40_000, "offline": CHUNKS, "flow": {"dropout": 0.2}},
    "ibc": {
        "updates": 15_000,
        "offline": {"history": 2, "chunk": 8, "execute": 8, "observation_noise": 0.05},
    },
}


def keypoints(state: np.ndarray) -> np.ndarray:
    """The pusher's x and y, and the T's x, y and angle, [..., 5], to five points [..., 10]."""
    corners = state[..., 2:3] + 1j * state[..., 3:4] + np.exp(1j * state[..., 4:]) * CORNERS
    return np.concatenate([state[..., :2], corners.real, corners.imag], -1, dtype=np.float32)


def demonstrations(path: Path) -> tfwm.Dataset:
    file = zarr.open_group(path, mode="r")
    state, action = np.asarray(file["data/state"]), np.asarray(file["data/action"])
    ends = np.isin(np.arange(1, len(state) + 1), file["meta/episode_ends"])
    space = gym.spaces.Box(0, 512, (2,), np.float32)
    return tfwm.Dataset.from_arrays(keypoints(state), action, timeouts=ends, action_space=space)


def train(dataset: Path, method: str, logdir: Path, **settings: Any) -> tfwm.Agent:
    data = demonstrations(dataset)
    agent = tfwm.Agent(data, method, holdout=0, **SETTINGS[method] | settings)
    agent.fit(data, logdir=logdir)
    return agent


def start_state(seed: int) -> list[float]:
    """As Diffusion Policy draws it. gym-pusht's own `seed` gives another."""
    rng = np.random.RandomState(seed)
    places = [rng.randint(*bounds) for bounds in [(50, 450)] * 2 + [(100, 400)] * 2]
    return [*places, rng.randn() * 2 * np.pi - np.pi]


def score(
    agent: tfwm.Agent,
    seeds: Sequence[int] = TEST_SEEDS,
    *,
    latency: int = 0,
    frames: list[Any] | None = None,
) -> list[float]:
    """Each episode's best reward, as the paper has it. They run side by side.

    Args:
        latency: How many steps old the observations are that the policy gets.
        frames: Receives a film of the first episode.
    """
    envs = [gym.make(TASK, visualization_width=256, visualization_height=256) for _ in seeds]
    starts = [{"reset_to_state": start_state(seed)} for seed in seeds]
    states = np.array([env.reset(options=x)[0] for env, x in zip(envs, starts, strict=True)])
    seen: collections.deque[np.ndarray] = collections.deque(maxlen=latency + 1)
    best, running, memory = np.zeros(len(envs)), np.ones(len(envs), bool), None
    while running.any():
        seen.append(keypoints(states))
        actions, memory = agent.predict(seen[0], memory)
        for index in np.flatnonzero(running):
            states[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            best[index] = max(best[index], float(reward))
            running[index] = not (terminated or truncated)
        if frames is not None and running[0]:
            frames.append(envs[0].render())
    for env in envs:
        env.close()
    return best.tolist()


def film(agent: tfwm.Agent, path: Path, latency: int, episodes: int = 3) -> None:
    frames: list[Any] = []
    for seed in TEST_SEEDS[:episodes]:
        score(agent, [seed], latency=latency, frames=frames)
    imageio.imwrite(path, frames[::2], duration=50, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--method", choices=SETTINGS, default="diffusion_bc")
    parser.add_argument("--logdir", type=Path, help="by default logdir/pusht-METHOD")
    parser.add_argument("--updates", type=int)
    parser.add_argument("--latency", type=int, default=0, help="in steps, to train and score with")
    parser.add_argument("--episodes", type=int, default=len(TEST_SEEDS))
    args = parser.parse_args()

    logdir, own = args.logdir or Path(f"logdir/pusht-{args.method}"), SETTINGS[args.method]
    offline = own["offline"] | {"latency": args.latency}
    updates = args.updates or own["updates"]
    agent = train(args.dataset, args.method, logdir, updates=updates, offline=offline)
    seeds = range(TEST_SEEDS.start, TEST_SEEDS.start + args.episodes)
    scores = score(agent, seeds, latency=args.latency)
    print(f"Score over {args.episodes} episodes: {np.mean(scores):.3f}")
    film(agent, logdir / "pusht.gif", args.latency)
    print(f"Video: {logdir / 'pusht.gif'}")


if __name__ == "__main__":
    main()
