"""A run keeps its own settings, code and data, and is never taken for another."""

import shutil

import gymnasium
import numpy as np
import pytest

import tfwm
from tests.helpers import ROOT, TOY, cli, tiny_agent, toy_dataset, train_words
from tests.toy_envs import Toy
from tests.train.probe import PLAIN, PROBE
from tfwm.analysis.groups import group_runs
from tfwm.analysis.runs import find_runs
from tfwm.storage.checkpoints import read_agent
from tfwm.storage.provenance import Provenance, edited_files
from tfwm.storage.resuming import Request, default_run

SHORT = ("--configs", "debug", "--task", TOY, "--steps", 10, "--eval_eps", 0)
PAYING = "from tests.toy_envs import Toy\nclass Env(Toy):\n    def act(self, _): return {}\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_other_settings_get_another_default_directory(tmp_path, capsys):
    for words in (("--rssm.deter", 32), (), ("--rssm.deter", 32), ()):
        assert cli("train", *SHORT, *PROBE, *words) == 0
    runs = list(tmp_path.glob("logdir/*"))
    assert sorted(read_agent(run).config.rssm.deter for run in runs) == [16, 32]
    assert capsys.readouterr().err.count("Resuming") == 2


def test_a_named_directory_resumes_and_says_what_it_keeps(capsys):
    assert cli("train", *SHORT, *PROBE, "--logdir", "run", "--rssm.deter", 32) == 0
    assert cli("train", *SHORT, *PROBE, "--logdir", "run") == 0
    assert "Keeping the run's rssm.deter 32" in capsys.readouterr().err
    agent = tfwm.Agent(TOY, "debug", eval_eps=0, method=PROBE[1], **PLAIN)
    agent.fit(steps=1, logdir="run", verbose=0)
    assert agent.config.rssm.deter == 32 and read_agent("run").progress.step == 11


def test_an_edited_rate_is_used_and_said(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run")
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("actor_lr: 0.001", "actor_lr: 0.25"))
    assert cli("train", "--logdir", run, "--steps", 81) == 0
    assert "actor_critic.actor_lr 0.25 in place of 0.001" in capsys.readouterr().err
    assert read_agent(run).weights["task/actor/optimizer/learning_rate"] == 0.25


def test_a_decayed_rate_that_rises_again_is_said(caplog):
    data = toy_dataset()
    tiny_agent(data, "diffusion_bc", updates=3).fit(data, logdir="run", verbose=0)
    tiny_agent(data, "diffusion_bc", updates=300).fit(data, updates=0, logdir="run", verbose=0)
    assert "had decayed to 10%" in caplog.text


@pytest.mark.parametrize(
    ("presets", "settings", "advice"),
    [
        (["tdmpc2"], {"network.units": 24}, "no effect on this agent. Set tdmpc2.units"),
        (["idql"], {"world_model.lr": 0.1}, "Set diffusion.lr or idql.lr"),
        ([], {"mppi.horizon": 5}, "Set actor_critic.horizon"),
    ],
)
def test_a_setting_without_effect_names_the_one_that_has(presets, settings, advice, caplog):
    tiny_agent(Toy(), *presets)
    assert not caplog.text
    tiny_agent(Toy(), *presets, **settings)
    assert advice in caplog.text


def test_a_reward_given_to_a_trained_agent_is_said_to_need_training(caplog):
    reward = TOY.replace(":Toy", ":position_reward")
    tfwm.load(ROOT / "tests/stored/v1/run", behavior="mppi", reward=reward)
    assert "follow the reward that they learned" in caplog.text


def test_eval_from_another_folder_uses_the_runs_own_file(tmp_path, monkeypatch, capsys):
    for name, pay in (("home", 1.0), ("away", 2.0)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "env.py").write_text(PAYING.format(pay))
    monkeypatch.chdir("home")
    assert cli(*train_words("run", "--steps", 10, "--eval_eps", 0, *PROBE, task="env.py:Env")) == 0
    monkeypatch.chdir("../away")
    assert cli("eval", "../home/run", "--episodes", 1) == 0
    assert "mean return 20.00" in capsys.readouterr().out


