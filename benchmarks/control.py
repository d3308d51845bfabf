"""The figures of docs/planning.md and docs/deployment.md on controlling a plant.

    python -m benchmarks.control calm limit budget pendulum oven onnx --seeds 0 1 2

calm      an exported controller's jitter at rest on Stage, and its recovery from a NaN reading
limit     a speed limit that is given to a trained Stage agent
budget    learning Stage within a cost_limit of one step an episode above that speed
pendulum  two objectives for one model of Pendulum, which never saw a reward
oven      an objective for a model that is learned from a CSV log of Oven
onnx      every method in ONNX Runtime, in a process without TensorFlow, and the time of a step

Agents are kept under --logdir, so `--mppi '{"horizon": 8}'` tries another planner on the same ones.
"""

import argparse
import csv
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tfwm  # isort: skip
import tensorflow as tf

from benchmarks.problems import Oven, Stage
from benchmarks.solve import train_agent

SPEED_LIMIT, SPEEDING = 0.4, 0.44
REST = slice(35, None)  # Of Stage's 50 steps.
GLITCH = 5  # The step whose reading is NaN, while the mass is moving.
SPEEDS = (5.0, -5.0, 6.5, -6.5)  # Radians a second, for 100 steps each.
LOG_ROWS = 10_000
Act = Callable[[Any, Any, int], tuple[Any, Any]]  # (observation, state, step) -> (action, state)


class Step(NamedTuple):
    action: Any
    observation: Any  # That the action led to.
    reward: float
    info: dict[str, Any]


@dataclasses.dataclass
class Trial:
    seed: int
    args: argparse.Namespace

    def trained(self, name: str, train: Callable[["Trial"], tfwm.Agent]) -> Path:
        path = self.args.logdir / f"{name}-{self.seed}"
        if not path.exists():
            train(self).save(path)
        return path

    def planner(self, path: Path, **functions: Any) -> tfwm.Agent:
        return tfwm.load(path, mppi=functions | self.args.mppi)

    def play(self, env: gym.Env, act: Act, episodes: int = 0) -> list[list[Step]]:
        """Each training seed has its own episodes, so tuning on one leaves the others unseen."""
        seeds = range(1000 * self.seed, 1000 * self.seed + (episodes or self.args.episodes))
        return [list(episode(env, act, seed)) for seed in seeds]

    def score(self, env: Any, episodes: list[list[Step]]) -> float:
        """0 is random play and 1 the reference controller, on the same episodes."""
        env.action_space.seed(self.seed)
        random, reference = (
            mean_return(self.play(env, lambda *_, rule=rule: (rule(), None), len(episodes)))
            for rule in (env.action_space.sample, env.reference)
        )
        return (mean_return(episodes) - random) / (reference - random)


def episode(env: gym.Env, act: Act, seed: int) -> Iterator[Step]:
    (observation, _), state, step, ended = env.reset(seed=seed), None, 0, False
    while not ended:
        action, state = act(observation, state, step)
        observation, reward, terminated, truncated, info = env.step(action)
        step, ended = step + 1, terminated or truncated
        yield Step(action, observation, float(reward), info)


def mean_return(episodes: list[list[Step]]) -> float:
    return float(np.mean([sum(step.reward for step in steps) for steps in episodes]))


def success(episodes: list[list[Step]]) -> float:
    return float(np.mean([steps[-1].info["is_success"] for steps in episodes]))


def acting(agent: tfwm.Agent) -> Act:
    return lambda observation, state, step: agent.predict(observation, state)


def train_stage(trial: Trial) -> tfwm.Agent:
    return train_agent(Stage, trial.seed, smoothness=trial.args.smoothness)


