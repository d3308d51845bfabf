"""However a command ends, the plant is closed and its steps are saved."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, cli, quick_first, train_words
from tests.train.probe import PROBE, Plant, probe_agent
from tests.train.rig import AT, Rig, events
from tfwm.config.loading import load_config
from tfwm.envs.group import processes
from tfwm.storage.checkpoints import read_agent
from tfwm.train import signals
from tfwm.train.sources import open_sources

WAIT = 60  # Seconds, which pass only if a test fails.
RIG = f"{ROOT}/tests/train/rig.py:Rig"
CLOCK = {"control_hz": 500}
MODES = {"clock": CLOCK, "episodes": {"train_at": "episode_end"}, "lock-step": {}}
WAYS = ["SIGHUP", "SIGINT,SIGINT", "raise", "SIGINT", "SIGTERM", "SIGQUIT", "exit", "print"]


def table(commands):
    """Every way out of every command. Each way is quick for one of them."""
    return [
        pytest.param(command, way, marks=[] if j % len(commands) == i else [pytest.mark.slow])
        for i, command in enumerate(commands)
        for j, way in enumerate(WAYS)
    ]


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def rig_flags(**arguments):
    return flags({f"task_args.{key}": value for key, value in arguments.items()})


def wait_for(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def steps_in(run):
    try:
        return tfwm.load_dataset(run).steps
    except tfwm.UsageError:
        return 0


class BrokenPipe:
    def write(self, text):
        if "Still here" in text or "Ramping" in text:
            raise BrokenPipeError

    def flush(self):
        pass


@contextlib.contextmanager
def ending(way):
    """Expects what the rig raises. Yields the signals that would have ended the process."""
    fatal, errors = [], {"raise": OSError, "print": BrokenPipeError}
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            previous = signal.signal(number, lambda n, _: fatal.append(signal.Signals(n).name))
            stack.callback(signal.signal, number, previous)
        stack.enter_context(contextlib.redirect_stdout(BrokenPipe()))
        stack.enter_context(contextlib.suppress(errors.get(way, ())))
        yield fatal
        assert way not in errors


def status_of(way):
    return 128 + getattr(signal, way.split(",")[0]) if way.startswith("SIG") else 1


def assert_safe(log, run=None):
    *steps, last = events(log)
    assert last == "safe" and set(steps) == {"step"} and AT - 1 <= len(steps) <= AT + 1
    assert run is None or steps_in(run) == len(steps)


@pytest.mark.parametrize(("mode", "way"), table(MODES))
def test_train(mode, way, tmp_path, capsys):
    log, run = tmp_path / "log", tmp_path / "run"
    words = [*PROBE, *flags(MODES[mode]), *rig_flags(log=log, way=way), "--eval_eps", 0]
    with ending(way):
        assert cli(*train_words(run, *words, "--prefill", 10, task=RIG)) == status_of(way)
    assert_safe(log, run)
    assert read_agent(run).progress.frames == steps_in(run)
    assert ("Stopping on SIG" in capsys.readouterr().err) == way.startswith("SIG")


@pytest.mark.parametrize(("mode", "way"), table(["episodes", "clock"]))
def test_fit(mode, way, tmp_path):
    rig = Rig(tmp_path / "log", way)
    agent = probe_agent(rig, **MODES[mode])
    expected = {"SIGINT": KeyboardInterrupt, "exit": tfwm.RunError}.get(way.split(",")[0])
    with ending(way) as fatal, pytest.raises(expected) if expected else contextlib.nullcontext():
        agent.fit(rig, steps=1000, logdir=tmp_path / "run", verbose=0)
    assert_safe(rig.log, tmp_path / "run")
    assert fatal == ([way] if way in ("SIGTERM", "SIGHUP", "SIGQUIT") else [])


@pytest.fixture(scope="module")
def agent():
    return probe_agent(Plant(), **CLOCK)


@pytest.mark.parametrize("way", WAYS)
def test_evaluate(way, agent, tmp_path):
    expected = KeyboardInterrupt if way.startswith("SIG") else (tfwm.RunError, OSError)
    with ending("") as fatal, pytest.raises(expected):
        agent.evaluate(Rig(tmp_path / "log", way))
    assert_safe(tmp_path / "log")
    assert fatal == ([way] if way in ("SIGTERM", "SIGHUP", "SIGQUIT") else [])


@pytest.mark.parametrize("way", quick_first(1, WAYS))
def test_eval(way, agent, tmp_path):
    agent.save(tmp_path / "agent")
    words = ["eval", tmp_path / "agent", "--trust", "--task", RIG]
    with ending(way):
        assert cli(*words, *rig_flags(log=tmp_path / "log", way=way)) == status_of(way)
    assert_safe(tmp_path / "log")


@pytest.mark.parametrize("way", WAYS)
def test_check(way, tmp_path):
    with ending(""):
        status = cli("check", "--task", RIG, *rig_flags(log=tmp_path / "log", way=way))
    assert status == (status_of(way) if way.startswith("SIG") else 2)
    assert_safe(tmp_path / "log")


@pytest.mark.parametrize(("way", "closes"), [("SIGHUP", True), ("SIGINT", False), ("raise", False)])
def test_a_lent_simulator_is_closed_only_if_the_process_ends(way, closes, tmp_path):
    rig = Rig(tmp_path / "log", way)
    with (
        ending(""),
        pytest.raises((KeyboardInterrupt, OSError)),
        open_sources(load_config([]), evaluate=[rig]),
    ):
        for _ in range(AT):
            rig.act(0)
    assert ("safe" in events(rig.log)) == closes


@pytest.mark.parametrize(
    "failure", quick_first(2, ["disk", "exit", "begin", "end", "close", "update"])
)
def test_a_failure_beside_the_plant(failure, tmp_path, monkeypatch, caplog):
    def fail(*_, **__):
        raise SystemExit if failure == "exit" else OSError(errno.ENOSPC, "No space left")

    rig, run = Rig(tmp_path / "log"), tmp_path / "run"
    agent = probe_agent(rig, **CLOCK, eval_every=12)
    hook = {"begin": "on_train_begin", "end": "on_train_end", "update": "on_train_batch_end"}
    callback = keras.callbacks.LambdaCallback(**{hook.get(failure, "on_epoch_end"): fail})
    if failure == "close":
        rig.close = lambda: (rig.note("safe"), fail())
    with monkeypatch.context() as patch, pytest.raises((OSError, SystemExit)):
        if failure == "disk":
            patch.setattr(np, "savez_compressed", fail)
        steps = 20 if failure == "end" else 10**6
        agent.fit(rig, steps=steps, logdir=run, callbacks=[callback], verbose=0)
    *steps, last = events(rig.log)
    assert last == "safe" and "safe" not in steps
    if failure == "disk":  # They are still in memory, for when there is room.
        assert "not on the disk" in caplog.text
        agent.fit(Plant(), steps=0, logdir=run, verbose=0)
    assert steps_in(run) == len(steps)


def test_the_steps_wait_neither_for_the_learner_nor_for_a_slow_close(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(signals, "CALL_SECONDS", 0.3)
    monkeypatch.setattr(signals, "_HURRIED_SECONDS", 0.1)
    is_stuck, released, closed = threading.Event(), threading.Event(), []

    def during(plant):
        if len(plant.actions) == AT:
            assert is_stuck.wait(WAIT)
            signal.raise_signal(signal.SIGINT)

    def close():
        wait_for(lambda: steps_in(tmp_path) == AT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.5)
        closed.append(True)

    plant = Plant(during)
    plant.close = close
    stuck = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: (is_stuck.set(), released.wait(WAIT))
    )
    agent = probe_agent(plant, **CLOCK)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(plant, steps=1000, logdir=tmp_path, callbacks=[stuck], verbose=0)
    released.set()
    wait_for(lambda: not [x for x in threading.enumerate() if x.name.startswith("tfwm")])
    assert closed and "Hurrying" in caplog.text and "abandoned" not in caplog.text
    assert read_agent(tmp_path).progress.frames == AT


@pytest.mark.parametrize(
    ("way", "is_abandoned"), [("SIGINT", False), ("SIGINT,SIGINT", True), ("SIGTERM", True)]
)
def test_a_close_is_abandoned_only_aloud(way, is_abandoned, tmp_path, monkeypatch, caplog):
    for name in ("CLOSE_SECONDS", "HURRIED_CLOSE_SECONDS"):
        monkeypatch.setattr(signals, name, 0.1)
    rig = Rig(tmp_path / "log", way, ramp=WAIT if is_abandoned else 0.5)
    with (
        ending(""),
        pytest.raises(KeyboardInterrupt),
        open_sources(load_config([]), evaluate=[lambda: rig]),
        signals.environment_call(),
    ):
        for _ in range(AT):
            rig.act(0)
    assert ("safe" not in events(rig.log)) == ("MAY NOT BE SAFE" in caplog.text) == is_abandoned


def test_a_signal_that_nohup_ignores_stops_nothing(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert cli("check", "--task", RIG, *rig_flags(log=tmp_path / "log", way="SIGHUP")) == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ending_a_simulators_own_process_stops_nothing():
    context = multiprocessing.get_context("fork")
    with signals.stoppable(resend=False):
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(WAIT)))
        child.start()
        assert started.wait(WAIT)
        child.terminate()
        child.join()
        assert (child.exitcode, signals.received()) == (-signal.SIGTERM, None)


@pytest.mark.parametrize("way", quick_first(1, ["SIGHUP,hang", "SIGINT", "raise", "exit"]))
def test_workers_close_their_plants(way, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "CALL_SECONDS", 0.3)
    monkeypatch.setattr(processes, "_REPLY_SECONDS", 0.3)
    log, run = tmp_path / "log", tmp_path / "run"
    words = [*PROBE, *flags(CLOCK), *rig_flags(log=log, way=way, ramp=1, pid=os.getpid())]
    assert cli(*train_words(run, *words, "--envs", 2, task=RIG)) == status_of(way)
    assert events(log)[-2:] == ["safe", "safe"]
    assert steps_in(run) == events(log).count("step")


@pytest.mark.slow
def test_workers_finish_a_slow_close_when_their_parent_is_killed(tmp_path):
    words = [*PROBE, *flags(CLOCK), *rig_flags(log=tmp_path / "log", ramp=5), "--steps", 1e6]
    words = train_words(tmp_path / "run", *words, "--envs", 2, task=RIG)
    with subprocess.Popen([sys.executable, "-m", "tfwm", *words], cwd=ROOT) as process:
        try:
            wait_for(lambda: events(tmp_path / "log"))
        finally:
            process.kill()
    wait_for(lambda: events(tmp_path / "log").count("safe") == 2)


@pytest.mark.parametrize("command", quick_first(1, ["check", "train", "fit"]))
def test_a_terminal_that_closes(command, tmp_path):
    log, run = tmp_path / "log", tmp_path / "run"
    script = "from tests.train.probe import probe_agent; from tests.train.rig import Rig\n"
    script += f"rig = Rig({str(log)!r})\n"
    script += f"probe_agent(rig, control_hz=100).fit(rig, steps=1e6, logdir={str(run)!r})"
    words = [*PROBE, "--control_hz", 100, "--steps", 1e6, *rig_flags(log=log)]
    words = {
        "check": ["-m", "tfwm", "check", "--task", RIG, *rig_flags(log=log, way="hang")],
        "train": ["-m", "tfwm", *train_words(run, *words, task=RIG)],
        "fit": ["-c", script],
    }[command]
    # It becomes the leader of a session on the terminal, as under ssh.
    start = "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    start += "; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    terminal, inside = os.openpty()
    with subprocess.Popen([sys.executable, "-c", start, *words], cwd=ROOT, stdin=inside) as process:
        try:
            os.close(inside)
            wait_for(lambda: len(events(log)) >= AT - 1)
            os.close(terminal)
            assert process.wait(WAIT) == (-signal.SIGHUP if command == "fit" else 129)
        finally:
            process.kill()
    assert events(log)[-1] == "safe"
    assert command == "check" or steps_in(run) == events(log).count("step")
