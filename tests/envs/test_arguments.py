import functools
import importlib.util
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from tests.toy_envs import Base
from tfwm.core.errors import UsageError
from tfwm.envs.arguments import read_arguments
from tfwm.envs.factory import construct, make_task
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions


def test_every_copy_gets_the_same_arguments_here_and_in_workers():
    arguments = {
        "pay": {0: 1.0, (1, 2): [3, (4,)]},
        "size": (3, 4),
        "gains": np.array([[1, 2]], np.int16),
        "limits": [float("nan"), float("inf"), None],
        "file": Path("maps/a.txt"),
        "word": "north",
    }
    expected = repr(arguments)
    for count in (1, 1, 2):
        with open_group("tests.toy_envs:Echo", EnvOptions(task_args=arguments), count) as group:
            rows, _ = group.step(np.zeros((count, 1), np.float32), dict.fromkeys(range(count), 0))
        seen = [row.astype(np.uint8).tobytes().decode().strip() for row in rows["obs"]]
        assert seen == [expected] * count


class Parent(Base):
    def __init__(self, windy=True, country="se"):
        super().__init__()
        self.windy, self.country = windy, country


class Child(Parent):
    def __init__(self, icy=False, **rest):
        super().__init__(**rest)
        self.icy = icy


@pytest.mark.parametrize("constructor", [Child, functools.partial(Child, icy=True)])
def test_words_reach_a_base_class_as_booleans(constructor):
    env = construct(constructor, {"icy": "Off", "windy": "no", "country": "no"}, "Child")
    assert (env.icy, env.windy, env.country) == (False, False, "no")


def make(
    required: bool,
    default=False,
    choice="on",
    plain=None,
    pair=(True, False),
    settings={"fog": True, "lights": "on"},  # noqa: B006
    **rest,
):
    pass


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("default", "yes", True),
        ("default", "NO", False),
        ("default", "soft", "soft"),
        ("choice", "off", "off"),
        ("plain", False, False),
        ("pair", ["no", "yes"], [False, True]),
        ("settings", {"fog": "off", "lights": "off"}, {"fog": False, "lights": "off"}),
    ],
)
def test_words_take_the_type_of_the_default(name, given, expected):
    assert read_arguments(make, {name: given}, "make") == {name: expected}


@pytest.mark.parametrize("given", ["no", "On", "false", {"a": "no"}, [1, "off"]])
@pytest.mark.parametrize("name", ["required", "plain", "unknown"])
def test_a_word_that_could_be_either_is_refused(name, given):
    with pytest.raises(UsageError, match=rf"task_args\.{name}.*Write true or false"):
        read_arguments(make, {name: given}, "make")


def test_registered_tasks_read_booleans(monkeypatch):
    lake = make_task("gym_FrozenLake-v1", EnvOptions(task_args={"is_slippery": "no"}))
    assert len(lake.unwrapped.P[0][0]) == 1
    spec = gymnasium.envs.registration.EnvSpec(
        "Windy-v0", lambda **arguments: Parent(**arguments), kwargs={"windy": True}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert make_task("gym_Windy-v0", EnvOptions(task_args={"windy": "no"})).unwrapped.windy is False


def test_crafter_reads_booleans():
    env = make_task("crafter_reward", EnvOptions(task_args={"reward": "off"}))
    assert env.unwrapped._game._reward is False


def test_control_reads_booleans():
    if not importlib.util.find_spec("dm_control"):
        pytest.skip("needs dm_control")
    options = EnvOptions(task_args={"environment_kwargs": {"flat_observation": "no"}})
    env = make_task("dmc_cartpole_balance", options)
    assert list(env.observation_space) == ["position", "velocity"]
