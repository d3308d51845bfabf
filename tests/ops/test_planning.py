"""Hand-computed cases for the arithmetic of TD-MPC2."""

import math

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.two_hot import two_hot_weights
from tfwm.nn.distributions import TwoHot
from tfwm.nn.normalizers import Spread
from tfwm.nn.scope import Scope
from tfwm.ops import planning
from tfwm.ops.noise import Noise
from tfwm.ops.returns import same_episode
from tfwm.ops.tdmpc2_losses import fading_mean
from tfwm.ops.transforms import mish


def test_simnorm_is_a_softmax_within_each_group():
    actual = planning.simnorm(tf.constant([[1.0, 2, 3, 4, 0, 0, 0, 2]]), group=4)
    expected = [0.032059, 0.087144, 0.236883, 0.643914, 0.096255, 0.096255, 0.096255, 0.711235]
    assert_allclose(actual, [expected], atol=1e-5)


def test_mish():
    assert_allclose(mish(tf.constant([-1.0, 1.0])), [-0.303401, 0.865098], atol=1e-5)


@pytest.mark.parametrize(
    ("value", "weights", "decoded"),
    [
        (0.0, {50: 1}, 0),
        (1.0, {53: 0.534264, 54: 0.465736}, 1),
        (-3.5, {42: 0.520387, 43: 0.479613}, -3.5),
        (100.0, {73: 0.924397, 74: 0.075603}, 100),
        (1e6, {100: 1}, 22025.4658),
    ],
)
def test_two_hot_round_trip(value, weights, decoded):
    encoded = two_hot_weights([value], 101, 10, raw=False)[0]
    assert_allclose(encoded, [weights.get(index, 0) for index in range(101)], atol=1e-5)
    assert_allclose(TwoHot(tf.math.log(encoded), 10).mean(), decoded, rtol=1e-4, atol=1e-5)


def test_two_hot_averages_before_it_expands():
    blank = TwoHot(tf.zeros(101), 10)
    assert_allclose([blank.mean(), -blank.log_prob(3.0)], [0, 4.615121], atol=1e-5)
    split = TwoHot(tf.math.log(tf.one_hot(50, 101) + tf.one_hot(60, 101)), 10)
    assert_allclose(split.mean(), 1.718282, rtol=1e-4)


def test_running_scale():
    assert_allclose(Spread(Scope(), floor_first=True)(tf.range(101.0)), 1.89, rtol=1e-5)


def test_refit_on_the_elites():
    actions = tf.constant([[(0.5, 0.2), (-0.5, 0.9), (0.1, 0.24), (0.9, 0.22), (-1, -1)]])
    indices, weights = planning.weigh_elites(tf.constant([[3.0, 1, 2, 4, 0]]), 3, 0.5)
    mean, std = planning.weighted_moments(tf.gather(actions, indices, batch_dims=1), weights)
    assert_array_equal(indices, [[3, 0, 2]])
    assert_allclose(weights, [[0.506480, 0.307196, 0.186324]], atol=1e-5)
    assert_allclose(mean, [[0.628063, 0.217583]], atol=1e-5)
    assert_allclose(std, [[0.307325, 0.013841]], atol=1e-5)


def test_normalised_weights_ignore_the_size_of_the_rewards():
    scores = tf.constant([[3.0, 1, -9], [0.003, 0.001, -9], [2, 2, 2]])
    _, weights = planning.weigh_elites(scores, 2, 1.0, normalize=True)
    best = 1 / (1 + math.exp(-2))  # Two elites lie two stds apart.
    assert_allclose(weights, [[best, 1 - best], [best, 1 - best], [0.5, 0.5]], atol=1e-5)


@pytest.mark.parametrize("normalize", [False, True])
def test_scores_that_are_not_finite_weigh_nothing(normalize):
    scores = tf.constant([[math.nan, -5, math.inf], [math.nan, -math.inf, math.inf]])
    indices, weights = planning.weigh_elites(scores, 2, 0.5, normalize=normalize)
    assert indices[0, 0] == 1
    assert_array_equal(weights, [[1, 0], [0, 0]])


def test_every_plan_lists_each_sequence_once():
    plans = planning.every_plan((2, 3), horizon=2)
    assert plans.shape == np.unique(plans, axis=0).shape == (36, 2, 5)


def test_each_row_draws_its_own_pair_of_distinct_members():
    pairs = planning.random_pair(tf.tile([[0, 1, 2]], [100, 1]), Noise.from_seed(0).expand(100))
    assert {frozenset(pair) for pair in pairs.numpy()} == set(
        map(frozenset, [(0, 1), (0, 2), (1, 2)])
    )


def test_rows_are_reachable_up_to_a_reset_or_padding():
    is_first = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
    is_padding = np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]], bool)
    expected = [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]]
    assert_array_equal(same_episode(is_first | is_padding), expected)


def test_later_steps_fade():
    mean = fading_mean(tf.constant([[1.0, 4, 100]]), [[True, True, False]], rho=0.5)
    assert_allclose(mean, (1 + 2) / 3)


def test_correlated_noise_has_unit_variance_and_a_geometric_covariance():
    mixing = planning.correlate(tf.eye(5)[:, :, None], 0.8).numpy()[..., 0]
    lags = np.abs(np.arange(5)[:, None] - np.arange(5))
    np.testing.assert_allclose(mixing.T @ mixing, 0.8**lags, atol=1e-6)
