"""Counts the arithmetic in a traced function's matrix products and convolutions."""

import math

import tensorflow as tf


def count_flops(graph: tf.Graph) -> int:
    """Of the operations that the results depend on, with each loop counted at its full length."""
    pending = [*(output.op for output in graph.outputs), *graph.control_outputs]
    needed = set()
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [*(x.op for x in op.inputs), *op.control_inputs]
    return sum(map(_flops, needed))


def _flops(op: tf.Operation) -> int:
    shapes = [x.shape for x in op.inputs]
    if op.type.endswith("While"):
        return int(tf.get_static_value(op.inputs[1])) * count_flops(_called(op, "body"))
    if op.type.endswith("PartitionedCall"):
        return count_flops(_called(op, "f"))
    if op.type in ("MatMul", "BatchMatMulV2"):
        flipped = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return 2 * math.prod(op.outputs[0].shape) * shapes[0][-2 if flipped else -1]
    if op.type.startswith("Conv2D"):
        image = op.outputs[0].shape if op.type == "Conv2D" else shapes[2]
        kernel = op.outputs[0].shape if op.type.endswith("Filter") else shapes[1]
        return 2 * math.prod(image[:3]) * math.prod(kernel)
    return 0


def _called(op: tf.Operation, attribute: str) -> tf.Graph:
    # The public definition of a function has lost its shapes.
    return op.graph._get_function(op.get_attr(attribute).name).graph
