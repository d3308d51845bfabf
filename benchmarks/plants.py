"""From a plant's CSV log to an ONNX controller, which then runs the true plant.

    python -m benchmarks.plants reactor building --shared ../shared --seeds 1 2 3
    python -m benchmarks.plants reactor --keep agents --set mppi.offset_rate=0

The plants and their reference controllers come from the folder of reference plants and data. With
`--keep`, trained agents are saved and used again, so that settings of the planner can be compared.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tfwm
from benchmarks.settings import add_settings

Figures = dict[str, Any]
LOAD_BEGINS, SETTLED = 100, 100  # Steps: when the load comes, and how many at the end are averaged.


class Exported:
    """A controller `(reading, plant) -> action`. `ahead(plant)` gives the export's other inputs."""

    def __init__(self, path: Path, ahead: Callable[[Any], dict[str, Any]]) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session, self.ahead = onnxruntime.InferenceSession(path, options), ahead
        (size,) = (x.shape[1] for x in self.session.get_inputs() if x.name == "state")
        self.state, self.steps = np.zeros([1, size], np.float32), []

    def __call__(self, reading: np.ndarray, plant: Any) -> np.ndarray:
        inputs = {name: np.float32([x]) for name, x in self.ahead(plant).items()}
        inputs |= {"obs": reading[None], "state": self.state, "is_first": np.array([not plant.k])}
        start = time.process_time()
        outputs = self.session.run(["next_state", "action", "fault", "novelty"], inputs)
        self.state, (action,), (fault,), (novelty,) = outputs
        self.steps.append((time.process_time() - start, fault, novelty))
        return action

    def summary(self) -> Figures:
        """Of the steps since the last one."""
        (seconds, faults, novelty), self.steps = np.array(self.steps).T, []
        return {
            "ms_a_step": 1000 * seconds.mean(),
            "faults": faults.sum(),
            "novel_share": np.mean(novelty > 1),
            "most_novelty": novelty.max(),
        }


class Plant(NamedTuple):
    read_log: Callable[[Path, int], Any]
    planner: dict[str, Any]
    ahead: Callable[[Any], dict[str, Any]]
    score: Callable[[Exported, range], Figures]


def recovery(errors: list[Any]) -> Figures:
    """From errors [scenarios, T, readings]: their mean's peak after the load, and what is left."""
    mean = np.mean(errors, 0)
    peak, left = np.abs(mean[LOAD_BEGINS:]).max(0), np.abs(mean[-SETTLED:].mean(0))
    return {"peak": peak, "share_left": left / peak}


def track_reactor(observation: Any, action: Any, context: Any) -> Any:
    errors = observation[:, :2] - context
    return -((errors[:, 0] / 0.05) ** 2) - errors[:, 1] ** 2


def too_hot(observation: Any, action: Any, context: Any) -> Any:
    return observation[:, 1] - 353.9


def reactor() -> Plant:
    """Like the reference MPC, it has the actuators' true bounds, and no forecast of the feed."""
    module = importlib.import_module("reactor")

    def read_log(path: Path, seed: int) -> Any:
        module.write_log(path, seed=seed)
        columns = {"observation": module.READINGS, "action": module.INPUTS, "time": "Timestamp"}
        ranges = dict(zip(module.INPUTS, zip(module.LOW, module.HIGH, strict=True), strict=True))
        return tfwm.load_dataset(path, **columns, action_bounds=ranges)

    def under_load(controller: Exported, seed: int) -> list[np.ndarray]:
        """The feed gets richer by 0.15 mol/L, and a side reaction adds 0.4 K a minute."""
        plant, errors = module.Reactor(steady=True), []
        reading, _ = plant.reset(seed=seed)
        for step in range(plant.minutes):
            plant.x[:2] += np.array([0.015, 0.4]) * (step >= LOAD_BEGINS)
            reading, *_, info = plant.step(controller(reading, plant))
            errors.append(info["error"])
        return errors

    def score(controller: Exported, seeds: range) -> Figures:
        figures = {}
        for name, shift in (("usual", 0), ("hot_feed", 8)):
            found = module.score(lambda: controller, seeds, feed_shift=shift)
            wanted = ("cost", "move_cost", "minutes_over", "by_seed")
            figures[name] = {key: found[key] for key in wanted} | controller.summary()
        errors = [under_load(controller, seed) for seed in seeds]
        return figures | {"load": recovery(errors) | controller.summary()}

    planner = {"objective": track_reactor, "constraint": too_hot, "context": [1, 350]}
    planner["move_cost"] = module.RATE / 50**2
    return Plant(read_log, planner, lambda plant: {"context": plant.setpoint}, score)


