"""Training on recorded data, other runs included."""

import json

import numpy as np
import pytest

import tfwm
from tests.helpers import (
    TOY,
    TOYS,
    cli,
    metrics_of,
    quick_first,
    tiny_agent,
    toy_dataset,
    train_words,
)
from tests.toy_envs import Toy
from tfwm.datasets.dataset import merge
from tfwm.storage.checkpoints import read_agent

RSSM = ("--world_model.dynamics", "rssm")


@pytest.fixture(scope="module")
def explored(tmp_path_factory):
    path = tmp_path_factory.mktemp("explored") / "run"
    assert (
        cli(
            *train_words(
                path, "--expl_behavior", "random", *RSSM, "--steps", 500, "--eval_every", 500
            )
        )
        == 0
    )
    return path


@pytest.mark.parametrize(
    "method", quick_first(1, ["idql", "dreamer_v3", "tdmpc2", "ibc", "diffusion_bc"])
)
def test_a_run_is_a_dataset_for_every_method(explored, tmp_path, method):
    words = ["--configs", "debug", method, "--dataset", explored, "--eval_every", 5]
    assert cli("train", *words, "--logdir", tmp_path) == 0
    records = metrics_of(tmp_path)
    assert [(r["step"], r["frames"]) for r in records] == [(5, 0), (10, 0)]
    assert all(r["held_out_error"] != r["train_error"] for r in records)
    assert not (tmp_path / "episodes").exists()
    assert tfwm.load(tmp_path).evaluate(Toy(), 1)["episodes"] == 1


def test_online_fine_tuning_follows_the_dataset(explored, tmp_path):
    words = ["--configs", "idql", "--dataset", explored, "--online", "--prefill", 0, "--steps", 100]
    assert cli(*train_words(tmp_path, *words)) == 0
    counters = [(r["step"], r["frames"], r["updates"]) for r in metrics_of(tmp_path)]
    assert counters[0] == (10, 0, 10) and counters[-1] == (110, 100, 10 + 2 + 10)


def test_a_new_reward_relabels_the_data_and_scores_evaluations(explored, tmp_path, capsys):
    words = ["--init_from", explored, "--dataset", explored, "--reward", f"{TOYS}:position_reward"]
    words += RSSM
    assert (
        cli(*train_words(tmp_path, *words, "--world_model.lr", 0, "--actor_critic.actor_layers", 2))
        == 0
    )
    assert "New: inputs/0/episodes, inputs/0/reward, task/actor\n" in capsys.readouterr().err
    old, new = read_agent(explored), read_agent(tmp_path)
    name = "model/rssm/cell/gates/kernel"
    np.testing.assert_array_equal(old.weights[name], new.weights[name])
    assert (new.progress.frames, new.progress.updates) == (0, 10)
    assert cli("eval", tmp_path, "--json") == 0
    assert min(json.loads(capsys.readouterr().out)["returns"]) < 0  # Toy's own is never negative.


def test_only_imitation_learns_a_policy_from_data_without_rewards():
    data = toy_dataset(rewards=False)
    with pytest.raises(tfwm.UsageError, match=r"has no rewards.* With no task"):
        tiny_agent(data, task=TOY, eval_eps=1)
    for method in (["idql"], ["r2dreamer"], ["tdmpc2"]):
        with pytest.raises(tfwm.UsageError, match="has no rewards"):
            tiny_agent(data, *method)
    for method in ("ibc", "diffusion_bc"):
        assert tiny_agent(data, method).fit(data, verbose=0).history["updates"] == [10]


def test_a_dataset_that_does_not_fit_the_task_is_refused_with_both_shapes(
    explored, tmp_path, capsys
):
    assert cli(*train_words(tmp_path / "x", "--dataset", explored, task="gym_CartPole-v1")) == 2
    message = capsys.readouterr().err
    assert "[3]" in message and "[4]" in message and not (tmp_path / "x").exists()


def test_awkward_arrays_are_scaled_saved_and_undone(tmp_path):
    rng = np.random.default_rng(0)
    observations = np.stack([rng.uniform(0, 1e4, 400), np.full(400, 7.0)], 1)
    actions = np.stack([500 + observations[:, 0] / 10, np.full(400, -40.0)], 1)
    steps = np.arange(400)  # A one-step episode first, time limits, and an unfinished tail.
    data = tfwm.Dataset.from_arrays(observations, actions, None, steps == 0, steps % 90 == 89)
    own = {"lr": 1e-2, "units": 32, "predict": "action", "average": 0.9}
    agent = tiny_agent(data, "diffusion_bc", batch_size=64, diffusion=own, updates=500)
    agent.fit(data, verbose=0)
    agent.save(tmp_path / "agent")
    predicted = tfwm.load(tmp_path / "agent").predict(observations)[0]
    assert np.abs(predicted - actions).mean() < 30
    np.testing.assert_array_equal(predicted[:, 1], -40)


@pytest.mark.slow
def test_several_tasks_train_online_and_then_from_their_run(tmp_path, capsys):
    names, online = ["gym_Pendulum-v1", TOY], tmp_path / "online"
    assert cli("train", "--configs", "tdmpc2", "debug", "--task", *names, "--logdir", online) == 0
    assert {f"{kind}_return/{name}" for name in names for kind in ("train", "eval")} <= {
        key for record in metrics_of(online) for key in record
    }
    words = ["--configs", "tdmpc2", "debug", "--dataset", online, "--logdir", tmp_path / "offline"]
    assert cli("train", *words, "--task", *names) == 0
    agent = tfwm.load(tmp_path / "offline")
    assert [agent.predict(np.zeros(3), task=name)[0].shape for name in names] == [(1,), (2,)]
    with pytest.raises(tfwm.UsageError, match="several tasks"):
        agent.predict(np.zeros(3))


def test_a_run_recorded_with_another_action_repeat_is_refused(explored, tmp_path):
    with pytest.raises(tfwm.UsageError, match="Set action_repeat to 1"):
        tiny_agent(explored, "idql", action_repeat=2)
    words = ["--behavior", "random", "--action_repeat", 2, "--steps", 40]
    assert cli(*train_words(tmp_path, *words)) == 0
    with pytest.raises(tfwm.UsageError, match="action_repeat 1 and 2"):
        merge([tfwm.load_dataset(run) for run in (explored, tmp_path)])
