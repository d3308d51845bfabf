import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tfwm.export.lowering import lowering

EDGE = 1 - np.geomspace(1e-6, 1, 200)


@pytest.mark.parametrize(
    ("operator", "points"),
    [
        ("Erf", np.linspace(-6, 6, 401)),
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
