"""Checks that the planner's objective and constraint can run on `mppi.context`."""

import contextlib
from typing import Any

import tensorflow as tf

from tfwm.behaviors.objectives import UserFunction
from tfwm.config.schema import Config
from tfwm.config.validation import planner_functions
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf, Spaces, nest

_ROWS = 101  # Unlike a usual width, so that an axis is not taken for another.


def require_context(config: Config, spaces: Spaces, *, collects: bool, evaluates: bool) -> None:
    """Refuses training in which the planner would act, if it cannot with `mppi.context`."""
    takes_over = config.expl_behavior == "greedy" or config.expl_until
    if (collects and takes_over) or (evaluates and config.eval_eps):
        reads_context(config, spaces, len(config.mppi.context))


def can_plan(config: Config, spaces: Spaces) -> bool:
    """Whether the functions run on `mppi.context`, and nothing more need be passed."""
    if spaces.disturbances:
        return False
    with contextlib.suppress(UsageError):
        reads_context(config, spaces, len(config.mppi.context))
        return True
    return False


def reads_context(config: Config, spaces: Spaces, width: int) -> bool:
    """Whether the functions use a context of `width` entries. If they fail on it, it says why."""

    def placeholders(leaves: tuple[Leaf, ...]) -> Any:
        return nest(leaves, [tf.zeros([_ROWS, *leaf.shape], leaf.stored_dtype) for leaf in leaves])

    functions = [UserFunction(config, key) for key in planner_functions(config)]
    # Unlike `tf.function` this starts no device, so the agent can still set them up.
    with tf.__internal__.FuncGraph("context").as_default():
        context = tf.compat.v1.placeholder(tf.float32, [_ROWS, width])
        for function in functions:
            function(
                placeholders(spaces.observation), placeholders(spaces.controls().action), context
            )
    return bool(context.consumers())
