"""Chunks that continue the actions which are still under way."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import tiny_agent
from tests.offline.test_learners import SCALAR, build
from tfwm.config.loading import load_config
from tfwm.offline.latency import Prefix, late_controller
from tfwm.ops.noise import Noise
from tfwm.train.delay import Delay


def test_a_prefix_is_shown_clean_and_is_not_predicted():
    prefix = Prefix.of(tf.fill([2, 4], 7.0), tf.constant([0, 1]), action_size=2)
    x = tf.Variable([[1.0, 2, 3, 4]] * 2)
    with tf.GradientTape(persistent=True) as tape:
        shown, loss = prefix.show(x[:, None])[:, 0], prefix.mean_of_rest(x)
    assert shown.numpy().tolist() == [[1, 2, 3, 4, 0, 0, 0, 0], [7, 7, 3, 4, 1, 1, 0, 0]]
    assert loss.numpy().tolist() == [2.5, 3.5]
    assert tape.gradient(shown, x).numpy().tolist() == [[1, 1, 1, 1], [0, 0, 1, 1]]
    assert tape.gradient(loss, x).numpy().tolist() == [[0.25] * 4, [0, 0, 0.5, 0.5]]


def test_each_chunk_is_given_the_last_actions_and_goes_on_after_them():
    prefixes = []

    def predict(observation, noise, prefix):
        prefixes.append(np.rint(100 * prefix.chunk[prefix.known > 0]).tolist())
        return (10 * len(prefixes) + tf.range(5.0)[None]) / 100

    config = load_config(["flow_bc"], {"offline": {"chunk": 5, "execute": 2, "latency": 3}})
    controller = late_controller(predict, SCALAR, config.offline)
    carry, action, taken = controller.initial(1), tf.zeros([1, 1]), []
    for _ in range(8):
        action, carry = controller.act(carry, {}, action, None)
        taken.append(round(100 * float(action[0, 0])))
    assert taken == [10, 11, 22, 23, 33, 34, 43, 44]
    assert prefixes == [[], [10, 11], [11, 22, 23], [23, 33, 34]]


@pytest.mark.parametrize("method", ["flow_bc", "diffusion_bc"])
def test_only_the_known_part_of_a_prefix_steers_a_sample(method):
    actor = build(method, SCALAR, offline={"chunk": 3, "latency": 2})[0].actor
    chunks = tf.constant([[0.5, 0, 0], [0.5, 1, 1], [-0.5, 0, 0]])
    prefix, same = Prefix.of(chunks, tf.ones(3, tf.int32), 1), Noise(tf.fill([3], 5))
    drawn = actor.sample({"vector": tf.zeros([3, 3])}, 1, same, prefix)[:, 0, 1:]
    np.testing.assert_allclose(drawn[0], drawn[1], atol=1e-6)
    assert not np.allclose(drawn[0], drawn[2], atol=1e-3)


def test_a_delay_repeats_each_episodes_first_observation():
    delay, seen = Delay(2), []
    for time in range(7):
        rows = delay({"obs": np.full([2, 1], time), "is_first": np.array([0, 3]) == time})
        seen.append(rows["obs"][:, 0])
    assert np.transpose(seen).tolist() == [[0, 0, 0, 1, 2, 3, 4], [0, 0, 0, 3, 3, 3, 4]]


class Clock(gym.Env):
    """Shows the time, and pays for an action that tells it."""

    observation_space = action_space = gym.spaces.Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        right = abs(action[0] - (self.time - 1)) < 0.5
        return np.float32([self.time]), float(right), False, self.time == 8, {}


@pytest.mark.slow
def test_a_tolerant_policy_acts_on_time_from_old_observations():
    times = np.tile(np.arange(10, dtype=np.float32), 20)[:, None]
    data = tfwm.Dataset.from_arrays(times, times, timeouts=times[:, 0] == 9)
    settings = {"offline": {"chunk": 4, "execute": 2, "latency": 2}, "batch_size": 64, "jit": True}
    flow = {"units": 32, "steps": 5, "lr": 0.01}
    agent = tiny_agent(Clock, "flow_bc", flow=flow, updates=1000, holdout=0, **settings)
    agent.fit(data, verbose=0)
    state, actions = None, []
    for seen in [0, 0, 0, 1, 2, 3, 4, 5]:
        action, state = agent.predict([seen], state)
        actions.append(action[0])
    np.testing.assert_allclose(actions, range(8), atol=0.5)
    assert agent.evaluate(Clock, episodes=2)["mean_return"] >= 7  # Evaluation adds the delay.


@pytest.mark.parametrize(
    ("method", "chunk", "message"),
    [
        ("flow_bc", 3, "Raise offline.chunk from 3 to 4"),
        *((name, 4, "Use flow_bc or diffusion_bc") for name in ("idql", "q_chunking", "ranking")),
    ],
)
def test_a_latency_that_cannot_be_met_is_refused(method, chunk, message):
    with pytest.raises(tfwm.UsageError, match=message):
        build(method, offline={"chunk": chunk, "execute": 2, "latency": 2})
