"""An action means the same value wherever the weights go."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tfwm
from tests.helpers import tiny_agent
from tests.toy_envs import Base, Box
from tfwm.core.spaces import Leaf, Spaces
from tfwm.nn.scope import Scope
from tfwm.preprocess.actions import ActionCodec

READINGS = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)


class Valve(Base):
    def __init__(self, low, high):
        super().__init__(action_space=Box(low, high, (1,), np.float32))
        self.received = []

    def act(self, action):
        self.received.append(action[0])
        return 1.0


def log_of(low, high):
    actions = np.linspace(low, high, len(READINGS))[:, None]
    return tfwm.Dataset.from_arrays(READINGS, actions, READINGS[:, 0])


def scale_of(agent):
    return [float(end[0]) for end in agent._assembly.codecs[0].actions.scale]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The folder of an agent that has learned from actions of 0.2 to 0.5, and what it does."""
    agent = tiny_agent(log_of(0.2, 0.5), "flow_bc", discount=0.9)
    folder = tmp_path_factory.mktemp("source")
    agent.fit(log_of(0.2, 0.5), updates=1, verbose=0)
    agent.save(folder)
    agent.save_weights(folder / "agent.weights.h5")
    return folder, agent, agent.predict(READINGS)[0]


@pytest.mark.parametrize(
    ("way", "low", "high"),
    [("init_from", -2, 2), ("init_from", 0, 0.35), ("file", -2, 2), ("list", 0.35, 9)],
)
def test_copied_weights_act_as_before_within_the_tasks_bounds(way, low, high, source):
    folder, original, actions = source
    start = str(folder) if way == "init_from" else ""
    agent = tiny_agent(Valve(low, high), "flow_bc", discount=0.9, init_from=start)
    if way == "file":
        agent.load_weights(folder / "agent.weights.h5")
    if way == "list":
        agent.set_weights(original.get_weights())
    assert_allclose(agent.predict(READINGS)[0], actions.clip(low, high), atol=1e-6)


def test_an_evaluation_sends_the_same_values_to_any_task(source):
    wide, narrow = Valve(-2, 2), Valve(0, 0.3)
    for env in (wide, narrow):
        source[1].evaluate(env, episodes=1)
    assert min(wide.received) >= np.float32(0.2) and 0.3 < max(wide.received) <= 0.5
    assert_allclose(narrow.received, np.minimum(wide.received, 0.3), atol=1e-6)


def test_a_trained_agent_refuses_to_learn_in_a_range_that_it_cannot_reach(source, tmp_path):
    _, agent, actions = source
    with pytest.raises(tfwm.UsageError, match=r"0\.2 to 0\.5, so it cannot reach the 0\.2 to 2"):
        agent.fit(log_of(0.3, 2), updates=1, verbose=0)
    assert_array_equal(agent.predict(READINGS)[0], actions)
    plant = Valve(-2, 2)
    tiny_agent(Valve(-1, 1)).save(tmp_path)
    with pytest.raises(tfwm.UsageError, match="cannot reach the -2 to 2"):
        tiny_agent(plant, init_from=str(tmp_path)).fit(plant, steps=5, verbose=0)
    assert not plant.received


def test_an_untrained_agent_takes_the_bounds_of_the_task():
    agent, plant = tiny_agent(log_of(0.2, 0.5)), Valve(-2, 2)
    agent.fit(plant, steps=30, verbose=0)
    drawn = agent.predict(READINGS, deterministic=False)[0]
    assert scale_of(agent) == [-2, 2] and drawn.min() < -1 and drawn.max() > 1


def test_bounds_that_the_data_nearly_reached_are_stretched(source):
    agent = tiny_agent(Valve(0.19, 0.45), "flow_bc", init_from=str(source[0]))
    agent.fit(log_of(0.2, 0.4), updates=0, verbose=0)
    assert scale_of(agent) == pytest.approx([0.19, 0.5])


@pytest.mark.parametrize("seed", range(5))
def test_decoding_undoes_encoding_under_any_scale(seed):
    rng = np.random.default_rng(seed)
    low, high = np.sort(rng.normal(0, 10, (2, 2)), axis=0)
    push = Leaf(("push",), "vector", (2,), "float32", tuple(low), tuple(high))
    gear = Leaf(("gear",), "discrete", (), "int64", (1,), (3,))
    reading = Leaf((), "vector", (1,), "float32")
    codec = ActionCodec(Spaces((reading,), (push, gear)), Scope())
    for variable, end in zip(codec.scale, np.sort(rng.normal(0, 10, (2, 2)), axis=0), strict=True):
        variable.assign(np.float32(end))
    action = np.float32(np.c_[rng.integers(1, 4, 50), rng.normal(0, 10, (50, 2))])
    expected = action.clip(codec.low, codec.high)
    assert_allclose(codec.decode(codec.encode(tf.constant(action))), expected, atol=1e-4)


def test_a_model_of_a_log_tells_apart_actions_beyond_those_in_it():
    agent = tiny_agent(log_of(0.2, 0.5))
    futures = agent.imagine(READINGS[:1], None, [[[0.5]], [[0.9]]])["observations"]
    assert np.abs(futures[0] - futures[1]).max() > 1e-3


def test_networks_are_not_copied_to_pixels_of_another_range(tmp_path):
    def env(high):
        return Base(Box(0, high, (16, 16, 3), np.uint8))

    tiny_agent(env(255)).save(tmp_path)
    with pytest.raises(tfwm.UsageError, match=r"pixels of 0 to 255, but .* declares 0 to 1"):
        tiny_agent(env(1), init_from=str(tmp_path))
