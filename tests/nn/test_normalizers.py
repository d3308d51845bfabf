import numpy as np
import pytest
import tensorflow as tf

from tfwm.execution.graphs import Execution
from tfwm.nn.layers import MLP, Style
from tfwm.nn.normalizers import Moments, RewardScale
from tfwm.nn.scope import Scope

READINGS = np.random.default_rng(0).normal([0, 5, 300], [1, 0.1, 0], (4, 256, 3)).astype("float32")


def moments_of(batches):
    moments = Moments(Scope(), 3)
    for batch in batches:
        moments.update(tf.constant(batch))
    return moments


@pytest.mark.parametrize("level", [0, 0.7, 300])
def test_an_offset_in_a_constant_column_changes_nothing(level):
    readings = READINGS * np.float32([1, 1, level / 300])
    seen = moments_of(readings).standardize(readings[0] + np.float32([0, 0, 0.001]))
    assert np.abs(seen[:, 2]).max() <= 0.1
    np.testing.assert_allclose(np.std(seen[:, :2], 0), 1, atol=0.15)


@pytest.mark.parametrize("row", [0, 100])
def test_one_wild_reading_ruins_no_normaliser(row):
    wild = READINGS.copy()
    wild[0, row] = 1e30
    moments, scale = moments_of(wild), RewardScale(Scope())
    np.testing.assert_allclose(moments.mean, READINGS.mean((0, 1)), atol=0.01)
    np.testing.assert_allclose(moments.std[:2], READINGS.std((0, 1))[:2], rtol=0.01)
    assert np.abs(moments.standardize(wild[0])).max() < 100
    scale.update(tf.constant(wild[0, :, 1]))
    assert scale.value.numpy() == pytest.approx(5, rel=0.01)


def test_values_near_100_stay_apart_in_bfloat16():
    network = MLP(
        Scope(execution=Execution(tf.bfloat16)), 3, [32], 1, Style("silu", "layer", "glorot")
    )
    network.output.bias.assign([100.0])
    assert len(np.unique(network(READINGS[0, :32] / [1, 1, 300]))) == 32
