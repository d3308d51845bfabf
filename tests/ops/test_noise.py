import numpy as np
import tensorflow as tf

from tfwm.ops.noise import Noise

ROWS = Noise(tf.range(2000)).split("test")


def test_draws_have_the_right_distributions():
    uniform, normal = ROWS.uniform(100).numpy(), ROWS.normal(100).numpy()
    assert 0 < uniform.min() < uniform.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 20, (0, 1))[0], 10_000, rtol=0.04)
    moments = [np.mean(normal**power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.05)
    picks = ROWS.choice(tf.tile([[[1.0, 0, 6, 3]]], [2000, 50, 1]))
    np.testing.assert_allclose(np.bincount(np.ravel(picks)) / 1e5, [0.1, 0, 0.6, 0.3], atol=0.005)


def test_rows_entries_and_labels_are_uncorrelated():
    a, b = ROWS.split("a").uniform(100).numpy(), ROWS.split(1).uniform(100).numpy()
    expanded = ROWS.expand(100).uniform().numpy()
    for x, y in [
        (a, b),
        (a[1:], a[:-1]),
        (a[:, 1:], a[:, :-1]),
        (expanded[:, 1:], expanded[:, :-1]),
    ]:
        assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 0.01


def test_a_row_draws_the_same_alone_and_under_xla():
    alone = Noise(ROWS.keys[7:8]).uniform(3, 4)
    compiled = tf.function(lambda noise: noise.uniform(3, 4), jit_compile=True, autograph=False)
    np.testing.assert_array_equal(alone[0], compiled(ROWS)[7])


def test_nested_streams_are_all_different():
    keys = Noise(tf.range(64)).expand(32).split("a").expand(16).expand(8).keys.numpy()
    assert len(np.unique(keys)) > 0.9999 * keys.size
    assert ROWS.split(1).split(2).keys[0] != ROWS.split(2).split(1).keys[0]
