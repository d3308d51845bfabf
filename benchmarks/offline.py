"""The figures of docs/offline.md, each by name.

    python -m benchmarks.offline two_valued particle maze
    python -m benchmarks.offline pendulum pendulum_idql fine_tuning pusht --data DIR

DIR holds stable_baselines/expert_pendulum.npz, d3rlpy/pendulum_random.h5,
d3rlpy/pendulum_replay.h5 and pusht/pusht.zarr. Times are CPU time, compilation included. Scores
are those of the last update: no checkpoint is picked.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tfwm
from benchmarks import maze, particle, two_valued
from examples import pusht
from tfwm.datasets.dataset import split

PENDULUM = "gym_Pendulum-v1"
PARTICLE = f"{particle.__file__}:Particle"
PARTICLE_UPDATES = {"derivative_free": 8000, "autoregressive": 8000, "langevin": 6000}
MAZE = f"{maze.__file__}:Maze"
LATENCY = 3


class Benchmarks:
    def __init__(self, data: Path, logdir: Path, seed: int) -> None:
        self.data, self.logdir, self.seed = data, logdir, seed

    def two_valued(self) -> None:
        for name in [*two_valued.POLICIES, "regression"]:
            with timed(f"two_valued {name}"):
                if name in two_valued.POLICIES:
                    score = two_valued.fit_policy(name, self.seed)
                else:
                    score = two_valued.fit_regression(self.seed)
            print(f"near a true value {score.near:.1%}, on the rarer branch {score.rarer:.1%}")

    def pendulum(self) -> None:
        file = "stable_baselines/expert_pendulum.npz"
        self._pendulum("diffusion_bc", file, updates=4000)
        self._pendulum("ibc", file, updates=4000, ibc={"optimizer": "derivative_free"})

    def pendulum_idql(self) -> None:
        """With every default. The critics need those updates to fit the replay's rare states."""
        for file in ("d3rlpy/pendulum_random.h5", "d3rlpy/pendulum_replay.h5"):
            self._pendulum("idql", file)

    def pendulum_q_chunking(self) -> None:
        """Random torques average out over a long chunk, so these are short."""
        own = {"offline": {"chunk": 2, "execute": 2}, "q_chunking": {"samples": 128}}
        self._pendulum("q_chunking", "d3rlpy/pendulum_random.h5", updates=7000, **own)

    def maze(self, updates: int = 10_000, steps: int = 10_000) -> None:
        """The share of episodes that arrive, before and after the same fine-tuning."""
        data = tfwm.Dataset.from_arrays(**maze.mixed_data())
        settings = {"discount": 0.99, "offline": {"reward_shift": -1}, "batch_size": 128}
        for method in ("q_chunking", "idql"):
            name = f"maze-{method}"
            agent = self._train(name, method, MAZE, data, updates=updates, online=True, **settings)
            report(agent.evaluate(episodes=50)["returns"])
            with timed("fine-tuned"):
                agent.fit(
                    [data, MAZE], updates=0, steps=steps, verbose=0, logdir=self.logdir / name
                )
            report(agent.evaluate(episodes=50)["returns"])

    def fine_tuning(self) -> None:
        """Five random episodes are a weak start. The control spends as many updates on them."""
        data = tfwm.load_dataset(self.data / "d3rlpy/pendulum_random.h5")
        few, steps = split(data, 5 / data.episodes, seed=0)[1], 3000
        agent = self._train("weak", "idql", PENDULUM, few, updates=500, online=True)
        report(agent.evaluate(episodes=50)["returns"])
        with timed("fine-tuned"):
            agent.fit(
                [few, PENDULUM], updates=0, steps=steps, verbose=0, logdir=self.logdir / "weak"
            )
        report(agent.evaluate(episodes=50)["returns"])
        control = self._train("control", "idql", PENDULUM, few, updates=500 + steps)
        report(control.evaluate(episodes=50)["returns"])

    def particle(self) -> None:
        self._particle(2, "langevin")

    def particle_8(self) -> None:
        self._particle(8, "ranking", updates=16_000)

    def particle_8_langevin(self) -> None:
        self._particle(8, "langevin", units=128, lr=5e-3)

    def optimizers(self) -> None:
        """With `particle`, each optimiser for about a minute on actions of two sizes."""
        for optimizer in ("derivative_free", "autoregressive"):
            self._particle(2, optimizer)
        for optimizer in PARTICLE_UPDATES:
            self._particle(4, optimizer)

    def pusht(self) -> None:
        self._pusht("diffusion_bc")

    def pusht_ibc(self) -> None:
        self._pusht("ibc")

    def pusht_flow(self) -> None:
        """A plain flow on time and late, and then one that is trained to be late."""
        plain = self._pusht("flow_bc")
        print(f"the same, {LATENCY} steps late: ", end="")
        report(pusht.score(plain, latency=LATENCY))
        late = {"latency": LATENCY, "execute": 4, "observation_noise": 0.03}
        self._pusht("flow_bc", offline=pusht.CHUNKS | late)

    def _pusht(self, method: str, **settings: Any) -> tfwm.Agent:
        settings = pusht.SETTINGS[method] | settings
        latency = settings["offline"].get("latency", 0)
        data = pusht.demonstrations(self.data / "pusht/pusht.zarr")
        name = f"pusht-{method}-latency{latency}"
        agent = self._train(name, method, data, data, **settings)
        report(pusht.score(agent, latency=latency))
        return agent

    def _pendulum(self, method: str, file: str, **settings: Any) -> None:
        name = f"{method}-{Path(file).stem}"
        agent = self._train(name, method, PENDULUM, self.data / file, **settings)
        report(agent.evaluate(episodes=50)["returns"])

    def _particle(self, dimensions: int, optimizer: str, updates: int = 0, **ibc: Any) -> None:
        data = tfwm.Dataset.from_arrays(**particle.demonstrations(dimensions))
        agent = self._train(
            f"particle-{dimensions}-{optimizer}",
            "ibc",
            PARTICLE,
            data,
            task_args={"dimensions": dimensions},
            ibc={"optimizer": optimizer, **ibc},
            updates=updates or PARTICLE_UPDATES[optimizer],
        )
        report(agent.evaluate(episodes=100)["returns"])

    def _train(self, name: str, method: str, task: Any, data: Any, **settings: Any) -> tfwm.Agent:
        with timed(name):
            agent = tfwm.Agent(task, method, seed=self.seed, eval_eps=0, holdout=0, **settings)
            agent.fit(data, verbose=0, logdir=self.logdir / name)
        return agent


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{name}: {time.process_time() - start:.0f} s, ", end="")


def report(scores: list[float]) -> None:
    error = np.std(scores, ddof=1) / len(scores) ** 0.5
    print(f"{np.mean(scores):.3f} ± {error:.3f} over {len(scores)} episodes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=[n for n in vars(Benchmarks) if n[0] != "_"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--logdir", type=Path, help="keeps the runs; give an empty folder")
    parser.add_argument("--seed", type=int, default=1, help="tuning used 0 and those from 100")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = Benchmarks(args.data, args.logdir or Path(scratch), args.seed)
        for name in args.names:
            getattr(benchmarks, name)()


if __name__ == "__main__":
    main()
