"""What a long run survives.

python benchmarks/survival.py kills     SIGKILL at 30 random moments, many of them inside a save
python benchmarks/survival.py levels    memory and disk over 20 times the replay's capacity
python benchmarks/survival.py workers   two workers learn Pendulum, though one is killed on the way
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import psutil

import tfwm
from tfwm.storage.checkpoints import list_checkpoints, read_agent
from tfwm.storage.metrics import read_metrics

PERIOD = 0.5  # Seconds between checkpoints.
EVALUATION_SEED = 1_000_000
LOOPBACK = ("127.0.0.1", 0)


def start(run: Path, flags: str) -> subprocess.Popen:
    words = ["train", "--configs", "debug", "--logdir", str(run), *flags.split()]
    return subprocess.Popen([sys.executable, "-m", "tfwm", *words], stderr=subprocess.DEVNULL)


class Tallied(gymnasium.Wrapper):
    """CartPole that notes in the file `tally` the time of each step that is not an evaluation's."""

    def __init__(self, tally: str) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.tally, self.counts = Path(tally), False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.counts = seed != EVALUATION_SEED
        return super().reset(seed=seed)

    def step(self, action: Any) -> Any:
        with self.tally.open("ab") as file:
            file.write(np.float64(time.time()).tobytes() * self.counts)
        return super().step(action)


def kills(run: Path, count: int = 30) -> None:
    tally = run.with_name("tally")
    flags = f"--task {__file__}:Tallied --task_args.tally {tally} --save_every {PERIOD}"
    flags += " --eval_every 500 --eval_eps 1 --replay_capacity 1e6"
    rng, saved, in_saves, most_lost = random.Random(0), 0, 0, 0.0
    for kill in range(count):
        tally.write_bytes(b"")
        process = start(run, f"{flags} --steps 1e7")
        if kill % 5 == 4:  # While starting or resuming.
            time.sleep(rng.uniform(1, 8))
        else:
            while process.poll() is None and not (
                tally.stat().st_size > 800 and list_checkpoints(run)  # Past tracing.
            ):
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 3 * PERIOD))
            while kill % 2 and not any(run.glob("*/.*.partial")) and process.poll() is None:
                time.sleep(0.0005)
        assert process.poll() is None, "The run did not resume."
        process.kill()
        process.wait()
        in_saves += any(run.glob("*/.*.partial"))
        times, kept = np.fromfile(tally), tfwm.load_dataset(run).steps - saved
        assert 0 <= kept <= len(times) and read_agent(run).progress.step <= saved + kept
        saved += kept
        most_lost = max(most_lost, np.ptp(times[kept:]) if kept < len(times) else 0)
    steps = saved + 1000
    assert start(run, f"{flags} --steps {steps}").wait() == 0
    logged = [record["step"] for record in read_metrics(run)]
    assert logged == sorted(set(logged)) and logged[-1] == steps == tfwm.load_dataset(run).steps
    print(f"{count} kills, {in_saves} of which left a half-written file. Finished at step {steps}.")
    print(f"The steps lost to a kill spanned at most {most_lost:.2f} s, saving every {PERIOD} s.")


def levels(run: Path, capacity: int = 3000) -> None:
    flags = f"--task gym_CartPole-v1 --replay_capacity {capacity} --steps {20 * capacity}"
    process = start(run, f"{flags} --save_every {PERIOD} --eval_every {capacity} --train_every 50")
    print("| capacities collected | resident MB | replay and checkpoints, kB |\n|---|---|---|")
    marks = [2, 5, 10, 15, 19]
    while marks and process.poll() is None:
        time.sleep(0.2)
        if (records := read_metrics(run)) and records[-1]["step"] >= marks[0] * capacity:
            process.send_signal(signal.SIGSTOP)  # So that no file vanishes while counted.
            resident = psutil.Process(process.pid).memory_info().rss
            disk = sum(path.stat().st_size for path in run.glob("*/*.npz"))
            process.send_signal(signal.SIGCONT)
            print(f"| {marks.pop(0)} | {resident / 1e6:.0f} | {disk / 1e3:.0f} |")
    assert process.wait() == 0


def workers(run: Path) -> None:
    def launch() -> list[subprocess.Popen]:
        with socket.create_server(LOOPBACK) as a, socket.create_server(LOOPBACK) as b:
            cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
        flags = "--task gym_Pendulum-v1 --steps 5000 --strategy multi_worker --save_every 20"
        command = [sys.executable, "-m", "tfwm", "train", "--logdir", str(run), *flags.split()]
        jobs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        return [subprocess.Popen(command, env=direct | {"TF_CONFIG": json.dumps(j)}) for j in jobs]

    chief, other = launch()
    while chief.poll() is None and max((r["step"] for r in read_metrics(run)), default=0) < 2000:
        time.sleep(1)
    other.kill()
    print(f"The chief ended with status {chief.wait()}.")
    print(f"Resuming at step {read_agent(run).progress.step}.")
    assert [process.wait() for process in launch()] == [0, 0]
    print(f"Return over 50 episodes: {tfwm.load(run).evaluate(episodes=50)['mean_return']:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    checks = {check.__name__: check for check in (kills, levels, workers)}
    parser.add_argument("check", choices=checks)
    with tempfile.TemporaryDirectory() as folder:
        checks[parser.parse_args().check](Path(folder, "run"))
