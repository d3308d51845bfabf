"""Environments that exit or hang, and parents that die."""

import functools
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from tests.toy_envs import Quitter
from tfwm.core.errors import RunError
from tfwm.envs.group import open_group, processes
from tfwm.envs.options import EnvOptions


def reset_and_step(group):
    actions = np.zeros((len(group), 1), np.float32)
    group.step(actions, dict.fromkeys(range(len(group)), 0))
    return group.step(actions, {})[1]


def survivors(processes, seconds):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(lives, processes))


@pytest.mark.parametrize(
    ("where", "status", "count"),
    [("init", 0, 1), ("reset", "Bye", 1), ("step", 0, 1), ("render", 2, 1), ("step", 0, 2)],
)
def test_an_exit_is_a_failure(where, status, count):
    options = EnvOptions(inputs="image", task_args={"where": where, "status": status})
    with (
        pytest.raises(RunError, match=rf"called sys.exit\({status!r}\).*toy_envs.py"),
        open_group("tests.toy_envs:Quitter", options, count) as group,
    ):
        reset_and_step(group)


@pytest.mark.filterwarnings("ignore:.*Calling `close` while waiting")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_an_exit_in_a_vector_environment_is_a_failure(kind):
    env = VectorWrapper(kind([Quitter] * 2))
    with pytest.raises(RunError, match=r"sys\.exit"):
        reset_and_step(open_group(env, EnvOptions()))
    env.closed = True  # Gymnasium cannot close dead processes.


def test_an_exit_while_closing_hides_no_error():
    with pytest.raises(KeyError), open_group(functools.partial(Quitter, "close"), EnvOptions()):
        raise KeyError


@pytest.mark.parametrize("where", ["never", "close", "native"])
def test_closing_ends_and_leaves_no_process(where, monkeypatch, caplog):
    monkeypatch.setattr(processes, "CLOSE_SECONDS", 1 if where == "close" else 45)
    monkeypatch.setattr(processes, "_REPLY_SECONDS", 0.2)
    before = set(psutil.Process().children(recursive=True))
    group = open_group("tests.toy_envs:Stuck", EnvOptions(task_args={"where": where}), 2)
    started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) == 6
    if where == "native":
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        with pytest.raises(KeyboardInterrupt):
            reset_and_step(group)
        signal.signal(signal.SIGALRM, previous)
    group.close()
    assert ("MAY NOT BE SAFE" in caplog.text) == (where == "close")
    assert survivors(started, 2) == []


PARENT = """
import sys
import numpy as np
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions

options = EnvOptions(task_args={"where": sys.argv[1], "helpers": int(sys.argv[2])})
group = open_group("tests.toy_envs:Stuck", options, 2)
group.step(np.zeros((2, 1), np.float32), {0: 0, 1: 1})
group.step(np.zeros((2, 1), np.float32), {1: 0})
"""


@pytest.mark.parametrize(("where", "helpers"), [("step", 2), ("native", 0)])
def test_nothing_outlives_a_killed_parent(where, helpers, pytestconfig):
    if where == "native" and sys.platform != "linux":
        pytest.skip("needs Linux's signal on a parent's death")
    command = [sys.executable, "-c", PARENT, where, str(helpers)]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"hanging\n"
        started = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(started) == 2 + 2 * helpers
    assert survivors(started, 8) == []


@pytest.mark.slow
def test_workers_outlive_the_thread_that_started_them():
    with ThreadPoolExecutor(1) as pool:
        group = pool.submit(open_group, "tests.toy_envs:Base", EnvOptions(), 2).result()
    with group:
        time.sleep(4)
        assert reset_and_step(group) == 2
