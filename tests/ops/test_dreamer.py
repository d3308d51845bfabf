"""The Dreamer objectives against values worked out by hand."""

import numpy as np
import pytest
import tensorflow as tf

from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import Style
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import (
    dynamics_gain,
    precision,
    prediction_errors,
    reinforce_gain,
    reward_moments,
    reward_trust,
)
from tfwm.ops.noise import held
from tfwm.ops.returns import lambda_returns


@pytest.mark.parametrize(("from_start", "expected"), [(True, 0.5), (False, -0.5 / 3)])
def test_a_trade_at_a_loss_is_refused_only_by_the_first_return(from_start, expected):
    amount, ones = tf.constant([1.0]), tf.ones([3, 1])
    with tf.GradientTape() as tape:
        tape.watch(amount)
        reward = tf.stack([-1.5 * amount, amount, 0 * amount])  # Pay 1.5 now, and gain 1 later.
        returns = lambda_returns(reward, ones, 0 * ones, 1.0)
        loss = -dynamics_gain(returns, ones, from_start=from_start)
    np.testing.assert_allclose(tape.gradient(loss, amount), [expected], rtol=1e-5)


def test_reinforce_weighs_each_log_probability_by_its_advantage():
    returns, values, log_prob = (tf.constant([[a, b]]) for a, b in ([5.0, 1], [1.0, 3], [-1.0, -2]))
    with tf.GradientTape() as tape:
        tape.watch([returns, log_prob])
        loss = -reinforce_gain(returns, values, log_prob, tf.constant([[1, 0.5]])) / 2
    through_returns, gradient = tape.gradient(loss, [returns, log_prob])
    assert through_returns is None
    np.testing.assert_allclose(gradient, [[-1, 0.25]])


def test_noise_weighs_little_and_what_can_be_predicted_much():
    rng = np.random.default_rng(0)
    noise, known = rng.normal(size=(2, 8, 100)).astype(np.float32)
    vector = tf.stack([noise, known, np.cumsum(0.1 * noise, 1)], -1)
    predicted = tf.stack([0 * noise, known, 0 * noise], -1)
    weights = precision(*prediction_errors(vector, predicted, np.ones((8, 98), bool)))
    np.testing.assert_allclose(weights, [1, 1 / (0.002 + 1 / 785), 1 / (0.012 + 1 / 785)], rtol=0.1)


@pytest.mark.parametrize(
    ("predicted", "reward", "trust"),
    [
        ([1, 2, 6], [1, 2, 6], 1),
        ([2, 2, 5], [1, 2, 6], (1 - 2 / 14) ** 4),
        ([3, 3, 3], [1, 2, 6], 0.03),
        ([6, 2, 1], [1, 2, 6], 0.03),
        ([0, 0, 0], [0, 0, 0], 0.03),
    ],
)
def test_trust_in_a_reward_follows_the_share_that_is_explained(predicted, reward, trust):
    moments = reward_moments(
        np.float32([*predicted, 9]), np.float32([*reward, -9]), np.arange(4) < 3
    )
    assert float(reward_trust(moments)) == pytest.approx(trust)


@pytest.mark.parametrize(("kind", "expected"), [("mean", 5), ("mean_twohot", 5), ("twohot", 0.26)])
def test_a_rare_prize_is_valued_at_its_mean(kind, expected):
    head = ScalarHead(Scope(), 1, [], kind, Style("silu", "none", "glorot"))
    prizes, bias = tf.constant([100.0] + [0] * 19), head.network.output.bias

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(head(tf.zeros([20, 1])).log_prob(prizes))
        bias.assign_sub((0.5 if kind == "mean" else 3) * tape.gradient(loss, bias))

    for _ in range(1500):
        step()
    assert float(head(tf.zeros([1, 1])).mean()[0]) == pytest.approx(expected, rel=0.1)


def test_held_noise_lasts_for_every_power_of_two_and_stays_uniform():
    draws = held(tf.range(64_000), 32).uniform().numpy()
    lengths = np.diff(np.flatnonzero(np.diff(draws)))
    shares = np.bincount(lengths, lengths)[[1, 2, 4, 8, 16, 32]] / lengths.sum()
    np.testing.assert_allclose(shares, 1 / 6, atol=0.03)
    assert np.std(draws) == pytest.approx(12**-0.5, abs=0.01)
