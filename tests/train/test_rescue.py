"""Whatever goes wrong with an environment or a file, what was learned is kept."""

import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, TOYS, cli, metrics_of, python, quick_first, train_words
from tests.train.probe import PROBE
from tfwm.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    list_checkpoints,
    read_agent,
)

LATE_FAULT = """
import ctypes, os, sys, time
import numpy as np
from tests.toy_envs import Toy

class Late(Toy):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.steps = fault, 0

    def act(self, action):
        self.steps += 1
        if self.steps < 90:
            return super().act(action)
        if self.fault == "raise":
            raise OSError("The motor overheated.")
        if self.fault == "exit":
            sys.exit(0)
        if self.fault in ("hang", "native"):
            os.write(1, b"hanging\\n")
            mutex = ctypes.create_string_buffer(64)
            while self.fault == "native":  # No signal ends the second wait.
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
            time.sleep(600)
        return np.nan

    def close(self):
        os.write(1, b"closed\\n")
"""


@pytest.fixture
def late(tmp_path):
    def words(fault):
        (tmp_path / "late.py").write_text(LATE_FAULT)
        options = ("--task_args.fault", fault, "--eval_eps", 0, "--save_every", 1e6)
        return train_words(tmp_path / "run", *PROBE, *options, task=f"{tmp_path}/late.py:Late")

    return words


@pytest.mark.parametrize("fault", quick_first(1, ["exit", "raise", "nan"]))
def test_a_failing_environment_leaves_the_last_good_state(fault, late, tmp_path):
    if fault == "raise":  # The user's own error keeps its traceback, and Python exits with 1.
        with pytest.raises(OSError):
            cli(*late(fault))
    else:
        assert cli(*late(fault)) == 1
    saved = read_agent(tmp_path / "run")
    assert saved.progress.step == tfwm.load_dataset(tmp_path / "run").steps == 89
    assert saved.progress.updates == 4
    assert all(np.isfinite(weight).all() for weight in saved.weights.values())


@pytest.mark.parametrize("fault", quick_first(1, ["hang", "native"]))
def test_sigterm_saves_and_exits_while_an_environment_hangs(fault, late, tmp_path):
    command = [sys.executable, "-m", "tfwm", *late(fault)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"hanging\n"
            time.sleep(0.2)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 143
            assert process.stdout.read() == b"closed\n"
        finally:
            process.kill()
    assert read_agent(tmp_path / "run").progress.step == 89


def test_a_best_checkpoint_on_its_own_opens_and_is_never_overwritten(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run")
    *older, newest = list_checkpoints(run)
    best = newest.rename(run / "checkpoints" / "best.npz")
    for path in older:
        path.unlink()
    before = best.read_bytes(), metrics_of(run)
    assert cli("eval", run, "--checkpoint", "best", "--episodes", 1) == 0
    assert cli(*train_words(run, task="gym_Pendulum-v1")) == 2
    assert "--init_from" in capsys.readouterr().err
    assert (best.read_bytes(), metrics_of(run)) == before


def test_no_flipped_bit_in_a_checkpoints_directory_goes_unnoticed(tmp_path):
    source = ROOT / "tests/stored/v1/ibc/agent.npz"
    content, truth = source.read_bytes(), Checkpoint.read(source)
    rng, damaged = np.random.default_rng(0), 0
    for place in rng.integers(content.index(b"PK\x01\x02"), len(content), 300):
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.integers(8)
        (tmp_path / "agent.npz").write_bytes(flipped)
        try:
            found = Checkpoint.read(tmp_path / "agent.npz")
        except DamagedCheckpointError:
            damaged += 1
            continue
        np.testing.assert_equal((found.weights, found.starts), (truth.weights, truth.starts))
    assert damaged > 100


@pytest.mark.slow
def test_a_damaged_program_cache_never_stops_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TF_XLA_FLAGS", raising=False)
    options = ("--jit", "true", "--steps", 70, "--eval_eps", 0)
    python("-m", "tfwm", *train_words(tmp_path / "first", *options), cwd=ROOT)
    programs = list(tmp_path.glob("cache/tfwm/*/*"))
    for program in programs:
        program.write_bytes(program.read_bytes()[:1000])
    python("-m", "tfwm", *train_words(tmp_path / "second", *options), cwd=ROOT)
    assert programs and all(path.stat().st_size > 1000 for path in tmp_path.glob("cache/*/*/*"))


@pytest.mark.parametrize("ending", ["raise ImportError('no')", "os.abort()", "pass"])
def test_what_tensorflow_says_at_import_is_shown_only_if_that_fails(ending, tmp_path):
    (tmp_path / "tensorflow.py").write_text(f"import os\nos.write(2, b'libcudnn')\n{ending}")
    script = "from tfwm.cli.startup import load_tensorflow; load_tensorflow()"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (b"libcudnn" in result.stderr) == bool(result.returncode) == (ending != "pass")


def test_a_run_with_no_task_ends_with_a_command_that_works(tmp_path, capsys):
    assert cli(*train_words(tmp_path / "data", *PROBE, "--steps", 50, task=f"{TOYS}:Toy")) == 0
    words = ["--configs", "diffusion_bc", "debug", "--dataset", tmp_path / "data", "--updates", 1]
    assert cli("train", *words, "--logdir", tmp_path / "run") == 0
    assert cli(*capsys.readouterr().err.rpartition("with: tfwm ")[2].split()) == 0
