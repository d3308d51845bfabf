"""The tests' graphs are tiny and short-lived, so building them is most of their time.

These switches save about half of it, and change no result but for Grappler's rounding. They use
TensorFlow's private names, so `pytest --plain-tensorflow` runs without them.
"""

import functools

import tensorflow as tf
from tensorflow.core.config import flags
from tensorflow.python.framework import auto_control_deps, op_def_library, ops
from tensorflow.python.ops import control_flow_util_v2

_check_type = op_def_library._SatisfiesTypeConstraint
_resources_of = auto_control_deps._get_resource_inputs
_new_constant = ops._create_graph_constant


@functools.cache
def skip_bookkeeping():
    """The graphs stay the same, but their operations do not remember which line made them."""
    flags.config().graph_building_optimization.reset(True)
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
    op_def_library._SatisfiesTypeConstraint = _check_type_before_wording_an_error
    auto_control_deps._get_resource_inputs = _resources_if_any


def skip_rewrites(skips):
    """Runs graphs as they are traced, with one node for equal constants."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": skips})
    control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = skips
    ops._create_graph_constant = _shared_constant if skips else _new_constant


def _check_type_before_wording_an_error(dtype, attr_def, param_name):
    if attr_def.HasField("allowed_values") and dtype not in attr_def.allowed_values.list.type:
        _check_type(dtype, attr_def, param_name)


def _resources_if_any(op):
    has_some = any(x.dtype is tf.resource or x.dtype is tf.variant for x in op.inputs)
    return _resources_of(op) if has_some else ()


def _shared_constant(value, dtype, shape, *others, **options):
    graph = ops.get_default_graph()
    is_axes = type(value) in (list, tuple) and all(type(x) is int for x in value)
    is_literal = shape is None and (is_axes or type(value) in (int, float))
    if not is_literal or graph._control_dependencies_stack:
        return _new_constant(value, dtype, shape, *others, **options)
    if not hasattr(graph, "constants"):
        graph.constants = {}
    if (key := (repr(value), dtype)) not in graph.constants:
        graph.constants[key] = _new_constant(value, dtype, shape, *others, **options)
    return graph.constants[key]
