"""Measured inputs that are not ours to set: stored behind the actions, and shown apart."""

import dataclasses
import json

import gymnasium
import numpy as np
import pandas as pd
import pytest

import tfwm
from tfwm.cli.data import info
from tfwm.core.spaces import Spaces, bounds
from tfwm.datasets.dataset import conform, merge, relabel

COLUMNS = {"observation": "room", "action": "heat", "disturbance": ["sun", "outside (°C)"]}
FRAME = pd.DataFrame(
    {"room": [20, 21, 22], "outside (°C)": [-5, -6, -7], "heat": [1, 2, 3], "sun": [70, 80, 90]}
)


@pytest.fixture
def path(tmp_path):
    FRAME.to_csv(tmp_path / "room.csv", index=False)
    return tmp_path / "room.csv"


def test_a_rows_disturbances_follow_its_action_into_the_next_row(path):
    data = tfwm.load_dataset(path, **COLUMNS)
    assert data._table.column("obs")[:3].tolist() == [[20], [21], [22]]
    assert data._table.column("action")[:3].tolist() == [[0, 0, 0], [1, 70, -5], [2, 80, -6]]
    assert (data.spaces.disturbances, data.spaces.action_size) == (2, 3)
    assert data.spaces.disturbance.elements == ("sun", "outside (°C)")
    assert data._file[1]["disturbance"] == ["sun", "outside (°C)"]


@pytest.mark.parametrize("action", ["heat", {"zone": "heat"}])
def test_the_controls_are_the_action_of_the_same_log_without_disturbances(path, action):
    spaces = tfwm.load_dataset(path, **COLUMNS | {"action": action}).spaces
    stored = Spaces.from_json(json.loads(json.dumps(spaces.to_json())))
    assert stored.controls() == tfwm.load_dataset(path, observation="room", action=action).spaces
    assert stored.controls().action[0].elements == ("heat",)


def test_arrays_keep_their_choices_beside_whole_disturbances():
    data = tfwm.Dataset.from_arrays(
        np.zeros((2, 1)), [1, 0], action_space=gymnasium.spaces.Discrete(3), disturbances=[7, 9]
    )
    assert data._table.column("action").tolist() == [[0, 0], [1, 7], [0, 9]]
    assert data.spaces.is_choice.tolist() == [True, False]
    assert np.array(bounds(data.spaces.action)).tolist() == [[0, 7], [2, 9]]
    with pytest.raises(tfwm.UsageError, match=r"'disturbances' .* has 3 rows"):
        tfwm.Dataset.from_arrays(np.zeros((2, 1)), [1, 0], disturbances=[7, 8, 9])


def test_disturbances_beyond_the_training_data_are_never_clipped():
    data, warmer = (tfwm.load_dataset(x, **COLUMNS) for x in (FRAME, FRAME + 100))
    spaces = dataclasses.replace(data.spaces, bounds_from_data=False)
    assert conform(warmer, spaces, "a", "b")._table.column("action")[1].tolist() == [3, 170, 95]
    assert spaces.nest_action(np.array([9.0, 170, 95]))["disturbance"].tolist() == [170, 95]
    assert merge([data, warmer]).spaces.disturbance.high == (190, 95)


def test_a_reward_function_gets_the_action_alone(tmp_path):
    (tmp_path / "cost.py").write_text("def f(observation, action):\n    return action.sum()\n")
    data = relabel(tfwm.load_dataset(FRAME, **COLUMNS), f"{tmp_path}/cost.py:f")
    assert data._table.column("reward").tolist() == [0, 1, 2, 3]


def test_data_info_shows_them_apart(path, capsys):
    info(str(path), True, COLUMNS)
    summary = json.loads(capsys.readouterr().out)
    assert summary["action"]["action"]["columns"] == ["heat"]
    assert summary["disturbance"]["columns"] == ["sun", "outside (°C)"]
    info(str(path), False, COLUMNS)
    assert "[1, 3]: heat\ndisturbance  vector [2]: sun, outside (°C)" in capsys.readouterr().out


def test_mistaken_roles_are_refused():
    with pytest.raises(tfwm.UsageError, match="'room' is named as an observation and as a dist"):
        tfwm.load_dataset(FRAME, **COLUMNS | {"disturbance": "room"})
    plain = tfwm.load_dataset(FRAME, observation="room", action=["heat", "sun", "outside (°C)"])
    with pytest.raises(tfwm.UsageError, match=r"log has 0 disturbance.*the agent has 2"):
        conform(plain, tfwm.load_dataset(FRAME, **COLUMNS).spaces, "log", "the agent")