def calm(trial: Trial) -> dict[str, Any]:
    path, env = trial.trained("stage", train_stage), Stage()
    with tempfile.TemporaryDirectory() as folder:
        tfwm.load(path).export(folder)
        model = tf.saved_model.load(folder)
    serve, flagged, finite = model.signatures["serving_default"], set(), []
    blank = tf.zeros([1, serve.structured_outputs["state"].shape[1]])

    def exported(observation: Any, state: Any, step: int) -> tuple[Any, Any]:
        inputs = {f"obs_{key}": np.float32([value]) for key, value in observation.items()}
        out = serve(**inputs, state=blank if state is None else state, is_first=[not step])
        flagged.update([step] if out["fault"][0] else [])
        finite.append(np.isfinite(out["action"]).all() and np.isfinite(out["state"]).all())
        return out["action"][0].numpy(), out["state"]

    def glitching(observation: Any, state: Any, step: int) -> tuple[Any, Any]:
        lost = {"observation": np.full(4, np.nan)} if step == GLITCH else {}
        return exported(observation | lost, state, step)

    figures: dict[str, Any] = {}
    for name, act in (("export", exported), ("nan", glitching)):
        episodes = trial.play(env, act)
        forces = [np.array([step.action for step in steps[REST]]) for steps in episodes]
        changes = np.concatenate([np.abs(np.diff(x, axis=0)) for x in forces if len(x)])
        figures[f"{name}_newtons_a_step"] = changes.mean()
        figures[f"{name}_return"] = mean_return(episodes)
        figures[f"{name}_success"] = success(episodes)
    return figures | {"flagged_steps": sorted(flagged), "finite": all(finite)}


def over_the_limit(observation: Any, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    return tf.norm(observation["observation"][:, 2:], axis=-1) - SPEED_LIMIT


def limit(trial: Trial) -> dict[str, Any]:
    path, env = trial.trained("stage", train_stage), Stage()
    agents = {"free": tfwm.load(path), "limited": trial.planner(path, constraint=over_the_limit)}
    figures = {}
    for name, agent in agents.items():
        episodes = trial.play(env, acting(agent))
        velocity = [step.observation["observation"][2:] for steps in episodes for step in steps]
        figures[f"{name}_fast_steps"] = np.sum(np.linalg.norm(velocity, axis=-1) > SPEEDING)
        figures[f"{name}_success"] = success(episodes)
        figures[f"{name}_score"] = trial.score(env, episodes)
    return figures | {"cut": 1 - figures["limited_fast_steps"] / figures["free_fast_steps"]}


def budget(trial: Trial) -> dict[str, Any]:
    path = trial.trained("budget", lambda trial: train_agent(Stage, trial.seed, cost_limit=1))
    episodes = trial.play(Stage(), acting(tfwm.load(path)), episodes=200)
    cost = np.mean([sum(step.info["cost"] for step in steps) for steps in episodes])
    return {"cost": cost, "score": trial.score(Stage(), episodes)}


def train_pendulum(trial: Trial) -> tfwm.Agent:
    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 0.0)
    agent = tfwm.Agent(env, ["plan2explore"], seed=trial.seed, eval_eps=0)
    agent.fit(env, steps=5000, verbose=0)
    return agent


