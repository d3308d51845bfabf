"""How well the world model predicts fixed data, beside a linear model fitted to the same rows.

    python -m benchmarks.prediction tanks tclab reactor building --shared ../shared --seeds 1 2 3
    python -m benchmarks.prediction walker quadruped dog recall --seeds 1 --set updates=3000

It learns through `tfwm.Agent` alone, so that a checkout of an earlier release on PYTHONPATH gives
that release's figures. The logs come from the folder of reference plants and data.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tfwm
from benchmarks.settings import add_settings

CONTEXT, WINDOWS, FUTURES = 10, 256, 64
Episode = tuple[np.ndarray, np.ndarray]  # Readings [T, D], and the actions [T, A] taken at them.


class Problem(NamedTuple):
    """`data` is what the agent gets, and `training` the same rows for the linear model."""

    data: Any
    training: list[Episode]
    test: list[Episode]
    horizon: int = 30
    context: int = CONTEXT
    probe: Callable[[Any], dict[str, Any]] | None = None


def dataset_of(episodes: list[Episode], rewards: np.ndarray | None = None) -> Any:
    ends = np.concatenate([np.arange(len(x)) == len(x) - 1 for x, _ in episodes])
    readings, actions = (np.concatenate(part, dtype="f") for part in zip(*episodes, strict=True))
    return tfwm.Dataset.from_arrays(readings, actions, rewards, timeouts=ends)


def tanks(shared: Path, args: argparse.Namespace) -> Problem:
    path = shared / "data" / "cascaded_tanks" / "dataBenchmark.csv"
    u, u_test, y, y_test = np.genfromtxt(path, delimiter=",", skip_header=1).T[:4, :, None]
    data = tfwm.load_dataset(path, observation="yEst", action="uEst")
    return Problem(data, [(y[:904], u[:904])], [(y_test, u_test)], len(y_test) - 50, 50)


def tclab(shared: Path, args: argparse.Namespace) -> Problem:
    """As `tfwm eval` has it: the last 120 rows choose the weights, and are then the test."""
    table = np.genfromtxt(shared / "data" / "tclab" / "data.csv", delimiter=",", skip_header=1)
    whole, training, test = ([(x[:, 3:5], x[:, 1:3])] for x in (table, *np.split(table, [-120])))
    return Problem(dataset_of(whole), training, test)


def tclab_unseen(shared: Path, args: argparse.Namespace) -> Problem:
    """The agent never gets those rows, and holds out 120 more, which the linear model has."""
    problem = tclab(shared, args)
    return problem._replace(data=dataset_of(problem.training))


def reactor(shared: Path, args: argparse.Namespace) -> Problem:
    plant, probe = (importlib.import_module(name) for name in ("reactor", "reactor_probe"))

    def log(seed: int, minutes: int) -> tuple[Path, list[Episode]]:
        plant.write_log(path := Path(args.scratch, f"reactor{seed}.csv"), minutes, seed=seed)
        stamps = np.loadtxt(path, "datetime64[m]", delimiter=",", skiprows=1, usecols=0)
        table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(1, 2, 3, 6, 7))
        gaps = np.flatnonzero(np.diff(stamps).astype(int) > 1) + 1
        return path, [(part[:, :3], part[:, 3:]) for part in np.split(table, gaps)]

    def step_tests(agent: Any) -> dict[str, Any]:
        starts = (probe.start(200 + args.data_seed + i) for i in range(16))
        seen, done, plans, ends = map(np.array, zip(*starts, strict=True))
        mean, std, novelty = forecast(agent, *(np.repeat(x, 5, 0) for x in (seen, done)), plans)
        responses = [
            (x[:, 1:] - x[:, :1]).mean(0) for x in (mean[:, -1, :2].reshape(16, 5, 2), ends)
        ]
        figures = {"step_response": responses[0], "true_step_response": responses[1]}
        full = np.dstack([plans[:, 0, :, 0], np.full(plans.shape[::2], 100.0)[:, :20]])
        cases = {"celsius": (seen - [0, 273.15, 273.15], plans[:, 0]), "full_coolant": (seen, full)}
        for name, (readings, plan) in cases.items():
            _, wider, novelty = forecast(agent, readings, done, plan)
            figures[f"{name}_spread_ratio"] = wider[:, :, 1].mean() / std[::5, :, 1].mean()
            figures[f"{name}_least_novelty"] = novelty.min()
        return figures

    path, training = log(args.data_seed, 10080)
    columns = {"observation": plant.READINGS, "action": plant.INPUTS, "time": "Timestamp"}
    test = log(args.data_seed + 1, 5040)[1]
    return Problem(tfwm.load_dataset(path, **columns), training, test, probe=step_tests)


def reactor_known_feed(shared: Path, args: argparse.Namespace) -> Problem:
    """The feed's temperature is an input, so what is left of the error is the model's own."""
    problem = reactor(shared, args)
    training, test = ([(x[:, :2], np.c_[u, x[:, 2]]) for x, u in part] for part in problem[1:3])
    return Problem(dataset_of(training), training, test)


def building(shared: Path, args: argparse.Namespace) -> Problem:
    plant = importlib.import_module("building")

    def log(seed: int) -> list[Episode]:
        room, controller, rows = plant.Building(seed, 2688), plant.PI(), []
        for _ in range(room.steps):
            reading = room.read()
            power = np.clip(controller(reading, room), 0, plant.MOST)
            rows.append([*reading, *room.weather[room.k], power])
            room.step(power)
        return [tuple(np.split(np.array(rows), [3], 1))]

    training = log(args.data_seed)
    return Problem(dataset_of(training), training, log(args.data_seed + 1))


def robot(domain: str, task: str) -> Callable[[Path, argparse.Namespace], Problem]:
    """Correlated random actions of varying size, each held for two frames."""

    def episodes(seed: int) -> Iterator[Episode]:
        from dm_control import suite

        env, rng = suite.load(domain, task, {"random": seed}), np.random.default_rng(seed)
        spec = env.action_spec()
        for _ in range(48):
            step, noise, rows = env.reset(), np.zeros(spec.shape), []
            memory, size = rng.choice([0, 0.5, 0.8, 0.9]), rng.uniform(0.4, 1)
            for _ in range(250):
                noise = memory * noise + np.sqrt(1 - memory**2) * rng.normal(size=spec.shape)
                action = np.clip(size * noise, -1, 1)
                rows.append((np.hstack([np.ravel(x) for x in step.observation.values()]), action))
                for _ in range(2):
                    step = env.step(spec.minimum + (action + 1) / 2 * (spec.maximum - spec.minimum))
            yield tuple(map(np.array, zip(*rows, strict=True)))

    def problem(shared: Path, args: argparse.Namespace) -> Problem:
        path = Path(args.scratch, f"{domain}{args.data_seed}.npz")
        if not path.exists():
            np.savez(path, *map(np.array, zip(*episodes(args.data_seed), strict=True)))
        played = list(zip(*np.load(path).values(), strict=True))
        return Problem(dataset_of(played[:-8]), played[:-8], played[-8:], horizon=5)

    return problem


def recall(shared: Path, args: argparse.Namespace) -> Problem:
    """A label shows at the first step, and decides the reward 45 steps later."""
    env = importlib.import_module("harder_problems").Recall()
    env.reset(seed=args.data_seed)
    env.action_space.seed(args.data_seed)

    def play(count: int) -> list[np.ndarray]:
        rows = []
        for _ in range(count):
            reading, ended = env.reset()[0], False
            while not ended:
                following, reward, *ends, _ = env.step(action := env.action_space.sample())
                rows.append((reading, action, reward, *ends, following))
                reading, ended = following, any(ends)
        return [np.array(column) for column in zip(*rows, strict=True)]

    def right_sign(agent: Any) -> dict[str, Any]:
        readings, actions, rewards = (x.reshape(200, 46, *x.shape[1:]) for x in play(200)[:3])
        predicted = agent.imagine(readings, actions[:, :-1], actions[:, -1:])["rewards"][:, 0]
        return {"right_sign": np.mean(np.sign(predicted) == rewards[:, -1])}

    data = tfwm.Dataset.from_arrays(*play(env.steps // 46), action_space=env.action_space)
    return Problem(data, [], [], probe=right_sign)


LOGS = tanks, tclab, tclab_unseen, reactor, reactor_known_feed, building
PROBLEMS = {x.__name__: x for x in (*LOGS, recall)}
PROBLEMS |= {x: robot(x, "stand" if x == "dog" else "walk") for x in ("walker", "quadruped", "dog")}


def windows(episodes: list[Episode], length: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    starts = [(x, u, t) for x, u in episodes for t in range(len(x) - length + 1)]
    chosen = [starts[i] for i in np.unique(np.linspace(0, len(starts) - 1, most).astype(int))]
    return tuple(np.array([start[i][start[2] :][:length] for start in chosen]) for i in (0, 1))


def linear_forecast(problem: Problem, readings: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """By a ridge ARX model, of as high an order up to 10 as has ten examples for each weight."""
    x, u = windows(problem.training, CONTEXT + 1, 10**5)
    order = int(np.clip(len(x) // (10 * (x.shape[2] + u.shape[2])), 1, CONTEXT))

    def recent(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.hstack([part[:, -order:].reshape(len(x), -1) for part in (x, u)])

    inputs, changes = recent(x[:, :-1], u[:, :-1]), x[:, -1] - x[:, -2]
    mean, std = inputs.mean(0), inputs.std(0) + 1e-9
    inputs = (inputs - mean) / std
    gram = inputs.T @ inputs + 1e-6 * len(x) * np.eye(len(mean))
    weights = np.linalg.solve(gram, inputs.T @ (changes - changes.mean(0)))
    for step in range(problem.context, actions.shape[1]):
        change = (recent(readings, actions[:, :step]) - mean) / std @ weights + changes.mean(0)
        readings = np.concatenate([readings, (readings[:, -1] + change)[:, None]], 1)
    return readings[:, problem.context :]


def forecast(agent: Any, seen: np.ndarray, done: np.ndarray, plans: np.ndarray) -> list[np.ndarray]:
    """The mean and the std [N, H, D] of several futures, and their novelty [N, H] or NaN."""
    plans = plans.reshape(len(seen), *plans.shape[-2:])
    futures = FUTURES if seen.shape[-1] < 10 else FUTURES // 4
    # Rows have noise of their own, so this needs no `samples`, which earlier releases lack.
    result = agent.imagine(*(np.repeat(np.float32(x), futures, 0) for x in (seen, done, plans)))
    draws = result["observations"].reshape(len(seen), futures, plans.shape[1], -1)
    novelty = result.get("novelty", np.full(len(seen) * futures, np.nan))
    return [draws.mean(1), draws.std(1, ddof=1), novelty.reshape(len(seen), futures, -1).mean(1)]


def score(agent: Any, problem: Problem) -> dict[str, Any]:
    """Errors are root mean squares by reading; with many, their mean as shares of each std."""
    context = problem.context
    readings, actions = windows(problem.test, context + problem.horizon, WINDOWS)
    seen, truth = readings[:, :context], readings[:, context:]
    mean, std, novelty = forecast(
        agent, seen, actions[:, : context - 1], actions[:, context - 1 : -1]
    )
    steps, figures = np.s_[:] if len(readings) == 1 else np.s_[-1:], {}  # A free run, or its end.
    for name, predicted in {
        "model": mean,
        "linear": linear_forecast(problem, seen, actions),
    }.items():
        errors = np.sqrt(np.square(predicted - truth)[:, steps].mean((0, 1)))
        varies = (spread := readings.std((0, 1))) > 1e-6
        figures[name] = errors if len(errors) < 10 else np.mean(errors[varies] / spread[varies])
    inside = np.abs(mean - truth) <= 1.645 * std
    figures["coverage"] = [inside[:, 0].mean(), inside[:, steps].mean()]
    return figures | {"share_not_novel": np.mean(novelty[:, 0] < 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--data_seed", type=int, default=0, help="of the simulated data")
    parser.add_argument("--scratch", default=tempfile.gettempdir(), help="keeps simulated data")
    parser.add_argument("--configs", nargs="*", default=[])
    add_settings(parser)
    args = parser.parse_args()
    sys.path += [str(args.shared), str(args.shared / "plants")]
    settings = dict(args.set)
    for name in args.problems:
        problem = PROBLEMS[name](args.shared, args)
        for seed in args.seeds:
            began, agent = (
                time.process_time(),
                tfwm.Agent(problem.data, args.configs, seed=seed, **settings),
            )
            history = agent.fit(problem.data, verbose=0).history
            figures = {
                "updates": history["updates"][-1],
                "cpu_seconds": time.process_time() - began,
            }
            figures |= score(agent, problem) if problem.test else {}
            figures |= problem.probe(agent) if problem.probe else {}
            short = np.vectorize(lambda x: float(f"{x:.4g}"))
            figures = {key: short(value).tolist() for key, value in figures.items()}
            print(
                json.dumps(
                    {"problem": name, "seed": seed, "configs": args.configs, **settings, **figures}
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
