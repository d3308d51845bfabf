import pytest
from gymnasium.spaces import Dict, Discrete

from tests.toy_envs import Base, unit_box
from tfwm.config.auto import warm_up
from tfwm.config.loading import load_config
from tfwm.core.tasks import Task
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions


def prefill(action_space, *presets):
    with open_group(
        Base(action_space=action_space, length=400), EnvOptions(time_limit=400)
    ) as group:
        return warm_up(load_config(presets), [Task("toy", group.spaces)])[0]


@pytest.mark.parametrize(
    ("action_space", "frames"),
    [
        (unit_box(1), 1000),
        (unit_box(12), 2400),
        (unit_box(500), 10_000),
        (Discrete(60), 1000),
        (Dict(joints=unit_box(6), gear=Discrete(3)), 1200),
    ],
)
def test_the_prefill_grows_with_the_continuous_entries(action_space, frames):
    assert prefill(action_space) == frames
    assert prefill(action_space, "dmc_proprio") == 2 * frames


def test_tdmpc2_keeps_its_five_episodes():
    assert prefill(unit_box(12), "tdmpc2") == 2000
