import numpy as np
import pytest
import tensorflow as tf

from tfwm.ops.dreamer_losses import barlow_twins, disagreement
from tfwm.ops.returns import lambda_returns, survival
from tfwm.ops.transforms import mish, percentiles, symexp, symlog


def column(*values):
    return tf.constant(values, tf.float32)[:, None]


@pytest.mark.parametrize(
    ("lambda_", "expected"),
    [(0.95, [3.194583, 2.4615, 5.6]), (0.0, [2.8, 1.35, 5.6]), (1.0, [3.268, 2.52, 5.6])],
)
def test_lambda_returns_match_worked_values(lambda_, expected):
    returns = lambda_returns(column(1, 0, 2), column(0.9, 0.45, 0.9), column(2, 3, 4), lambda_)
    np.testing.assert_allclose(returns[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 2, 5, 16, 17, 63])
def test_lambda_returns_equal_the_plain_recursion(length):
    reward, discount, value, lambda_ = np.random.default_rng(length).random(
        (4, length, 3), np.float32
    )
    expected, later = np.zeros_like(reward), value[-1]
    for t in reversed(range(length)):
        later = expected[t] = reward[t] + discount[t] * (
            (1 - lambda_[t]) * value[t] + lambda_[t] * later
        )
    actual = lambda_returns(*map(tf.constant, (reward, discount, value, lambda_)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_survival_multiplies_the_discounts_before_each_state():
    weights = survival(column(0.9, 0.9, 0.45))
    np.testing.assert_allclose(weights[:, 0], [1, 0.9, 0.81, 0.3645], rtol=1e-6)
    np.testing.assert_array_equal(survival(tf.zeros([0, 2])), [[1, 1]])


def test_symlog_and_its_inverse():
    x = tf.constant([-10.0, 0, 0.5, 100])
    np.testing.assert_allclose(symlog(x), [-2.397895, 0, 0.405465, 4.615121], atol=1e-5)
    np.testing.assert_allclose(symexp(symlog(x)), x, rtol=1e-5)


def test_symexp_has_a_gradient_at_zero():
    x = tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = symexp(x)
    assert tape.gradient(y, x) == 1


def test_mish_equals_its_definition():
    x = np.linspace(-30, 30, 121)
    expected = x * np.tanh(np.logaddexp(0, x))
    np.testing.assert_allclose(mish(tf.constant(x, tf.float32)), expected, atol=1e-5)


def test_percentiles_equal_numpys():
    values = np.random.default_rng(0).normal(size=(7, 13)).astype(np.float32)
    actual = percentiles(tf.constant(values), 5, 95, 100)
    np.testing.assert_allclose(actual, np.percentile(values, [5, 95, 100]), rtol=1e-5)


def test_disagreement_divides_by_the_number_of_members():
    members = tf.constant([[[0.0, 1]], [[1, 1]], [[2, 4]]])
    np.testing.assert_allclose(disagreement(members), [1.115355], atol=1e-5)


def test_barlow_twins_matches_a_worked_value():
    x, y = [[1.0, 2], [2, 1], [3, 5], [4, 3]], [[1.0, 0], [3, 1], [2, 4], [5, 2]]
    np.testing.assert_allclose(barlow_twins(tf.constant(x), tf.constant(y)), 0.254480, atol=1e-5)
