import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv

from benchmarks.problems import SparseStage, Stage
from tests.helpers import ROOT, random_replay, tiny_agent
from tests.toy_envs import Base
from tests.train.probe import PROBE
from tfwm.envs.goals import find_goal_reward
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
from tfwm.replay.buffer import Replay
from tfwm.replay.hindsight import ACHIEVED, DESIRED, Hindsight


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


class Reach(Base):
    """Pays -1 until it is within 0.5 of `goal`, through `pay(reward, action)`."""

    def __init__(self, goal=50, ends=False, pay=lambda reward, action: reward):
        place = Box(-99, 99, (1,))
        super().__init__(Dict(achieved_goal=place, desired_goal=place))
        self.goal, self.ends, self.pay = np.float32([goal]), ends, pay

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.5)

    def start(self):
        self.place = np.zeros(1, np.float32)

    def observe(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}

    def act(self, action):
        self.place = self.place + action
        return self.pay(self.compute_reward(self.place, self.goal, {}), action[0])

    def is_terminal(self):
        return self.ends and self.compute_reward(self.place, self.goal, {}) == 0


class DeclaredEnd(Reach):
    def compute_terminated(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info) == 0


def relabelled(env):
    """The steps of a batch, which are at their goal, and whether any has a new goal."""
    replay = random_replay(env, 400)
    hindsight = Hindsight.if_possible(find_goal_reward(env), 0.8, replay.spaces)
    rng = np.random.default_rng(0)
    rows = hindsight(replay.sample(64, 40, rng), 16, rng)
    goes_on = ~rows["is_first"][:, 1:]
    assert not (rows["is_last"][:, :-1] & goes_on).any()
    assert not np.diff(rows[DESIRED], axis=1)[goes_on].any()
    steps = {key: column[~rows["is_first"]] for key, column in rows.items()}
    at_goal = np.abs(steps[ACHIEVED] - steps[DESIRED])[:, 0] <= 0.5
    return steps, at_goal, (steps[DESIRED] != env.unwrapped.goal).any()


@pytest.mark.parametrize(
    ("env", "pay", "relabels"),
    [
        (wrappers.TransformReward(Reach(), lambda r: 10 * r), lambda r, a: 10 * r, True),
        (wrappers.ClipReward(Reach(), -0.5, 0), lambda r, a: r / 2, True),
        (None, lambda r, a: r - 0.3 * a**2, True),
        (None, lambda r, a: 10 * r, False),
        (None, lambda r, a: r / 2, False),
        (None, lambda r, a: r + 1, False),
        (None, lambda r, a: 2 * r - 0.3 * a**2, False),
    ],
)
@pytest.mark.parametrize("goal", [2, 50])
def test_only_rewards_that_the_task_could_pay_are_trained_on(env, pay, relabels, goal, caplog):
    env = env or Reach(pay=pay)
    env.unwrapped.goal = np.float32([goal])
    steps, at_goal, changed = relabelled(env)
    np.testing.assert_allclose(
        steps["reward"], pay(at_goal - 1.0, steps["action"][:, 0]), atol=1e-6
    )
    assert changed == relabels == ("Hindsight is off" not in caplog.text)
    assert not steps["is_terminal"].any()


@pytest.mark.parametrize("env", [Reach(2, ends=True), DeclaredEnd(50, ends=True)])
def test_a_relabelled_success_ends_the_episode_where_a_real_one_does(env):
    steps, at_goal, changed = relabelled(env)
    assert changed and at_goal.mean() > 0.03
    np.testing.assert_array_equal(steps["is_terminal"], at_goal)
    np.testing.assert_array_equal(steps["reward"], at_goal - 1.0)


def test_repeated_actions_are_not_taken_for_another_reward(caplog):
    env = Stage()
    group, ended = open_group(env, EnvOptions(action_repeat=4)), True
    replay = Replay(group.spaces, 300, 1)
    for seed in range(300):
        action = np.zeros([1, 2]) if ended else env.reference()[None]
        rows, _ = group.step(np.float32(action), {0: seed} if ended else {})
        replay.add(rows)
        ended = rows["is_last"][0]
    rng = np.random.default_rng(0)
    hindsight = Hindsight.if_possible(find_goal_reward(env), 1, group.spaces)
    rows = hindsight(replay.sample(16, 48, rng), 16, rng)
    expected = 4 * env.compute_reward(rows[ACHIEVED], rows[DESIRED], {}) * ~rows["is_first"]
    np.testing.assert_allclose(rows["reward"], expected, atol=1e-5)
    assert not caplog.text


def test_a_bonus_that_compute_reward_lacks_stops_relabelling():
    assert not relabelled(Reach(2, ends=True, pay=lambda r, a: r or 100))[2]


def test_wrappers_that_change_rewards_in_unknown_ways_are_named(caplog):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    assert find_goal_reward(Doubled(Reach())) is None and "Doubled" in caplog.text
    Doubled.compute_reward = lambda self, *goals: 2 * self.env.compute_reward(*goals)
    assert find_goal_reward(Doubled(Reach()))(np.zeros(1), np.ones(1), {}) == -2
    members = SyncVectorEnv([Reach] * 2)
    assert open_group(wrappers.vector.NormalizeReward(members), EnvOptions()).goal_reward() is None


def test_a_reward_that_needs_info_turns_hindsight_off(caplog):
    spaces = random_replay(Stage(), 1).spaces
    assert Hindsight.if_possible(lambda _, goal, info: info["grip"], 1, spaces) is None
    assert "grip" in caplog.text


def test_workers_have_the_reward_too():
    with open_group(f"{ROOT}/benchmarks/problems.py:Stage", EnvOptions(), 2) as group:
        assert group.goal_reward()(np.zeros(2), np.array([3, 4]), {}) == -5


@pytest.mark.parametrize(("share", "succeeds"), [(0.5, True), (0, False)])
def test_a_run_relabels_its_batches_but_not_its_replay(share, succeeds):
    agent = tiny_agent(SparseStage, hindsight=share, prefill=100, method=PROBE[1])
    agent.fit(SparseStage, steps=60, verbose=0)
    (replay,) = agent._trainer.replays
    for rows, expected in (
        (replay.sample(50, 6, np.random.default_rng(0)), succeeds),
        (replay.read(0, replay.added), False),
    ):
        assert (np.mean(rows["reward"][~rows["is_first"]] == 0) > 0.04) == expected