def track_room(observation: Any, action: Any, context: Any) -> Any:
    return -((observation[:, 0] - context[:, 0]) ** 2)


def building() -> Plant:
    module = importlib.import_module("building")

    def read_log(path: Path, seed: int) -> Any:
        make = module.Building
        with mock.patch.object(module, "Building", lambda _, steps: make(seed, steps)):
            module.write_log(path)
        return tfwm.load_dataset(path, **module.COLUMNS)

    def under_load(controller: Exported, seed: int) -> list[np.ndarray]:
        """In steady weather a window opens, and takes 0.1 K a step."""
        plant, errors = module.Building(seed), []
        plant.setpoints[:], plant.weather[:] = 20, [2, 0]
        for step in range(plant.steps):
            plant.x[0] -= 0.1 * (step >= LOAD_BEGINS)
            errors.append(plant.x[:1] - 20)
            plant.step(controller(plant.read(), plant)[0])
        return errors

    def score(controller: Exported, seeds: range) -> Figures:
        cost = module.score(lambda: lambda *inputs: controller(*inputs)[0], seeds)
        figures = {"usual": {"cost": cost} | controller.summary()}
        errors = [under_load(controller, seed) for seed in seeds]
        return figures | {"load": recovery(errors) | controller.summary()}

    def ahead(plant: Any) -> dict[str, Any]:
        return dict(zip(("forecast", "context"), plant.ahead(), strict=True))

    planner = {"objective": track_room, "context": [20], "preview": True, "move_cost": module.MOVE}
    return Plant(read_log, planner, ahead, score)


PLANTS = {"reactor": reactor, "building": building}


def measure(name: str, seed: int, scratch: Path, args: argparse.Namespace) -> Figures:
    plant = PLANTS[name]()
    settings = dict(args.set)
    planner = {key[5:]: settings.pop(key) for key in list(settings) if key.startswith("mppi.")}
    saved, seconds = (args.keep or scratch) / f"{name}-{args.log_seed}-{seed}", {}
    if not saved.exists():
        start, data = time.process_time(), plant.read_log(scratch / "log.csv", args.log_seed)
        agent = tfwm.Agent(data, seed=seed, **settings)
        agent.fit(data, verbose=0)
        agent.save(saved)
        seconds["training"] = time.process_time() - start
    start = time.process_time()
    tfwm.load(saved, mppi=plant.planner | planner).export(scratch / "mpc.onnx", "onnx")
    seconds["export"] = time.process_time() - start
    controller = Exported(scratch / "mpc.onnx", plant.ahead)
    scenarios = range(args.first_scenario, args.first_scenario + 5)
    return {"plant": name, "seed": seed, "cpu_seconds": seconds} | plant.score(
        controller, scenarios
    )


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(x) for key, x in value.items()}
    return value if isinstance(value, str) else np.round(value, 3).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plants", nargs="+", choices=PLANTS)
    parser.add_argument("--shared", type=Path, default=Path(__file__).parents[2] / "shared")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="of the training")
    parser.add_argument("--log_seed", type=int, default=0)
    parser.add_argument("--first_scenario", type=int, default=100, help="the seed of one of five")
    parser.add_argument("--keep", type=Path, help="a folder for the trained agents")
    add_settings(parser)
    args = parser.parse_args()
    sys.path.append(str(args.shared / "plants"))
    for name in args.plants:
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                print(json.dumps(rounded(measure(name, seed, Path(scratch), args))), flush=True)


if __name__ == "__main__":
    main()
