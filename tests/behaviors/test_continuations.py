import types

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tfwm.behaviors.continuations import Continuations
from tfwm.nn.scope import Scope
from tfwm.ops.nests import flatten_rows
from tfwm.ops.noise import Noise


def states(values):
    values = np.asarray(values, np.float32)
    return {"count": tf.cast(values, tf.int32), "grid": tf.ones([1, 2, 3]) * values[:, None, None]}


def after_keeping(ends, chance, seed=0):
    """The starts' values and whether they are alive, where all real ones are -1 and have ended."""
    rows, model = len(ends), types.SimpleNamespace(initial=lambda n: states(np.zeros(n)))
    continuations = Continuations(Scope(), model)
    chance = tf.broadcast_to(np.float32(chance), [rows])
    continuations.keep(flatten_rows(states(ends)), chance, Noise.from_seed(seed).expand(rows))
    assert np.isfinite(continuations.ends).all()
    start, alive = continuations.resume(states(-np.ones(rows)), tf.zeros(rows))
    assert_array_equal(start["count"], start["grid"][:, 1, 2])
    return start["count"].numpy(), alive.numpy()


@pytest.mark.parametrize(("rows", "stride"), [(1, 2), (5, 2), (128, 2), (130, 3), (512, 8)])
def test_a_rollout_goes_on_in_its_own_row_and_others_keep_their_real_starts(rows, stride):
    start, alive = after_keeping(np.arange(rows), 1)
    goes_on = np.arange(rows) % stride == 0
    assert_array_equal(start, np.where(goes_on, np.arange(rows), -1))
    assert_array_equal(alive, goes_on)


@pytest.mark.parametrize("chance", [0, 0.25, 0.75])
def test_it_goes_on_with_its_chance(chance):
    alive = [after_keeping(np.ones(128), chance, seed)[1] for seed in range(16)]
    assert_allclose(2 * np.mean(alive), chance, atol=0.05)


def test_a_rollout_that_is_not_finite_ends():
    assert_array_equal(after_keeping([np.nan, 0, np.inf, 0, 7], 1)[0], [-1, -1, -1, -1, 7])
