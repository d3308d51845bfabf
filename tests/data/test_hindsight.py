import numpy as np
import pytest

from benchmarks.problems import SparseStage, Stage
from tests.helpers import ROOT, random_replay, tiny_agent
from tfwm.data.hindsight import ACHIEVED, DESIRED, Hindsight
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions


def one_at_a_time(achieved, desired, info):
    return info.get("bonus", 0) - float(np.linalg.norm(achieved - desired))


def batches_only(achieved, desired, info):
    return -np.linalg.norm(achieved - desired, axis=1)


@pytest.mark.parametrize("reward", [batches_only, one_at_a_time])
def test_each_episode_gets_one_goal_that_it_achieved_and_the_reward_for_it(reward):
    replay = random_replay(Stage(), 400)
    rows = replay.sample(40, 60, np.random.default_rng(0))
    result = Hindsight.if_possible(reward, 0.5, replay.spaces)(rows, 30, np.random.default_rng(0))
    expected = Stage().compute_reward(result[ACHIEVED], result[DESIRED], {}) * ~result["is_first"]
    assert result["is_terminal"].any()  # A crash, whose penalty no goal changes.
    np.testing.assert_allclose(result["reward"], expected - 50 * result["is_terminal"], atol=0.03)

    changed = (result[DESIRED] != rows[DESIRED][:, :30]).any(-1)
    assert not changed[result["is_terminal"]].any() and 0.3 < changed.mean() < 0.7
    assert not np.diff(result[DESIRED], axis=1)[~result["is_first"][:, 1:]].any()
    episode = np.cumsum(rows["is_first"], 1)
    for window, step in np.argwhere(changed):
        visited = rows[ACHIEVED][window, episode[window] == episode[window, step]]
        assert (visited == result[DESIRED][window, step]).all(-1).any()


def test_a_reward_that_needs_info_turns_hindsight_off(caplog):
    spaces = random_replay(Stage(), 1).spaces
    assert Hindsight.if_possible(lambda _, goal, info: info["grip"], 1, spaces) is None
    assert "grip" in caplog.text


def test_workers_have_the_reward_too():
    with open_group(f"{ROOT}/benchmarks/problems.py:Stage", EnvOptions(), 2) as group:
        assert group.goal_reward()(np.zeros(2), np.array([3, 4]), {}) == -5


@pytest.mark.parametrize(("share", "succeeds"), [(0.5, True), (0, False)])
def test_a_run_relabels_its_batches_but_not_its_replay(share, succeeds):
    agent = tiny_agent(SparseStage, hindsight=share, prefill=100)
    agent.fit(SparseStage, steps=60, verbose=0)
    (replay,) = agent._trainer.replays
    for rows, expected in (
        (replay.sample(50, 6, np.random.default_rng(0)), succeeds),
        (replay.read(0, replay.added), False),
    ):
        assert (np.mean(rows["reward"][~rows["is_first"]] == 0) > 0.04) == expected
