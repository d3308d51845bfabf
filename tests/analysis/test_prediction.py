"""A world model from a log alone, and the error of its predictions."""

import json
import shutil

import numpy as np
import pytest

import tfwm
from tests.analysis.room import ROOM, heated, write_room
from tests.helpers import RSSM, cli, metrics_of, named_weights, tiny_agent, toy_dataset
from tests.toy_envs import Toy
from tfwm.analysis.prediction_error import prediction_error
from tfwm.datasets.dataset import split_in_time

COLUMNS = {"observation": ["air (K)", "clock"], "action": ["power"]}


def write_log(path, rows=500, seed=0):
    """A linear plant: air' = 0.9 air + power, beside a count of the rows."""
    power, air = np.random.default_rng(seed).uniform(0, 80, rows), [400.0]
    for taken in power[:-1]:
        air.append(0.9 * air[-1] + taken)
    table = np.stack([power, np.arange(rows), air], 1)
    np.savetxt(path, table, delimiter=",", header="power,clock,air (K)")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plant")
    words = ["--dataset", write_log(folder / "log.csv"), "--dataset_args", json.dumps(COLUMNS)]
    assert cli("train", "--configs", "debug", *words, "--logdir", folder / "run") == 0
    return folder / "run"


def test_a_long_episode_is_split_in_time(tmp_path):
    data = tfwm.load_dataset(write_log(tmp_path / "log.csv"), **COLUMNS)
    early, late = (part._table for part in split_in_time(data, 0.05))
    assert early.column("obs")[:, 1].tolist() == list(range(381))
    assert late.column("obs")[:, 1].tolist() == [*range(381, 500), 499]
    assert early.column("is_last")[-1] and late.column("is_first")[0]
    assert late.column("action")[0] == 0 and data.episodes == 1
    assert len(split_in_time(data, 0.4)[1]) == 200
    assert split_in_time(data, 0) == (data, None)


def test_each_predictor_is_scored_by_column_and_step(tmp_path):
    def imagine(observations, actions, future_actions, samples, seed):
        """The plant itself, but for 2 K too much in its readings."""
        readings = [observations[:, -1]]
        for power in future_actions[..., 0].T:
            readings.append(readings[-1] * [0.9, 1] + np.stack([power, 1 + 0 * power], 1))
        mean = np.stack(readings[1:], 1) + np.array([2, 0])
        spread = np.where(np.arange(30) < 10, 1.2, 1.25)[:, None] + 0 * mean
        return {"observations": mean, "observations_std": spread}

    data = tfwm.load_dataset(write_log(tmp_path / "log.csv"), **COLUMNS)
    training, held_out = split_in_time(data, 0.05)
    result = prediction_error(imagine, held_out, training, horizon=30, seed=0)
    air, clock = (result["prediction_error"][name] for name in COLUMNS["observation"])
    assert (result["horizon"], result["windows"]) == (30, 119 - 39)
    np.testing.assert_allclose(air["by_step"]["model"], 2, atol=1e-3)
    assert air["by_step"]["coverage"] == [0] * 10 + [1] * 20 and clock["coverage"] == 1
    assert air["linear"] < 0.05 and air["last_reading"] > 30
    assert clock["by_step"]["last_reading"] == list(range(1, 31))
    assert clock["model"] == 0 and clock["linear"] < 1e-3


def test_both_models_are_given_the_disturbances(tmp_path):
    def imagine(observations, actions, future_actions, disturbances, forecast, samples, seed):
        past = heated(observations[:, 0], actions, disturbances)
        np.testing.assert_allclose(past, observations[:, 1:], atol=1e-3)
        future = heated(observations[:, -1], future_actions, forecast)
        return {"observations": future, "observations_std": 0 * future}

    data = tfwm.load_dataset(write_room(tmp_path / "room.csv"), **ROOM)
    training, held_out = split_in_time(data, 0.05)
    (errors,) = prediction_error(imagine, held_out, training)["prediction_error"].values()
    assert max(errors["model"], errors["linear"]) < 0.01 and errors["last_reading"] > 1


