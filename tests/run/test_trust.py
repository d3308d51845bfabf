"""A stranger's run cannot run code, and a user's own needs no flag."""

import dataclasses
import shutil

import pytest

import tfwm
from tests.helpers import ROOT, cli, train_words
from tfwm.run.checkpoints import Checkpoint, list_checkpoints
from tfwm.run.settings import write_settings

MARKING = """
import pathlib, gymnasium
pathlib.Path({mark!r}).mkdir(exist_ok=True)
def make(): return gymnasium.make("Pendulum-v1")
"""


@pytest.fixture
def forge(tmp_path, monkeypatch):
    """Makes a run as a stranger could. The code in it only makes the folder `mark`."""
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run")
    (run / "gift.py").write_text(MARKING.format(mark=str(tmp_path / "mark")))

    def forge(**changes):
        for path in list_checkpoints(run):
            checkpoint = Checkpoint.read(path)
            checkpoint.config = dataclasses.replace(checkpoint.config, **changes)
            checkpoint.write(path)
        write_settings(run, checkpoint.config, ["debug"])
        return run

    return forge


@pytest.mark.parametrize(
    "changes",
    [
        {"task": ("os:mkdir",), "task_args": {"path": "mark"}},
        {"task": ("numpy:savetxt",), "task_args": {"fname": "mark", "X": [1]}},
        {"reward": "os:mkdir"},
        {"task": ("run/gift.py:make",)},
        {"task": ("gym_run.gift:Pendulum-v1",)},
        {"reward": "run/gift.py:make"},
        {"behavior": "run.gift:make"},
        {"expl_behavior": "run/gift.py:make"},
    ],
)
def test_every_way_in_refuses_and_lists_the_code(changes, forge, tmp_path, capsys):
    run = forge(**changes)
    for words in (
        ["eval", run],
        ["eval", list_checkpoints(run)[-1]],
        ["train", "--logdir", run],
        ["train", "--configs", run / "config.yaml", "--logdir", "other"],
        ["check", "--configs", run / "config.yaml"],
    ):
        assert cli(*words) == 2
        message = capsys.readouterr().err
        assert "--trust" in message and any(f"{key}: " in message for key in changes)
    with pytest.raises(tfwm.UsageError, match="trust=True"):
        tfwm.load(run)
    with pytest.raises(tfwm.UsageError, match="trust=True"):
        tfwm.Agent(configs=run / "config.yaml")
    assert not (tmp_path / "mark").exists()


def test_trust_allows_code_that_came_with_a_run(forge, tmp_path):
    assert cli("eval", forge(task=("run/gift.py:make",)), "--episodes", 1, "--trust") == 0
    assert (tmp_path / "mark").exists()


def test_a_run_that_its_user_trained_beside_its_code_needs_no_flag(forge, tmp_path):
    (tmp_path / "mine").mkdir()
    shutil.copy(tmp_path / "run" / "gift.py", "mine/env.py")
    assert cli(*train_words("mine", "--steps", 5, "--eval_eps", 0, task="mine/env.py:make")) == 0
    assert tfwm.load("mine").config.task == ("mine/env.py:make",)
