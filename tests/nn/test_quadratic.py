"""The quadratic programs, beside NumPy's and SciPy's answers."""

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

from tfwm.nn.quadratic import Limits, convexified, derivatives, inverse, minimize, probes


def batch(*arrays):
    return [tf.constant([x], tf.float32) for x in arrays]


def test_a_badly_conditioned_matrix_is_inverted():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0]
    matrix = basis * np.geomspace(1e3, 0.1, 12) @ basis.T
    assert_allclose(matrix @ inverse(*batch(matrix))[0].numpy(), np.eye(12), atol=0.01)


def test_only_negative_curvature_changes():
    convex, saddle = [[400.0, 1], [1, 0.01]], [[0.0, 3], [3, 0]]
    assert_allclose(convexified(*batch(convex))[0], convex, rtol=1e-3)
    assert_allclose(convexified(*batch(saddle))[0], 3 * np.eye(2), atol=1e-4)


def test_differences_are_exact_for_a_quadratic_and_leave_fixed_entries_alone():
    hessian, slope = np.array([[2.0, -1, 5], [-1, 4, 5], [5, 5, 5]]), np.array([1.0, -3, 7])
    steps = probes(np.array([True, True, False]), 0.1)
    values = 9 + steps @ slope + np.sum(steps @ hessian * steps, 1) / 2
    first, second = derivatives(*batch(values), 0.1)
    assert_allclose(first[0, :, 0], [1, -3, 0], atol=1e-4)
    assert_allclose(second[0], [[2, -1, 0], [-1, 4, 0], [0, 0, 0]], atol=1e-3)


def test_hard_limits_give_the_bounded_least_squares():
    rng = np.random.default_rng(1)
    a, b, ones = rng.normal(size=(20, 10)), 3 * rng.normal(size=20), np.ones(10)
    expected = lsq_linear(a, b, (-0.5, 0.5), method="bvls").x
    assert 2 < np.sum(abs(expected) == 0.5) < 10
    limits = Limits(*batch(np.eye(10), -ones / 2, ones / 2, np.inf * ones))
    assert_allclose(minimize(*batch(a.T @ a, -a.T @ b), limits)[0], expected, atol=2e-3)


def test_a_soft_limit_yields_by_its_weight():
    # (x - 4)**2 + 3 * (2 * x - 2)**2 / 2 is least at 10 / 7.
    limits = Limits(*batch([[2.0]], [-np.inf], [2.0], [3.0]))
    assert_allclose(minimize(*batch([[2.0]], [-8.0]), limits), 10 / 7, rtol=1e-4)
