"""Runs that stop, die, move and come back."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, TOYS, cli, metrics_of, train_words
from tests.train.probe import PROBE, Plant, probe_agent, updates_made
from tfwm.storage.checkpoints import list_checkpoints, read_agent
from tfwm.storage.directory import RunDirectory, Worker

OPTIONS = ("--expl_behavior", "plan2explore", "--eval_every", 100, "--save_every", 0.3)
OPTIONS += ("--world_model.dynamics", "rssm")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run"
    assert cli(*train_words(path, *OPTIONS, "--steps", 300)) == 0
    return path


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    path = tmp_path_factory.mktemp("probed") / "run"
    assert (
        cli(*train_words(path, *PROBE, "--eval_every", 100, "--save_every", 0.1, "--steps", 300))
        == 0
    )
    return path


@pytest.fixture
def run(probed, tmp_path):
    """Moved, to a path with a space and an accent."""
    return shutil.copytree(probed, tmp_path / "déplacé ici")


def assert_whole(run, steps):
    logged = [record["step"] for record in metrics_of(run)]
    assert logged == sorted(set(logged)) and logged[-1] == steps
    assert tfwm.load_dataset(run).steps == steps
    assert read_agent(run).progress.updates == 2 + (steps - 60) // 10


def test_a_run_directory_holds_what_the_manual_says(trained):
    names = {path.name.split(".tfevents")[0] for path in trained.glob("[!.]*")}
    assert names == {"config.yaml", "metrics.jsonl", "checkpoints", "episodes", "events.out"}
    last = metrics_of(trained)[-1]
    expected = "step frames decisions updates seconds fps train_return eval_return model/kl"
    expected += " model/vector_loss model/prior_entropy actor/entropy critic/grad_norm"
    assert {*expected.split(), "explore/predictor/loss"} <= last.keys()
    best = max(record["eval_return"] for record in metrics_of(trained))
    assert read_agent(trained, "best").progress.best_return == best

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained)).Reload().Scalars("eval_return")
    assert [event.step for event in events] == [100, 200, 300]


def test_everything_comes_back_and_nothing_repeats(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "déplacé ici")
    before = read_agent(run)
    restored = tfwm.load(run)._assembly.stored_weights()
    assert restored.keys() == before.weights.keys()
    assert all(np.array_equal(restored[name], before.weights[name]) for name in restored)

    assert cli(*train_words(run, "--steps", 600)) == 0
    assert_whole(run, 600)
    after = read_agent(run)
    assert after.weights["model/optimizer/iterations"] == after.progress.updates
    assert after.weights["inputs/0/obs/batches"] == after.progress.updates
    assert cli(*train_words(run, "--steps", 600)) == 0  # Nothing is left to do.
    assert_whole(run, 600)


def test_a_change_to_what_is_learned_is_refused_with_both_values(run, capsys):
    config = (run / "config.yaml").read_text()
    assert cli(*train_words(run, "--network.units", 24)) == 2
    assert "network.units is 16 there and 24 here" in capsys.readouterr().err
    assert (run / "config.yaml").read_text() == config


def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, capsys):
    newest = list_checkpoints(run)[-1]
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4000] = bytes(4000)
    newest.write_bytes(content)
    chunks = {path: path.read_bytes() for path in run.glob("episodes/*")}
    assert cli(*train_words(run, "--steps", 400)) == 0
    assert "Falling back to the one before" in capsys.readouterr().err
    assert all(path.read_bytes() == content for path, content in chunks.items())
    assert_whole(run, 400)


def test_a_lost_replay_is_announced_and_refilled_before_learning(run, capsys):
    shutil.rmtree(run / "episodes")
    updates = read_agent(run).progress.updates
    assert cli(*train_words(run, "--steps", 400, "--eval_every", 50)) == 0
    assert "missing" in capsys.readouterr().err
    by_step = {record["step"]: record["updates"] for record in metrics_of(run)}
    assert by_step[350] == updates < by_step[400] <= updates + 5


def test_a_run_without_checkpoints_starts_again_and_keeps_its_episodes(run, capsys):
    shutil.rmtree(run / "checkpoints")
    assert cli(*train_words(run, *PROBE, "--steps", 100)) == 0
    (aside,) = run.glob("episodes-*")
    assert aside.name in capsys.readouterr().err
    assert tfwm.load_dataset(aside).steps == 300
    assert_whole(run, 100)


def test_a_second_process_is_refused(run, capsys):
    with RunDirectory(run, Worker()):
        assert cli(*train_words(run, "--steps", 400)) == 2
    assert "Another process" in capsys.readouterr().err


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_that_leaves_the_checkpoint_whole(run, monkeypatch, capsys):
    def full(file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        assert cli(*train_words(run, "--steps", 400)) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert read_agent(run).progress.step == 300
    assert cli(*train_words(run, "--steps", 400)) == 0
    assert_whole(run, 400)


def test_a_dead_simulator_is_a_clear_error(tmp_path, capsys):
    words = train_words(
        tmp_path, *PROBE, "--envs", 2, "--task_args", "{fault: exit, at: 5}", task=f"{TOYS}:Faulty"
    )
    assert cli(*words) == 1
    assert "exited with status 3" in capsys.readouterr().err


def test_ctrl_c_saves_and_exits(run):
    words = train_words(run, "--steps", 1e6, "--save_every", 1e6, "--eval_every", 1e6)
    process = subprocess.Popen(
        [sys.executable, "-m", "tfwm", *words], cwd=ROOT, stderr=subprocess.PIPE
    )
    try:
        while process.poll() is None and b'"step": 400' not in (run / "metrics.jsonl").read_bytes():
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 130
    step = read_agent(run).progress.step
    assert step >= 400 and tfwm.load_dataset(run).steps == step


@pytest.mark.slow
def test_disk_use_levels_off(tmp_path):
    options = (*PROBE, "--replay_capacity", 100, "--train_every", 100, "--eval_eps", 0)
    options += ("--time_limit", 13, "--save_every", 0.05)
    assert cli(*train_words(tmp_path, *options, "--steps", 2000)) == 0
    assert len(list_checkpoints(tmp_path)) == 3
    assert 100 <= len(tfwm.load_dataset(tmp_path)) < 500


@pytest.mark.parametrize("live", [{}, {"train_at": "episode_end"}, {"control_hz": 1000}])
def test_only_a_simulators_run_prunes_and_it_says_so(live, tmp_path, caplog):
    agent = probe_agent(Plant(), replay_capacity=8, **live)
    agent.fit(Plant(), steps=40, logdir=tmp_path, verbose=0)
    assert ("also deleted" in caplog.text) == (tfwm.load_dataset(tmp_path).steps < 40) == (not live)


def test_a_resume_with_a_smaller_replay_deletes_nothing(run):
    chunks = set(run.glob("episodes/*"))
    assert cli(*train_words(run, "--replay_capacity", 20, "--steps", 305)) == 0
    assert chunks < set(run.glob("episodes/*")) and tfwm.load_dataset(run).steps == 305


def test_a_live_run_whose_weights_spoil_before_any_checkpoint_resumes(tmp_path):
    agent, plant = probe_agent(Plant(), train_at="episode_end"), Plant()
    spoil = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: agent._assembly.learner.count.assign(np.nan)
    )
    with pytest.raises(tfwm.RunError, match="not finite"):
        agent.fit(plant, steps=100, logdir=tmp_path, callbacks=[spoil], verbose=0)
    resumed = probe_agent(Plant(), train_at="episode_end")
    history = resumed.fit(Plant(), steps=10, logdir=tmp_path, verbose=0).history
    assert history["frames"] == [len(plant.actions) + 10] == [tfwm.load_dataset(tmp_path).steps]
    assert updates_made(resumed) == 2 + 10


def test_a_replay_that_cannot_fit_is_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tfwm.train.trainer.Trainer.train", lambda *_, **__: None)
    assert cli(*train_words(tmp_path, *PROBE, "--replay_capacity", 1e12, "--steps", 1e12)) == 0
    assert "Lower replay_capacity" in capsys.readouterr().err


def test_the_same_command_resumes_when_a_preset_overrules_its_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("batch_size: 8")
    words = [
        "train",
        "--configs",
        tmp_path / "mine.yaml",
        *train_words(tmp_path / "run", *PROBE)[1:],
    ]
    assert cli(*words, "--steps", 0) == cli(*words, "--steps", 0) == 0


@pytest.mark.slow
def test_a_stretch_on_a_dataset_keeps_the_replay(run):
    agent = tfwm.load(run, eval_eps=0)
    agent.fit(tfwm.load_dataset(run), updates=1, logdir=run, verbose=0)
    assert cli(*train_words(run, "--steps", 320)) == 0
    assert tfwm.load_dataset(run).steps == 320
