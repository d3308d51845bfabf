import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tfwm.export.lowering import GRADIENTS, lowering

EDGE = 1 - np.geomspace(1e-6, 1, 200)


@pytest.mark.parametrize(
    ("operator", "points"),
    [
        ("Erf", np.linspace(-6, 6, 401)),
        ("Erfc", np.linspace(-6, 6, 401)),
        ("Erfinv", np.r_[EDGE, -EDGE]),
        ("Expm1", np.linspace(-20, 20, 401)),
        ("Log1p", np.r_[0, np.geomspace(1e-9, 1e9, 200)]),
    ],
)
def test_a_formula_stands_in_for_its_operator_while_tracing(operator, points):
    name, x = operator.lower(), np.float32(points)

    def trace():
        function = tf.function(lambda x: getattr(tf.math, name)(x), autograph=False)
        return function.get_concrete_function(x)

    with lowering(operator):
        lowered = trace()
    for function, used in ((lowered, False), (trace(), True)):
        (original,) = (op for op in function.graph.get_operations() if op.type == operator)
        assert bool(original.outputs[0].consumers()) == used
    expected = getattr(special, name)(x.astype(np.float64))
    np.testing.assert_allclose(lowered(tf.constant(x)), expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("index", "slices"),
    [
        (np.s_[..., None], False),
        (np.s_[None, :, None], False),
        (np.s_[None, ..., None, :, None], False),
        (np.s_[...], False),
        (np.s_[::-1, None], True),
        (np.s_[1:, None], True),
        (np.s_[..., 0, None], True),
    ],
)
def test_only_slices_that_take_everything_are_replaced(index, slices):
    x = np.arange(24.0).reshape(2, 3, 4)
    with lowering("StridedSlice"), tf.Graph().as_default():
        result = tf.constant(x)[index]
    assert (result.op.type == "StridedSlice") == slices and result.shape == x[index].shape


def test_lowered_gradients_equal_tensorflows_own():
    def slopes(x, bias):
        with tf.GradientTape() as tape:
            tape.watch([x, bias])
            y = (x + bias) * x[:, :1]
            parts = [f(y) for f in (tf.nn.elu, tf.nn.relu, tf.sigmoid, tf.tanh)]
            total = tf.add_n([*parts, tf.sqrt(1 + y * y), tf.math.rsqrt(2 + y * y)])
        return tape.gradient(total, [x, bias])

    x, bias = tf.constant([[0.5, -1.0, 2.0], [-0.3, 0.2, 1.0]]), tf.constant([0.1, 0.2, -0.4])
    with lowering(*GRADIENTS):
        function = tf.function(slopes, autograph=False)
        lowered = function.get_concrete_function(tf.TensorSpec([None, 3]), tf.TensorSpec([3]))
    replaced = [op for op in lowered.graph.get_operations() if op.type in GRADIENTS]
    assert {op.type for op in replaced} >= set(GRADIENTS) - {"EluGrad"}  # Only in some releases.
    assert not any(output.consumers() for op in replaced for output in op.outputs)
    for actual, expected in zip(lowered(x, bias), slopes(x, bias), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
