"""Traces a user's parts once, so that whatever they hold is known before anything is learned."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfwm.agents.context import can_plan
from tfwm.config.validation import acts_on_rewards
from tfwm.core.errors import UsageError

if TYPE_CHECKING:
    from tfwm.agents.assembly import Assembly


def trace_parts(assembly: "Assembly") -> None:
    """Lets Keras make its variables, adopts them, and refuses any that no part holds."""
    execution, spaces = assembly.execution, assembly.tasks[0].spaces
    columns = {k: np.zeros([2, *x.shape], x.stored_dtype) for k, x in spaces.observations.items()}
    inputs, modes = (columns, np.zeros(2, bool)), []
    has_purpose = spaces.rewarded or not acts_on_rewards(assembly.config)  # Or only a model.
    if has_purpose and can_plan(assembly.config, spaces):
        modes = [assembly.policy(mode) for mode in ("evaluate", "sample", "explore")]

    def act(columns: Any, is_first: tf.Tensor) -> Any:
        return [x.step(columns, tf.zeros([2, x.state_size]), is_first) for x in modes]

    try:
        update = execution.compile_replicated(assembly.trace)
        graphs = [
            update.get_concrete_function(assembly.sample.blank()),
            *assembly.trace_small_update(),
        ]
        with execution.placement():
            graphs.append(execution.compile(act).get_concrete_function(*inputs))
    except ValueError as error:
        if "singleton tf.Variables" not in str(error):
            raise
        raise UsageError(
            "One of your parts makes a new variable or Keras layer each time that it is called. "
            "Make it once, in the constructor."
        ) from error
    with execution.placement():
        assembly.scope.adopt_all()
        for optimizer in assembly.optimizers:
            optimizer.build()
    copies = tf.distribute.get_strategy() if execution.strategy is None else execution.strategy
    budgets = [optimizer.decay_variable() for optimizer in assembly.optimizers]
    budgets += [getattr(optimizer, "running", None) for optimizer in assembly.optimizers]
    known = {
        id(copy)
        for variable in (*assembly.scope.variables.values(), *budgets)
        for copy in (variable, *copies.experimental_local_results(variable))
    }
    if lost := {x.name for graph in graphs for x in graph.variables if id(x) not in known}:
        names = ", ".join(sorted(re.sub(r":\d+$", "", name) for name in lost))
        raise UsageError(
            f"Your parts use variables that none of them holds, which could not be saved: {names}. "
            "Keep each, or its layer, in an attribute of the part, not in a global or a closure."
        )
