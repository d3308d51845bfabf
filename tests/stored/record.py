"""Trains tiny agents with a release's own code, and records what they answer.

    PYTHONPATH=RELEASE python tests/stored/record.py RELEASE [SAMPLE ...]

RELEASE is a checkout of that release. The samples go to `tests/stored/VERSION`: for each a run
directory, and NAME.npz with the inputs and the answers. Never record a released version again.
The tests ask the same questions through `QUERIES`, so those and the environments must not change.
"""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import tfwm

STORED = Path(__file__).resolve().parent
ROWS, LENGTH, SEEN = 6, 6, 3  # Of the inputs. `imagine` is shown the first SEEN observations.
STEPS, UPDATES = 210, 120


class Cart(gym.Env):
    """Push a cart to the middle of a track that it may leave. It declares no time limit."""

    observation_space = Box(-np.inf, np.inf, (3,), np.float32)
    action_space = Box(-1, 3, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.speed, self.steps = self.np_random.uniform(-1, 1), 0.0, 0
        return self.observe(), self.info()

    def step(self, action):
        self.speed = 0.7 * self.speed + 0.1 * self.force(action)
        self.position, self.steps = self.position + self.speed, self.steps + 1
        ends = bool(abs(self.position) > 1.5), self.steps == 25
        return self.observe(), float(3 - 2 * abs(self.position)), *ends, self.info()

    def force(self, action):
        return float(action[0]) - 1

    def observe(self):
        return np.float32([self.position, 10 * self.speed, 50 + self.steps])

    def info(self):
        return {}


class Geared(Cart):
    """A mixed action, with a mask and a cost in `info`."""

    action_space = Dict(gear=Discrete(3), push=Cart.action_space)

    def force(self, action):
        return super().force(action["push"]) * (1 + int(action["gear"])) / 2

    def info(self):
        mask = np.int8([self.position < 0, 1, self.position >= 0])
        return {"action_mask": mask, "cost": float(abs(self.speed) > 0.1)}


class Switched(Cart):
    """A choice, with its mask in the observation."""

    observation_space = Dict(action_mask=MultiBinary(3), state=Cart.observation_space)
    action_space = Discrete(3)

    def force(self, action):
        return 2.0 * (int(action) - 1)

    def observe(self):
        mask = np.int8([self.position > -0.5, self.steps % 2, self.position < 0.5])
        return {"action_mask": mask, "state": super().observe()}


class Filmed(Cart):
    """Two frames, as Gymnasium's FrameStackObservation gives them."""

    observation_space = Box(0, 255, (2, 16, 16, 1), np.uint8)

    def observe(self):
        places = np.array([self.position - self.speed, self.position])[:, None, None, None]
        bars = abs(np.linspace(-1.5, 1.5, 16)[:, None] - places) < 0.4
        return np.uint8(bars * np.linspace(100, 250, 16)[:, None, None])


class Instrumented(Filmed):
    """Arrays that a rule could read in more than one way."""

    observation_space = Dict(
        frames=Filmed.observation_space,
        grid=Box(0, 1, (16, 16), np.uint8),
        window=Box(-np.inf, np.inf, (30, 20), np.float32),
        state=Cart.observation_space,
    )

    def observe(self):
        frames = super().observe()
        window = np.add.outer(np.arange(30) * self.speed, np.arange(20) * self.position)
        return {
            "frames": frames,
            "grid": np.uint8(frames[1, :, :, 0].T > 0),
            "window": np.float32(np.round(window / 4) + 7),
            "state": Cart.observe(self),
        }


class Sample(NamedTuple):
    task: Any  # A registered task, or the class of an environment.
    queries: str
    presets: tuple[str, ...] = ()
    settings: dict[str, Any] = {}  # noqa: RUF012
    first: str = "0.1.0"  # The first release that records it.
    last: str = "9"


PENDULUM, CART_POLE = "gym_Pendulum-v1", "gym_CartPole-v1"
MODEL = "predict imagine plan"
ENCODER = "../encoder.py:KerasEncoder"
SHORT = {"time_limit": 30}
PIXELS = {"observation.image_size": 16, "network.cnn_depth": 2, "video": False}
ONLINE = {"steps": STEPS, "prefill": 150, "pretrain": 100, "batch_size": 4}
RECIPE = ONLINE | {"batch_length": 12, "rssm": {"deter": 16, "hidden": 6, "stoch": 3}}
LONGER = RECIPE | {"pretrain": 500}  # Until the actions depend on what is seen.
OFFLINE = {"dataset": "continuous", "updates": UPDATES, "batch_size": 16}
SAMPLES = {
    "continuous": Sample(PENDULUM, f"{MODEL} aim evaluate", (), RECIPE | SHORT | {"eval_eps": 1}),
    "discrete": Sample(CART_POLE, f"{MODEL} aim evaluate", (), LONGER),
    "image": Sample(PENDULUM, MODEL, (), LONGER | SHORT | PIXELS | {"observation.inputs": "image"}),
    "frame_stack": Sample(Filmed, f"{MODEL} evaluate", (), RECIPE, last="0.1.0"),
    "arrays": Sample(Instrumented, f"{MODEL} evaluate", (), RECIPE | PIXELS, "0.2.0"),
    "masks_and_costs": Sample(
        Geared, f"{MODEL} evaluate", (), RECIPE | {"cost_limit": 1, "smoothness": 0.1}, "0.2.0"
    ),
    "options": Sample(
        Cart,
        f"{MODEL} evaluate",
        (),
        RECIPE
        | {
            "actor_critic": {"gradient": "both", "critic_head": "symlog"},
            "world_model": {"reward_head": "symlog", "vector_weights": "count"},
            "auto_discount.measure": False,
        },
        "0.2.0",
        "0.2.0",
    ),
    "encoder": Sample(
        Switched,
        f"{MODEL} evaluate",
        (),
        LONGER | {"network.encoder": ENCODER, "network.encoder_args": {"units": 5}},
        "0.2.0",
    ),
    "log": Sample(
        None,
        "imagine aim",
        (),
        {key: RECIPE[key] for key in ("batch_size", "batch_length", "rssm")}
        | {"dataset": "log.csv", "updates": UPDATES}
        | {"dataset_args": {"observation": ["wall", "air"], "action": ["heat"], "time": "time"}},
        "0.2.0",
    ),
    "tdmpc2": Sample(
        PENDULUM,
        "predict",
        ("tdmpc2",),
        ONLINE
        | SHORT
        | {
            "train_every": 3,
            "tdmpc2": {"units": 6, "encoder_units": 6, "latent": 16, "critics": 3, "lr": 3e-3},
            # Few plans, far apart and seldom clipped, so that rounding does not reorder them.
            "mppi": {"samples": 6, "guided": 1, "elites": 2, "iterations": 1, "max_std": 0.5},
            # So that Q outweighs the rewards within a plan.
            **{"tdmpc2.target_rate": 0.3, "tdmpc2.encoder_lr": 3e-3, "mppi.horizon": 2},
            **{"pretrain": 1000, "batch_size": 16, "normalize_reward": "scale"},
        },
    ),
    "idql": Sample(
        PENDULUM, "predict", ("idql",), OFFLINE | {"diffusion.units": 6, "idql.units": 6}
    ),
    "q_chunking": Sample(
        PENDULUM,
        "predict",
        ("q_chunking",),
        OFFLINE | {"flow.units": 6, "q_chunking.units": 6, "offline": {"chunk": 2, "execute": 2}},
        "0.2.0",
    ),
}
COMMON = {"network.units": 6, "precision": "float32", "jit": False, "eval_eps": 0}
WITH_WEIGHT_FILE = ("continuous", "discrete")


def samples_of(version):
    return [name for name, sample in SAMPLES.items() if sample.first <= version <= sample.last]


def queries_of(version, name):
    return [x for x in SAMPLES[name].queries.split() if x != "aim" or version != "0.1.0"]


def source_of(name):
    task = SAMPLES[name].task
    return task() if callable(task) else task


def load(run, **settings):
    if run.name == "encoder":
        settings["network"] = {"encoder": f"{STORED}/encoder.py:KerasEncoder"}
    return tfwm.load(run, **settings)


def flatten(name, value):
    """An array or a dict of them, under keys such as `observations` or `observations/grid`."""
    if not isinstance(value, dict):
        return {name: np.asarray(value)}
    return {k: v for key, x in value.items() for k, v in flatten(f"{name}/{key}", x).items()}


def pick(arrays, name, index):
    """What `flatten` stored under `name`, with each array indexed."""
    if name in arrays:
        return arrays[name][index]
    keys = [key for key in arrays if key.startswith(f"{name}/")]
    return {key.removeprefix(f"{name}/"): arrays[key][index] for key in keys}


def stack(rows, axis=0):
    return {key: np.stack([row[key] for row in rows], axis) for key in rows[0]}


def act(agent, inputs, **options):
    """The actions [ROWS, LENGTH, ...] for the recorded observations."""
    state, steps = None, []
    for time in range(LENGTH):
        if "masks" in inputs:
            options["action_masks"] = inputs["masks"][:, time]
        action, state = agent.predict(
            pick(inputs, "observations", np.s_[:, time]), state, **options
        )
        steps.append(flatten("actions", action))
    return stack(steps, 1)


def imagine(agent, inputs):
    return agent.imagine(
        pick(inputs, "observations", np.s_[:2, :SEEN]),
        pick(inputs, "actions", np.s_[:2, : SEEN - 1]),
        pick(inputs, "actions", np.s_[:2, SEEN - 1 :]),
        seed=3,
    )


def aim(run, inputs):
    """Steers the observation's last entry to a target, and keeps its first below a limit."""
    aims = {
        "objective": lambda seen, action, context: -((seen[:, -1] - context[:, 0]) ** 2),
        "constraint": lambda seen, action, context: seen[:, 0] - context[:, 1],
    }
    # Every key that an aim would change is given, so that a new default does not move the answer.
    search = {"horizon": 8, "iterations": 2, "samples": 24, "guided": 0, "elites": 4}
    search |= {"start_from_guide": False, "max_std": 1, "correlation": 0.9}
    first = inputs["observations"][:, 0]
    context = np.stack([first[::-1, -1], first[:, 0] + 0.5], 1)
    return act(load(run, mppi=aims | search), inputs, context=context)


QUERIES = {
    "predict": lambda agent, run, inputs: act(agent, inputs),
    "imagine": lambda agent, run, inputs: imagine(agent, inputs),
    "plan": lambda agent, run, inputs: act(load(run, behavior="mppi"), inputs),
    "aim": lambda agent, run, inputs: aim(run, inputs),
    "evaluate": lambda agent, run, inputs: agent.evaluate(source_of(run.name), 1)["returns"],
}


def play(name):
    """Observations, actions and any masks [ROWS, LENGTH, ...] from random play."""
    env, renders = source_of(name), name == "image"
    if isinstance(env, str):
        env = gym.make(env.removeprefix("gym_"), render_mode="rgb_array" if renders else None)
    env.action_space.seed(0)
    episodes = []
    for seed in range(ROWS):
        (observation, info), rows = env.reset(seed=100 + seed), []
        for _ in range(LENGTH):
            if renders:
                blocks = env.render()[2:-2, 2:-2].reshape(16, 31, 16, 31, 3)
                # A small pendulum hardly changes the image, so each row has its own tint.
                tint = np.random.default_rng(seed).uniform(0.2, 1, 3) if seed else 1
                observation = {"image": np.uint8(tint * blocks.mean((1, 3)))}
            action = env.action_space.sample()
            masks = {"masks": info["action_mask"]} if "action_mask" in info else {}
            rows.append(flatten("observations", observation) | flatten("actions", action) | masks)
            observation, *_, info = env.step(action)
        episodes.append(stack(rows))
    return stack(episodes)


def write_log(path):
    """A short log of a linear heater, with no rewards. Returns inputs like those of `play`."""
    rng, wall, air, rows = np.random.default_rng(0), 30.0, 25.0, []
    for time, heat in enumerate(np.repeat(rng.uniform(0, 100, 30), 10)):
        rows.append([time, wall + rng.normal(0, 0.02), air + rng.normal(0, 0.02), heat])
        wall, air = wall + 0.02 * heat - 0.1 * (wall - 20), air + 0.1 * (wall + 20 - 2 * air)
    np.savetxt(path, rows, ["%d", *["%.3f"] * 3], ",", header="time,wall,air,heat", comments="")
    windows = np.float32(rows).reshape(ROWS, -1, 4)[:, 7 : 7 + LENGTH]
    return {"observations": windows[..., 1:3], "actions": windows[..., 3:]}


def tidy(run):
    """Keeps the last checkpoint and the best, and takes this machine's folder out of them."""
    old = sorted(run.glob("checkpoints/step-*"))[:-1]
    for path in [*old, *run.glob("events.*"), *run.glob(".*")]:
        path.unlink()
    for path in run.glob("checkpoints/*"):
        arrays = dict(np.load(path))
        if str(STORED) in (header := str(arrays["header"])):
            np.savez(path, **arrays | {"header": header.replace(str(STORED), "/project")})


def record(name):
    sample, run = SAMPLES[name], Path(name)
    if run.exists():
        sys.exit(f"{run.resolve()} is recorded already.")
    inputs = write_log("log.csv") if name == "log" else play(name)
    source = None if "dataset" in sample.settings else source_of(name)
    agent = tfwm.Agent(source, sample.presets, **COMMON | sample.settings)
    agent.fit(source, logdir=run, verbose=0)
    if name in WITH_WEIGHT_FILE:
        agent.save_weights(f"{name}.weights.h5")
    tidy(run)
    answers = {}
    for query in queries_of(tfwm.__version__, name):
        answers |= flatten(query, QUERIES[query](agent, run, inputs))
    np.savez_compressed(f"{name}.npz", **inputs, **answers)
    for key, answer in answers.items():
        print(f"{name} {key}: {len(np.unique(answer))} values, std {answer.std():.3g}", flush=True)


def main(release, *names):
    assert Path(tfwm.__file__).is_relative_to(Path(release).resolve()), tfwm.__file__
    folder = STORED / tfwm.__version__
    folder.mkdir(exist_ok=True)
    os.chdir(folder)  # So that the runs name their datasets and code by relative paths.
    for name in names or samples_of(tfwm.__version__):
        record(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
