"""`cost_limit` and `smoothness`."""

import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import random_replay, tiny_agent, toy_dataset, train_on
from tests.toy_envs import Base, Toy
from tfwm.config.loading import load_config
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import squared_change
from tfwm.ops.planning import roughness
from tfwm.preprocess.costs import CostPenalty
from tfwm.replay.buffer import Replay


class Throttle(Base):
    """Pays the action, and costs its square where it is positive."""

    def act(self, action):
        return float(action[0])

    def step(self, action):
        return *super().step(action)[:4], {"cost": max(0, action[0]) ** 2}


def multipliers(costs, unit=1.0):
    penalty = CostPenalty(Scope(), load_config([], {"cost_limit": 2 * unit}))
    for cost in costs:
        rows = {"cost": [[0, 0.5 * unit]], "recent_cost": [cost * unit], "longest": [50]}
        penalty.update({key: tf.constant(value, tf.float32) for key, value in rows.items()})
        yield float(penalty(0.5 * unit))


def test_the_multiplier_follows_the_excess_in_any_units():
    costs = [np.nan] * 2 + [6] * 9 + [1.6] * 2 + [0] * 9  # It aims at four fifths of the limit.
    values = np.array(list(multipliers(costs)))
    assert values[0] == values[1] == pytest.approx(0.05)
    assert values[11] == pytest.approx(values[12])
    assert (np.diff(values[1:11]) > 0).all() and (np.diff(values[12:]) < 0).all()
    np.testing.assert_allclose(list(multipliers(costs, unit=1e3)), values, rtol=1e-4)


def test_costs_that_swing_must_average_less_to_leave_the_multiplier_where_it_was():
    *_, last = multipliers([0, 0, 0, 3.2] * 10 + [1.6])
    assert last == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("lag", [4, 8])
def test_the_multiplier_settles_within_the_limit_for_a_policy_that_follows_it_late(lag):
    """A stand-in costs 1 at a multiplier of 0.5, and follows it through two lags of episodes."""
    penalty = CostPenalty(Scope(), load_config([], {"cost_limit": 1, "train_every": 3}))

    @tf.function(autograph=False)
    def episode(cost):
        rows = {"cost": tf.ones([1, 1]), "recent_cost": cost, "longest": tf.constant(48.0)}
        tf.while_loop(lambda i: i < 16, lambda i: [penalty.update(rows) or i + 1], [0])
        return tf.math.log(penalty.multiplier)

    critic = actor = np.log(0.05)
    costs = []
    for _ in range(250):
        costs.append(10 / (1 + 9 * np.exp(2 * (actor - np.log(0.5)))))
        critic += (float(episode(tf.constant(np.mean(costs[-5:]), tf.float32))) - critic) / lag
        actor += (critic - actor) / lag
    assert max(costs[60:]) < 1 and min(costs[-20:]) > 0.7


def test_a_limit_needs_costs_and_collection():
    with pytest.raises(tfwm.UsageError, match="no finite number under 'cost'"):
        tiny_agent(Toy(), cost_limit=1).fit(Toy(), steps=5, verbose=0)
    with pytest.raises(tfwm.UsageError, match="a dataset has none"):
        tiny_agent(toy_dataset(), cost_limit=1).fit(toy_dataset(), updates=1, verbose=0)
    for other in ({"expl_behavior": "random"}, {"mppi": {"objective": "a.py:f"}}):
        with pytest.raises(tfwm.UsageError, match="would ignore it"):
            tiny_agent(Throttle, cost_limit=1, **other)


def test_a_limited_run_serves_as_data_and_loads_without_its_limit(tmp_path):
    tiny_agent(Throttle, cost_limit=1).fit(Throttle, steps=30, logdir=tmp_path, verbose=0)
    for agent in (tiny_agent(tfwm.load_dataset(tmp_path)), tfwm.load(tmp_path, cost_limit="none")):
        assert agent._assembly.codecs[0].penalty is None


@pytest.mark.slow
def test_an_agent_spends_about_its_limit_and_imagines_the_true_reward():
    settings = {"batch_size": 16, "actor_critic": {"actor_lr": 3e-3}, "train_every": 2}
    # With 16 units, neither the reward's head nor Q finds a best action between the bounds.
    agent = tiny_agent(Throttle, cost_limit=5, expl_hold=1, network={"units": 64}, **settings)
    agent.fit(Throttle, steps=3600, verbose=0)
    result = agent.evaluate(Throttle)
    assert result["info"]["cost"] < 8 and result["mean_return"] > 4  # Unlimited, both are 20.
    dream = agent.imagine(np.zeros((50, 1, 3)), None, np.full((50, 1, 1), 0.8))
    assert np.mean(dream["rewards"]) == pytest.approx(0.8, abs=0.25)


def test_changes_are_squared_and_summed():
    actions = tf.constant([[[1.0, 0]], [[0, 2]], [[0, 2]]])
    np.testing.assert_array_equal(squared_change(actions), [[0], [5], [0]])
    np.testing.assert_array_equal(roughness(actions[None, None, :, 0], tf.ones([1, 2])), [[6]])


@pytest.mark.slow
@pytest.mark.parametrize("behavior", ["actor_critic", "mppi"])
def test_smoothness_calms_the_actions(behavior):
    env, changes = Toy(), []
    replay, observations = random_replay(env), np.random.default_rng(0).uniform(-1, 1, (20, 9, 3))
    for smoothness in (0, 100):
        agent = tiny_agent(env, behavior=behavior, smoothness=smoothness, jit=True)
        state, actions = None, []
        train_on(agent, replay, 450)  # By then the free policy steers.
        for observation in observations:
            action, state = agent.predict(observation, state)
            actions.append(action)
        changes.append(np.abs(np.diff(actions, axis=0)).mean())
    assert changes[0] > 0.1 and changes[1] < changes[0] / 2


def test_episodes_count_towards_the_multiplier_only_once_learning_has_begun():
    assembly = tiny_agent(Throttle(), cost_limit=1)._assembly
    replay, rng = Replay(assembly.tasks[0].spaces, 100, 1), np.random.default_rng(0)

    def recent_cost_after_an_episode(cost):
        rows = replay.spaces.blank_rows(2, 1)
        rows["is_first"][0], rows["is_last"][1], rows["cost"][1] = True, True, cost
        replay.extend(rows)
        return assembly.sample([[replay]], rng)[0]["recent_cost"][0]

    assert np.isnan([recent_cost_after_an_episode(9), recent_cost_after_an_episode(9)]).all()
    assembly.draw([[replay]], rng)
    assert recent_cost_after_an_episode(2) == 2
