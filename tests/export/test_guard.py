import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.export.test_export import build
from tests.helpers import tiny_agent
from tests.toy_envs import Base, Box, Toy
from tfwm.export.guard import guarded_step

READINGS = np.float32([[0.1, 0.2, 0.3], [-0.9, 0.5, 0.7], [0.4, -0.6, 0.0]])


def step(agent, readings, state, first=False):
    inputs = {"obs": tf.constant(readings)}, tf.constant(state), tf.fill([len(state)], first)
    outputs = guarded_step(agent._assembly.policy("evaluate"), *inputs)
    return [output.numpy() for output in outputs]


def spoil(readings):
    return np.where([[0, 0, 0], [1, 0, 0], [0, 0, 1]], np.float32([np.nan, 0, np.inf]), readings)


def test_a_world_model_coasts_on_its_prediction_and_other_rows_are_untouched():
    agent = build("actor")[0]
    before = agent.predict(READINGS)[1]
    action, state, fault = step(agent, spoil(READINGS), before)
    assert fault.tolist() == [False, True, True] and np.isfinite(state).all()
    expected_action, expected = agent.predict(READINGS, before)
    assert_allclose(action[0], expected_action[0], atol=1e-5)
    assert_allclose(state[0], expected[0], atol=1e-5)
    assert_array_equal(step(agent, spoil(-READINGS), before)[1][1:], state[1:])
    # The recurrent part follows from the last state and action alone.
    carry = agent._assembly.policy("evaluate").carry
    assert_allclose(carry(state).model.deter, carry(expected).model.deter, atol=1e-5)
    assert np.abs(carry(state).model.deter - carry(before).model.deter).max() > 0.01


def test_a_policy_without_a_model_repeats_its_action_and_keeps_its_state():
    agent = build("diffusion")[0]
    last, before = agent.predict(READINGS)
    action, state, fault = step(agent, spoil(READINGS), before)
    assert fault.tolist() == [False, True, True]
    assert_allclose(action[1:], last[1:], atol=1e-6)
    assert_array_equal(state[1:], before[1:])
    assert (state[0] != before[0]).any()


def test_at_an_episodes_start_a_bad_entry_is_taken_at_its_mean():
    agent, mean = build("actor")[0], np.float32([0.8, 0.0, -0.7])
    agent._assembly.codecs[0].observations.moments["obs"].mean.assign(mean)
    stale, readings = agent.predict(READINGS)[1], spoil(READINGS)
    _, state, fault = step(agent, readings, stale, first=True)
    expected = agent.predict(np.where(np.isfinite(readings), readings, mean))[1]
    assert_allclose(state, expected, atol=1e-5)
    assert fault.tolist() == [False, True, True]


@pytest.mark.parametrize("first", [False, True])
def test_a_finite_reading_that_overflows_is_a_fault_too(first):
    agent = tiny_agent(Toy(), "tdmpc2", behavior="actor_critic")
    for name, variable in agent._assembly.scope.variables.items():
        if name.startswith("model/encoder") and variable.shape.rank == 2:
            variable.assign(tf.ones_like(variable))
    last, before = agent.predict(READINGS)
    action, state, fault = step(agent, np.full_like(READINGS, 3e38), before, first)
    assert fault.all()
    assert_allclose(action, 0 if first else last, atol=1e-6)
    assert_array_equal(state, 0 if first else before)


def test_a_byte_outside_its_declared_range_is_a_fault():
    agent = tiny_agent(Base(Box(0, 1, (16, 16), np.uint8)))
    maps = np.ones([2, 16, 16], np.uint8)
    before = agent.predict(maps)[1]
    maps[1, 3, 4] = 255
    _, state, fault = step(agent, maps, before, first=True)
    assert fault.tolist() == [False, True]
    assert_allclose(state, before, atol=1e-5)
