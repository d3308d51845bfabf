import gc
import weakref

import pytest
import tensorflow as tf

from tfwm.ops.gradients import custom_gradient


@pytest.mark.parametrize(("wrap", "leaks"), [(custom_gradient, False), (tf.custom_gradient, True)])
def test_a_custom_gradient_dies_with_its_graph(wrap, leaks):
    """Once TensorFlow's own no longer leaks, ours can go."""

    def gradient_of(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = wrap(lambda x: (2 * x, lambda upstream: 7 * x * upstream))(x)
        return tape.gradient(y, x)

    traced = tf.function(gradient_of, autograph=False).get_concrete_function(tf.TensorSpec([]))
    assert traced(tf.constant(3.0)) == 21
    graph = weakref.ref(traced.graph)
    del traced
    gc.collect()
    assert (graph() is not None) == leaks
