import numpy as np
import onnx
import onnxruntime

from tfwm.export.onnx_loops import simplify

LOOP = """
{name} = Loop (steps, "", {start})
<body = body (int64 i, bool go, float[2] v) => (bool on, float[2] w)
<float[2] k = {{{k}, {k}}}> {{
    on = Identity (go)
    fixed = Mul (x, k)
    a = Add (v, fixed)
    copy = Identity (v)
    b = Add (copy, fixed)
    w = Mul (a, b)
}}>
"""


def test_loops_that_share_names_lose_their_repeats_and_keep_their_results():
    loops = LOOP.format(name="y", start="x", k=0.5) + LOOP.format(name="z", start="y", k=-2.0)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 18]> '
        f"main (float[2] x) => (float[2] z) <int64 steps = {{2}}> {{ {loops} }}"
    )
    bodies = [node.attribute[0].g for node in model.graph.node]
    for tensor in (body.initializer[0] for body in bodies):  # As the converter stores them.
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), "k"))
    simplify(model.graph)
    assert [node.op_type for node in model.graph.node] == ["Mul", "Loop", "Mul", "Loop"]
    body = model.graph.node[-1].attribute[0].g
    assert [node.op_type for node in body.node] == ["Identity", "Add", "Mul"]
    expected = x = np.float32([0.3, -0.8])
    for k in (0.5, 0.5, -2, -2):
        expected = (expected + k * x) ** 2
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(found, expected, rtol=1e-5)
