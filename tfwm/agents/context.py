"""Finds out what context the planner's functions read, by tracing them."""

import contextlib
from typing import Any

import tensorflow as tf

from tfwm.agents.pairing import AIMS
from tfwm.behaviors.aims import UserFunction
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.imports import value_of
from tfwm.core.spaces import Leaf, Spaces, nest

WIDEST = 32  # Or one more than the widest field, with which a context may be compared.
_ROWS = 101  # Unlike any width, so that an axis is never taken for another.


def context_size(config: Config, spaces: Spaces) -> int:
    """The entries of `mppi.context`, or else as many as the functions appear to read."""
    if config.mppi.context or not (functions := _functions(config)):
        return len(config.mppi.context)
    fields = {leaf.size for leaf in (*spaces.observation, *spaces.action) if leaf.kind != "image"}
    graphs, widest = {}, max(WIDEST, *(size + 1 for size in fields))
    for width in sorted({*range(1, WIDEST + 1), *fields, widest}):
        with contextlib.suppress(UsageError):
            graphs[width] = _trace(functions, spaces, width)
            if not graphs[width].inputs[0].consumers() and width == 1:
                return 0
    if not graphs:
        _trace(functions, spaces, 0)  # Says what is wrong, unless they want none.
        return 0
    if widest not in graphs:  # It is matched with a vector, to which one entry also broadcasts.
        return max(graphs)
    # Entries beyond those that are sliced out of it change no shape.
    settled = next(width for width in graphs if _shapes(graphs[width]) == _shapes(graphs[widest]))
    return settled if settled < widest else min(graphs)


def require_context(config: Config, spaces: Spaces, *, collects: bool, evaluates: bool) -> None:
    """Refuses training in which the planner would act, if it cannot with `mppi.context`."""
    takes_over = config.expl_behavior == "greedy" or config.expl_until
    acts = (collects and takes_over) or (evaluates and config.eval_eps)
    if acts and (functions := _functions(config)):
        _trace(functions, spaces, len(config.mppi.context))


def _functions(config: Config) -> list[UserFunction]:
    return [UserFunction(config, key) for key in AIMS if value_of(config, key)]


def _trace(functions: list[UserFunction], spaces: Spaces, width: int) -> tf.Graph:
    def blank(leaves: tuple[Leaf, ...]) -> Any:
        return nest(leaves, [tf.zeros([_ROWS, *leaf.shape], leaf.stored_dtype) for leaf in leaves])

    def call(context: tf.Tensor) -> list[tf.Tensor]:
        return [
            each(blank(spaces.observation), blank(spaces.action), context) for each in functions
        ]

    spec = tf.TensorSpec([_ROWS, width])
    return tf.function(call, autograph=False).get_concrete_function(spec).graph


def _shapes(graph: tf.Graph) -> list[str]:
    made = (op for op in graph.get_operations() if op.type != "Placeholder")
    return [str(output.shape) for op in made for output in op.outputs]
