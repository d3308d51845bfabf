"""What an explorer is paid for, and which of its episodes are random."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import tiny_agent
from tests.toy_envs import Toy
from tfwm.behaviors.actor import Rollout
from tfwm.ops.noise import Noise

ROWS = 2000


def random_steps(name, share, steps, sample=True):
    """[steps, ROWS]: where the explorer's action is not its actor's, within one episode."""
    learner = tiny_agent(Toy, name, **{name: {"random_share": share}})._assembly.learner
    explorer, state = learner.behaviors["explore"], learner.model.initial(ROWS)

    @tf.function
    def step(carry, index):
        noise = Noise.from_seed(0).expand(ROWS).split(index)
        action, carry = explorer.act(state, carry, noise, sample=sample)
        own, _ = explorer.actor_critic.act(state, (), noise, sample=sample)
        return tf.reduce_any(tf.abs(action - own) > 1e-6, -1), carry

    carry, differs = explorer.initial(ROWS), []
    for index in range(steps):
        different, carry = step(carry, tf.constant(index))
        differs.append(different.numpy())
    return np.array(differs)


@pytest.mark.parametrize(("name", "share"), [("plan2explore", 0.25), ("model_loss", 0.5)])
def test_a_share_of_episodes_is_random_throughout(name, share):
    random = random_steps(name, share, 100)
    np.testing.assert_allclose(random.mean(1), share, atol=0.04)
    # A new lot comes once in 2,000 steps, and changes the kind with chance 2 p (1 - p).
    switches = np.sum(random[1:] != random[:-1])
    assert switches == pytest.approx(99 * 2 * share * (1 - share), rel=0.5)


@pytest.mark.parametrize(("share", "sample"), [(0, True), (1, False)])
def test_no_share_and_no_sampling_leave_the_actor_alone(share, sample):
    assert not random_steps("plan2explore", share, 2, sample).any()


@pytest.mark.parametrize("name", ["plan2explore", "model_loss"])
@pytest.mark.parametrize(("center", "baseline"), [(True, 3), (False, 0)])
def test_novelty_is_measured_from_its_mean_over_living_steps(name, center, baseline, monkeypatch):
    agent = tiny_agent(Toy, name, **{name: {"center": center, "momentum": 1}})
    explorer = agent._assembly.learner.behaviors["explore"]
    # The second rollout ends with its first move, so the 100 after it does not count.
    novelty, discount = tf.constant([[1.0, 2], [6, 100]]), tf.constant([[1.0, 0], [1, 1]])
    monkeypatch.setattr(explorer, "intrinsic_reward", lambda rollout: novelty)
    with tf.GradientTape() as tape:
        tape.watch(novelty)
        reward = explorer.reward(Rollout(None, None, None, discount))
    np.testing.assert_allclose(reward, novelty - baseline, atol=1e-5)
    # Through the baseline, a gain on all rollouts at once would cancel.
    np.testing.assert_allclose(tape.gradient(reward, novelty), 1, atol=1e-5)
