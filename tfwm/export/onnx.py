"""Exports ONNX files with standard operators only, one for each signature."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Rows
from tfwm.export.destination import require_free_files, write_together
from tfwm.export.graph import Part, Served, ServedModel, live, served, signatures
from tfwm.export.lowering import GRADIENTS, lowering
from tfwm.export.onnx_loops import simplify
from tfwm.export.verification import verify

OPSET = 18  # The first with the bitwise operators that the random streams need.
NEXT_STATE = "next_state"  # In ONNX an output cannot have the name of an input.
_LAST = ("fault", "novelty")  # Of the outputs, so that the others keep their places.
_LACKING = ("BroadcastArgs", "Erfc", "Erfinv", "Expm1", "Log1p", "StridedSlice", *GRADIENTS)
# The functions of each operator, and how many of its first inputs they do not get.
_CONTROL_FLOW = {"If": (("then_branch", "else_branch"), 1), "While": (("cond", "body"), 0)}
_FLOAT32 = 1  # In ONNX's numbering of types.


def export_onnx(assembly: Assembly, path: Path, task: int, part: Part) -> None:
    """Writes the first signature at `path`, and the others and the description beside it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Or checking a file would report home.
    runtime = import_extra("onnxruntime", "onnx", "An ONNX export")
    import_extra("tf2onnx", "onnx", "An ONNX export")
    paths = {
        name: path.parent / f"{path.stem}.{name}{path.suffix}" if index else path
        for index, name in enumerate(signatures(live(assembly, task, part)))
    }
    description = require_free_files(list(paths.values()), (b"tfwm_version", NEXT_STATE.encode()))
    graph = served(assembly, task, part)
    contents = {name: _convert(graph, name) for name in paths}
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {
        name: runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        for name, content in contents.items()
    }

    def serve(signature: str, inputs: Rows) -> Rows:
        names = [output.name for output in sessions[signature].get_outputs()]
        outputs = dict(zip(names, sessions[signature].run(names, inputs), strict=True))
        return outputs | {"state": outputs[NEXT_STATE]}

    verify(live(assembly, task, part), serve, rows=2)
    files = {paths[name]: content for name, content in contents.items()}
    write_together(files | {description: graph.description.encode()})


def _convert(part: Served | ServedModel, signature: str) -> bytes:
    import onnx
    from tf2onnx import tf_loader, tfonnx

    specs = part.input_specs(signature)
    function = tf.function(lambda *x: part(**dict(zip(specs, x, strict=True))), autograph=False)
    with lowering(*_LACKING, "Mul", "Square"):
        traced = function.get_concrete_function(*specs.values())
    inputs = {x.name: name for x, name in zip(traced.inputs, specs, strict=False)}
    names = [NEXT_STATE if x == "state" else x for x in sorted(traced.structured_outputs)]
    outputs = {x.name: name for x, name in zip(traced.outputs, names, strict=True)}
    outputs = dict(sorted(outputs.items(), key=lambda item: (item[1] in _LAST, item[1])))
    # Without the converter's own optimiser, which takes a minute over a planner. Runtimes have one.
    with _quiet(), tf.device("/cpu:0"):
        frozen = tf_loader.from_function(traced, list(inputs), list(outputs))
        _restore_shapes(frozen)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            model = tfonnx.process_tf_graph(
                graph,
                continue_on_error=True,
                opset=OPSET,
                custom_rewriter=[_keep_selections],
                input_names=list(inputs),
                output_names=list(outputs),
                tensors_to_rename=inputs | outputs,
            ).make_model(f"tfwm's {signature}")
    # The converter passes on what it does not know, and only loading the file would fail.
    if missing := sorted({kind for kind in _operators(model.graph) if not onnx.defs.has(kind)}):
        raise UsageError(
            f"This export needs operators that ONNX lacks: {', '.join(missing)}. Export a "
            "SavedModel, or write your own parts and functions without them."
        )
    simplify(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.helper.set_model_props(model, {"tfwm": part.description})
    return model.SerializeToString()


def _keep_selections(graph: Any, nodes: list[Any]) -> list[Any]:
    """The converter would make `where` a sum of products, which lets the unchosen NaN through."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) == _FLOAT32:
            node.set_attr("handles_nan", True)
    return nodes


def _restore_shapes(frozen: Any) -> None:
    """Freezing forgets the shapes that go into branches and loops, which the converter needs."""
    from tf2onnx.tf_loader import function_def_to_graph

    functions = {function.signature.name: function for function in frozen.library.function}

    def visit(graph: tf.Graph) -> None:
        for op in graph.get_operations():
            parts, skipped = _CONTROL_FLOW.get(op.type.removeprefix("Stateless"), ((), 0))
            for function in (functions[op.get_attr(part).name] for part in parts):
                for index, x in enumerate(op.inputs[skipped:]):
                    shapes = function.arg_attr[index].attr["_output_shapes"]
                    shapes.Clear()
                    shapes.list.shape.append(x.shape.as_proto())
                visit(function_def_to_graph(function))

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        visit(graph)


def _operators(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _operators(attribute.g)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converter's log is about its own rewrites. What matters is checked afterwards."""
    log = logging.getLogger("tf2onnx")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