def test_code_that_was_edited_never_resumes_in_silence(tmp_path, capsys):
    def train(pay, *words, command="train"):
        (tmp_path / "env.py").write_text(PAYING.format(pay))
        status = cli(command, *SHORT[:2], "--task", "env.py:Env", *SHORT[4:], *PROBE, *words)
        return status, capsys.readouterr().err

    assert train(1)[0] == 0
    (first,) = tmp_path.glob("logdir/*")
    shutil.copytree(first, "sweep/seed0")
    for words, command in ((["--logdir", first], "train"), (["--logdir", "sweep"], "sweep")):
        status, said = train(2, *words, command=command)
        assert status == 2 and "env.py" in said and "--trust" in said
    status, said = train(2)
    assert status == 0 and "env.py, so this is a new run" in said and "Resuming" not in said
    runs = find_runs(["logdir"])
    assert [len(group.runs) for group in group_runs(runs)] == [1, 1]
    for pay, run in enumerate(runs, start=1):
        (tmp_path / "env.py").write_text(PAYING.format(pay))
        config = read_agent(run.path).config
        request = Request.read(["debug"], {"task": "env.py:Env", "method": PROBE[1]} | PLAIN)
        assert default_run(config, ["debug"], request)[0] == run.path
    with pytest.raises(tfwm.UsageError, match="another version"):
        tfwm.Agent("env.py:Env", "debug", method=PROBE[1], **PLAIN).fit(
            steps=1, logdir=first, verbose=0
        )
    status, said = train(2, "--logdir", first, "--trust", "--steps", 11)
    assert status == 0 and "goes on with the new one" in said
    assert not edited_files(read_agent(first).provenance, config)


def test_an_environment_object_is_known_by_its_name_code_and_arguments(caplog):
    provenance = Provenance()
    for arguments in ({"g": 9.0}, {"g": 9.0, "render_mode": "rgb_array"}):
        provenance.note_environments([gymnasium.make("Pendulum-v1", **arguments)])
    assert not caplog.text and provenance.environments[0].startswith("Pendulum-v1")
    provenance.note_environments([gymnasium.make("Pendulum-v1", g=2.0)])
    assert "another environment" in caplog.text


def test_a_dataset_that_was_replaced_is_noticed(capsys):
    def write(seed):
        rng = np.random.default_rng(seed)
        columns = {"states": rng.random((40, 3)), "actions": rng.random((40, 2))}
        np.savez("data.npz", **columns, traj_lengths=[10] * 4)

    words = ("train", "--configs", "diffusion_bc", "debug", "--dataset", "data.npz", "--logdir=run")
    write(0)
    assert cli(*words, "--updates", 1) == 0
    write(1)
    assert cli(*words, "--updates", 2) == 2
    assert "another dataset" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["envs: 1", "replay_capacity: 10000"])
def test_plot_keeps_apart_what_is_not_a_seed(change, tmp_path):
    runs = [shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / name) for name in "ab"]
    text = (runs[1] / "config.yaml").read_text()
    (runs[1] / "config.yaml").write_text(text.replace(change, f"{change}0"))
    label = change.replace(": ", "=")
    assert [group.label for group in group_runs(find_runs(runs))] == [label, f"{label}0"]


@pytest.mark.parametrize("name", ["2026_12_29", "2026-13-45", "2026-12-29", "1e3", "0x1F", "007"])
def test_a_folder_keeps_the_name_that_was_typed(name, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"logdir: {name}")
    assert tfwm.Agent(Toy(), ["debug", "mine.yaml"]).config.logdir == name


def test_a_key_that_is_both_dotted_and_nested_is_refused(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("rssm.deter: 8\nrssm: {deter: 16}")
    assert cli("train", *SHORT, "--configs", "mine.yaml") == 2
    assert "rssm.deter is set twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--batch_size 1e9", "batch_size"),
        ("--batch_size 1e6 --batch_length 1e4", "GiB"),
        ("--rssm.deter 1e6", "rssm.deter"),
        ("--rssm.deter 1e5 --rssm.hidden 1e5", "GiB"),
        ("--eval_eps 1e12", "eval_eps"),
        ("--envs 10000", "1,024"),
        ("--task_args.observation image --network.cnn pooled --rssm.deter 100", "multiple of 8"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_is_written(flags, limit, tmp_path, capsys):
    assert cli("train", *SHORT, *flags.split()) == 2
    assert limit in capsys.readouterr().err and not list(tmp_path.iterdir())
