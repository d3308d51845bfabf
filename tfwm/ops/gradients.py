"""Custom gradients that live no longer than the graph that uses them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording  # No public call pauses every tape.
from tensorflow.python.framework.ops import gradient_registry

__all__ = ["custom_gradient", "stop_recording"]


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient`, without its leak.

    TensorFlow files each traced call's gradient in a global registry, which then keeps the whole
    graph alive: tens of MB an agent. No public call removes one, so the graph is made its owner.
    """
    differentiable = tf.custom_gradient(function)

    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        result = differentiable(*inputs)
        if not tf.executing_eagerly():
            operation = tf.nest.flatten(result)[0].op
            entry = gradient_registry._registry[operation.get_attr("_gradient_op_type").decode()]
            operation.graph.kept = [*getattr(operation.graph, "kept", []), entry["type"]]
            entry["type"] = weakref.proxy(entry["type"])
        return result

    return call