def upright(observation: tf.Tensor, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    cos, sin, speed = tf.unstack(observation, axis=-1)
    return -(tf.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * action[:, 0] ** 2)


def spinning(observation: tf.Tensor, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    return -tf.square(observation[:, 2] - context[:, 0])


def pendulum(trial: Trial) -> dict[str, Any]:
    path = trial.trained("pendulum", train_pendulum)
    held = trial.play(gym.make("Pendulum-v1"), acting(trial.planner(path, objective=upright)))
    agent = trial.planner(path, objective=spinning)

    def follow(observation: Any, state: Any, step: int) -> tuple[Any, Any]:
        return agent.predict(observation, state, context=[SPEEDS[step // 100]])

    episodes = trial.play(gym.make("Pendulum-v1", max_episode_steps=100 * len(SPEEDS)), follow, 2)
    speeds = np.array([[step.observation[2] for step in steps] for steps in episodes])
    # Gravity makes the speed swing within a turn, and reversing takes a while.
    reached = speeds.reshape(len(episodes), len(SPEEDS), 100)[..., 60:].mean((0, 2))
    return {"upright_return": mean_return(held), "asked": SPEEDS, "reached": reached}


def train_oven(trial: Trial) -> tfwm.Agent:
    env, rng = Oven(), np.random.default_rng(trial.seed)
    log = trial.args.logdir / f"oven-{trial.seed}.csv"
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["batch", "air", "target", "pressure", "power"])
        for row in range(LOG_ROWS):
            if row % env.length == 0:
                reading, _ = env.reset(seed=int(rng.integers(2**31)))
            power = np.clip(1000 + 15 * (reading[1] - reading[0]) + rng.normal(0, 300), 0, 2000)
            writer.writerow([row // env.length, *reading, power])
            reading = env.step(np.float32([power]))[0]
    columns = {"observation": ["air", "target", "pressure"], "action": ["power"]}
    data = tfwm.load_dataset(log, **columns, episode="batch")
    agent = tfwm.Agent(data, seed=trial.seed)
    agent.fit(data, updates=2000, verbose=0)
    return agent


def on_target(observation: tf.Tensor, action: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    return -tf.abs(observation[:, 0] - observation[:, 1])


def oven(trial: Trial) -> dict[str, Any]:
    env = Oven()
    agent = trial.planner(trial.trained("oven", train_oven), objective=on_target)
    return {"score": trial.score(env, trial.play(env, acting(agent)))}


def onnx(trial: Trial) -> dict[str, Any]:
    """Stage's trained agent, and each other method at its default size with untrained weights."""
    env, figures = Stage(), {}
    stage = trial.trained("stage", train_stage)
    makers: dict[str, Callable[[], tfwm.Agent]] = {
        "default": lambda: tfwm.load(stage, precision="float32"),
    }
    for presets in map(str.split, trial.args.methods):
        makers[presets[0]] = lambda presets=presets: untrained(env, presets, trial.seed)
    for name, make in makers.items():
        agent, steps = make(), []

        def recording(observation: Any, state: Any, step: int, agent: Any = agent) -> Any:
            action, after = agent.predict(observation, state)
            inputs = {f"obs_{key}": np.float32(value) for key, value in observation.items()}
            inputs |= {"state": 0 * after if state is None else state, "is_first": not step}
            steps.append(inputs | {"action": action})  # noqa: B023
            return action, after

        trial.play(env, recording, episodes=1)
        with tempfile.TemporaryDirectory() as folder:
            model, record = Path(folder, "policy.onnx"), Path(folder, "steps.npz")
            agent.export(model, "onnx")
            np.savez(record, **{key: [step[key] for step in steps] for key in steps[0]})
            script = Path(__file__).with_name("onnx_replay.py")
            output = subprocess.check_output([trial.args.python, script, model, record])
        figures |= {f"{name}_{key}": value for key, value in json.loads(output).items()}
    return figures


def untrained(env: gym.Env, presets: list[str], seed: int) -> tfwm.Agent:
    """Its weights are shaken, since heads that start at zero would hide mistakes."""
    agent, rng = tfwm.Agent(env, presets, seed=seed, precision="float32"), np.random.default_rng(0)
    weights = agent.get_weights()
    agent.set_weights([x + rng.normal(0, 0.02, x.shape) if x.ndim > 1 else x for x in weights])
    return agent


MEASURES = {f.__name__: f for f in (calm, limit, budget, pendulum, oven, onnx)}
METHODS = [
    *("mppi", "dreamer_v1", "dreamer_v2", "dreamer_v3 size1m", "r2dreamer size1m"),
    *("tdmpc2 size1m laptop", "diffusion_bc", "idql", "ibc", "flow_bc", "q_chunking"),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--logdir", type=Path, default=Path("logdir/control"))
    parser.add_argument("--mppi", type=json.loads, default={})
    parser.add_argument("--smoothness", type=float, default=0, help="with a --logdir of its own")
    parser.add_argument("--methods", nargs="*", default=METHODS, help="presets to try in ONNX")
    parser.add_argument("--python", default=sys.executable, help="one that has ONNX Runtime")
    args = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for name in args.measures:
        for seed in args.seeds:
            print(f"{name}, seed {seed}")
            for key, value in MEASURES[name](Trial(seed, args)).items():
                print(f"  {key}:", *(f"{x:.4g}" for x in np.ravel(value)), flush=True)


if __name__ == "__main__":
    main()
