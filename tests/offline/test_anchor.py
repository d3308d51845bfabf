"""Chunks as departures from a linear function of the observation."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import tiny_agent
from tests.offline.test_learners import VECTORS, build
from tests.toy_envs import Toy
from tfwm.contracts import Shapes
from tfwm.core.errors import UsageError
from tfwm.offline.anchor import Frame
from tfwm.offline.examples import Decisions


def test_a_frame_restores_what_it_encodes_and_clips_at_the_actions_bounds():
    frame = Frame(tf.constant([[[0.5, -0.5]]]), tf.constant([0.1, 0.5]))
    np.testing.assert_allclose(frame.encode([[[0.7, 0.0]]]), [[[2, 1]]], rtol=1e-5)
    np.testing.assert_allclose(frame.decode([[[2, 1], [9, -9]]]), [[[0.7, 0], [1, -1]]], atol=1e-6)
    np.testing.assert_allclose(
        frame.clip([[[9, 9], [-99, -9], [2, 1]]]), [[[5, 3], [-15, -1], [2, 1]]]
    )


def test_the_anchor_finds_the_line_and_the_size_of_its_errors():
    anchor = build("flow_bc", VECTORS, offline={"relative": True}, updates=600)[0].actor.anchor
    slope, sizes = np.float32([[0.2, 0], [0, 0], [-0.1, 0.1]]), [0.05, 0.2]
    update, rng = tf.function(anchor.update, autograph=False), np.random.default_rng(0)
    for _ in range(600):
        vector = rng.normal(size=(256, 3)).astype(np.float32)
        chunk = np.float32(vector @ slope + 0.1 + rng.normal(0, sizes, (256, 2)))
        chunk[0] = 100
        update(Decisions({"vector": vector}, chunk, np.arange(256) > 0))
    frame = anchor({"vector": tf.eye(3)})
    np.testing.assert_allclose(frame.origin[:, 0], slope + 0.1, atol=0.01)
    np.testing.assert_allclose(frame.unit, sizes, rtol=0.1)


def test_images_alone_have_no_anchor():
    shapes = Shapes(0, (16, 16, 3), 2, (), (0.5,))
    assert build("flow_bc", shapes, offline={"relative": True})[0].actor.anchor is None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["flow_bc", "diffusion_bc"])
def test_small_steps_to_either_side_are_cloned(method):
    rng = np.random.default_rng(0)
    places = rng.uniform(-2, 2, (2000, 1)).astype(np.float32)
    targets = places + rng.choice(np.float32([-0.5, 0.5]), places.shape)
    space, ends = gym.spaces.Box(-10, 10, (1,)), np.ones(2000, bool)
    data = tfwm.Dataset.from_arrays(places, targets, timeouts=ends, action_space=space)
    settings = {method.removesuffix("_bc"): {"units": 32}, "offline": {"relative": True}}
    agent = tfwm.Agent(data, method, updates=800, batch_size=64, holdout=0, **settings)
    agent.fit(data, verbose=0)
    steps = agent.predict(np.ones((200, 1), np.float32), deterministic=False)[0] - 1
    assert np.median(np.abs(np.abs(steps) - 0.5)) < 0.1
    assert 0.25 < np.mean(steps > 0) < 0.75


def test_weights_for_absolute_chunks_are_not_taken_for_relative_ones(tmp_path):
    tiny_agent(Toy(), "flow_bc", offline={"relative": False}).save(tmp_path / "absolute")
    with pytest.raises(UsageError, match="no network"):
        tiny_agent(Toy(), "flow_bc", init_from=str(tmp_path / "absolute"))
