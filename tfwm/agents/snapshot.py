"""A second copy of the weights, with which policies act while the first is being updated."""

import threading
from collections.abc import Iterable

import tensorflow as tf

from tfwm.agents.policy import Policy
from tfwm.execution.graphs import Execution
from tfwm.nn.scope import Scope


class Snapshot:
    """Points the graphs of `policies` at copies of the variables in `scope` that they read.

    On the originals they would wait, since XLA locks every variable for the whole of an update.

    Attributes:
        lock: Held while the copies change. Act under it if another thread calls `refresh`.
    """

    def __init__(self, scope: Scope, policies: Iterable[Policy]) -> None:
        self.lock = threading.Lock()
        strategy = scope.execution.strategy or tf.distribute.get_strategy()
        originals = {
            id(replica.handle): replica
            for variable in scope.variables.values()
            for replica in strategy.experimental_local_results(variable)
        }
        copies: dict[int, tf.Variable] = {}
        for policy in policies:
            graph = policy.compiled.get_concrete_function()
            for key in originals.keys() & set(map(id, graph.captured_inputs)) - copies.keys():
                with tf.device(originals[key].device):
                    copies[key] = tf.Variable(originals[key].read_value(), trainable=False)
            graph.set_external_captures(
                [copies[id(x)].handle if id(x) in copies else x for x in graph.captured_inputs]
            )

        def copy() -> None:
            for key, variable in copies.items():
                variable.assign(originals[key], read_value=False)

        self._copy = Execution().compile(copy)

    def refresh(self) -> None:
        """Call it between two updates."""
        with self.lock:
            self._copy()
