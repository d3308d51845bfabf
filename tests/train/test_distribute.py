import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import tfwm
from tests.helpers import ROOT, metrics_of, python, train_words
from tfwm.storage.checkpoints import list_checkpoints, read_agent

SLOW = pytest.mark.slow
OTHERS = ["model_loss", "r2dreamer", "dreamer_v2", "tdmpc2", "idql", "ibc", "diffusion_bc"]


@contextlib.contextmanager
def two_workers(*words):
    """Two processes that find each other on free loopback ports."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hosts = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]
    processes = []
    for index in range(2):
        job = {"cluster": {"worker": hosts}, "task": {"type": "worker", "index": index}}
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env["TF_CONFIG"] = json.dumps(job)
        processes.append(subprocess.Popen([sys.executable, *words], cwd=ROOT, env=env, **pipes))
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(process, status=0):
    output, errors = process.communicate(timeout=400)
    assert process.returncode == status, errors[-3000:]
    return output, errors


def assert_matches_one_device(results):
    for method, result in results.items():
        assert result["replicas"] == 2 and result["identical"], method
        assert result["apart"] < 0.02 * result["moved"], (method, result)


@pytest.mark.parametrize(
    "words",
    [
        ["false", "random"],
        pytest.param(["auto", "plan2explore"], marks=SLOW),
        pytest.param(["false", *OTHERS], marks=SLOW),
    ],
)
def test_two_replicas_stay_identical_and_match_one_device(words):
    results = json.loads(
        python("-m", "tests.train.replicated_update", "mirrored", *words, cwd=ROOT)
    )
    assert list(results) == words[1:]
    for result in results.values():  # With XLA, it takes every loop and optimiser.
        assert bool(result["plain_steps"]) == (words[0] == "false")
        assert words[0] == "false" or not result["plain_loops"]
    assert_matches_one_device(results)


@SLOW
def test_two_workers_stay_identical_and_match_one_device():
    words = ("-m", "tests.train.replicated_update", "multi_worker", "false", "plan2explore")
    with two_workers(*words) as workers:
        first, second = (json.loads(finish(worker)[0]) for worker in workers)
    assert first == second
    assert_matches_one_device(first)


@SLOW
def test_a_lost_worker_ends_the_job_and_it_resumes(tmp_path):
    words = ["-m", "tfwm", *train_words(tmp_path, "--strategy", "multi_worker", "--save_every", 1)]
    with two_workers(*words, "--steps", "1e6") as (chief, other):
        while chief.poll() is None and len(list_checkpoints(tmp_path)) < 3:
            time.sleep(0.2)
        other.kill()
        assert "Lost contact" in finish(chief, 1)[1]
    steps = read_agent(tmp_path).progress.step + 200
    with two_workers(*words, "--steps", str(steps)) as workers:
        for worker in workers:
            assert "Resuming" in finish(worker)[1]
    logged = [record["step"] for record in metrics_of(tmp_path)]
    assert (
        logged == sorted(set(logged)) and steps <= logged[-1] == tfwm.load_dataset(tmp_path).steps
    )
