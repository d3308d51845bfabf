"""Operators that a runtime lacks, written with those that it has."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks  # No public call replaces an operator.

# Highest power first. Abramowitz and Stegun, 7.1.26.
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
# Giles, "Approximating the erfinv function", for single precision.
_ERFINV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERFINV_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


@contextlib.contextmanager
def lowering(*operators: str) -> Iterator[None]:
    """Graphs that are traced inside do without `operators`, where there is another way."""

    def replace(
        kind: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **details: Any
    ) -> Any:
        if kind not in operators or not details.get("graph"):
            return None
        if kind == "StridedSlice":
            return [_with_new_axes(outputs[0].op)]
        if kind == "BroadcastGradientArgs":
            return _broadcast_axes(*inputs)
        return [_FORMULAS[kind](*inputs)]

    op_callbacks.add_op_callback(replace)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(replace)


def _polynomial(coefficients: Sequence[float], x: tf.Tensor) -> tf.Tensor:
    return functools.reduce(lambda total, next_: total * x + next_, coefficients)


def _erf(x: tf.Tensor) -> tf.Tensor:
    size = 1 - _polynomial(_ERF, 1 / (1 + 0.3275911 * tf.abs(x))) * tf.exp(-x * x)
    return tf.where(x < 0, -size, size)


def _erfinv(x: tf.Tensor) -> tf.Tensor:
    w = -tf.math.log((1 - x) * (1 + x))
    centre = _polynomial(_ERFINV_CENTRE, w - 2.5)
    return x * tf.where(w < 5, centre, _polynomial(_ERFINV_TAIL, tf.sqrt(tf.abs(w)) - 3))


def _broadcast_shapes(*shapes: tf.Tensor) -> tf.Tensor:
    return tf.shape(tf.add(*map(tf.zeros, shapes)), shapes[0].dtype)


def _broadcast_axes(*shapes: tf.Tensor) -> list[tf.Tensor] | None:
    """The axes that each operand's gradient is summed over. A batch is never broadcast."""
    known = [
        x.op.inputs[0].shape if x.op.type == "Shape" else tf.TensorShape(tf.get_static_value(x))
        for x in shapes
    ]
    if any(shape.rank is None for shape in known):
        return None
    rank = max(shape.rank for shape in known)
    padded = [[1] * (rank - shape.rank) + shape.as_list() for shape in known]
    axes = [[axis for axis, size in enumerate(sizes) if size == 1] for sizes in padded]
    return [tf.constant(summed, shapes[0].dtype) for summed in axes]


def _with_new_axes(op: tf.Operation) -> tf.Tensor:
    """A slice such as `x[..., None]` without slicing. Any other stays as it is."""
    x, strides = op.inputs[0], tf.get_static_value(op.inputs[3])
    new, ellipsis = op.get_attr("new_axis_mask"), op.get_attr("ellipsis_mask")
    whole = new | ellipsis | (op.get_attr("begin_mask") & op.get_attr("end_mask"))
    if strides is None or (strides != 1).any() or whole != 2 ** len(strides) - 1:
        return op.outputs[0]
    places = [place for place in range(len(strides)) if new >> place & 1]
    behind = [place for place in places if 0 < ellipsis < 1 << place]
    for place in places[: len(places) - len(behind)]:
        x = tf.expand_dims(x, place)
    for place in reversed(behind):
        x = tf.expand_dims(x, place - len(strides))
    return x


def _product(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """With a power for the square, this is the form in which ONNX Runtime knows a layer norm."""
    return x / tf.sqrt(y.op.inputs[0]) if y.op.type == "Rsqrt" else x * y


_FORMULAS: dict[str, Any] = {
    "BroadcastArgs": _broadcast_shapes,
    "Erf": _erf,
    "Erfc": lambda x: 1 - _erf(x),
    "Erfinv": _erfinv,
    "Expm1": lambda x: tf.exp(x) - 1,
    "Log1p": lambda x: tf.math.log(1 + x),
    "Mul": _product,
    "Square": lambda x: x**2,
    # Their arguments are in TensorFlow's order: y is the forward result, and dy the gradient at it.
    "EluGrad": lambda dy, y: tf.where(y < 0, dy * (y + 1), dy),
    "ReluGrad": lambda dy, x: tf.where(x > 0, dy, 0.0),
    "RsqrtGrad": lambda y, dy: -0.5 * dy * y * y * y,
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "SqrtGrad": lambda y, dy: 0.5 * dy / y,
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
}
GRADIENTS = ("BroadcastGradientArgs", *(name for name in _FORMULAS if name.endswith("Grad")))
"""What a policy that follows a gradient, such as Langevin's sampler, is made of."""