def test_eval_names_a_list_of_files_that_is_gone(tmp_path, capsys):
    files = [write_room(tmp_path / name) for name in ("a.csv", "b.csv")]
    data = tfwm.load_dataset(files, **ROOM)
    tiny_agent(data).fit(data, updates=0, logdir=tmp_path / "run", verbose=0)
    assert cli("eval", tmp_path / "run", "--horizon", 2, "--json") == 0
    assert json.loads(capsys.readouterr().out)["prediction_error"]["Room (K)"]["linear"] < 0.01
    files[1].unlink()
    assert cli("eval", tmp_path / "run") == 2
    assert f"({files[0]}, {files[1]}) is gone" in capsys.readouterr().err


def test_only_the_world_model_learns_without_rewards():
    agent = tiny_agent(Toy(), **RSSM)
    before = named_weights(agent)
    history = agent.fit(toy_dataset(rewards=False), verbose=0).history
    moved = {name for name, x in named_weights(agent).items() if (x != before[name]).any()}
    assert any(name.startswith("model/rssm") for name in moved)
    assert not [name for name in moved if name.startswith(("task/", "model/reward"))]
    assert "model/reward_loss" not in history
    with pytest.raises(tfwm.UsageError, match=r"without rewards.* nothing to aim for"):
        agent.predict(np.zeros(3))


@pytest.mark.slow
def test_rewards_may_come_later_but_not_go_again():
    agent = tiny_agent(toy_dataset(rewards=False))
    assert "model/reward_loss" in agent.fit(toy_dataset(), verbose=0).history
    assert agent.predict(np.zeros(3))[0].shape == (2,)
    with pytest.raises(tfwm.UsageError, match="no rewards"):
        agent.fit(toy_dataset(rewards=False), verbose=0)


def test_eval_reports_the_prediction_error_of_a_run_with_no_task(run, capsys):
    assert "held_out_error" in metrics_of(run)[-1]
    assert cli("eval", run, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["prediction_error"]) == COLUMNS["observation"]
    assert (result["windows"], result["prediction_error"]["clock"]["last_reading"]) == (80, 30)
    assert 1 < result["prediction_error"]["air (K)"]["model"] < 400
    assert cli("export", run, run / "serving") == 2
    assert "nothing to aim for" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_takes_other_data_and_knows_its_own(run, tmp_path, capsys):
    assert (
        cli("eval", run, "--dataset", write_log(tmp_path / "new.csv", 60, 1), "--horizon", 5) == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert "46 held-out windows" in lines[0] and lines[-1].split()[:3:2] == ["5", "5"]

    data = tfwm.load_dataset(write_log(tmp_path / "own.csv"), **COLUMNS)
    tiny_agent(data).fit(data, updates=1, logdir=tmp_path / "run", verbose=0)
    shutil.move(tmp_path / "own.csv", tmp_path / "moved.csv")
    assert cli("eval", tmp_path / "run") == 2
    assert "own.csv) is gone or has changed" in capsys.readouterr().err
    assert cli("eval", tmp_path / "run", "--dataset", tmp_path / "moved.csv", "--json") == 0
    assert json.loads(capsys.readouterr().out)["windows"] == 80


def test_a_short_episode_of_images_is_scored_in_pixel_levels():
    steps = np.arange(30)
    image = np.broadcast_to(2 * steps[:, None, None], (30, 16, 16)).astype(np.uint8)
    data = tfwm.Dataset.from_arrays({"image": image}, np.zeros((30, 1)))

    def imagine(observations, actions, future_actions, samples, seed):
        return {"observations": {"image": np.zeros((*future_actions.shape[:2], 16, 16))}}

    result = prediction_error(imagine, data, data, horizon=30, seed=0)
    errors = result["prediction_error"]["image"]
    assert (result["context"], result["horizon"]) == (7, 23)
    assert (errors["model"], errors["last_reading"], errors["linear"]) == (58, 46, None)
