"""Target networks and averaged weights."""

from typing import Generic, TypeVar

import tensorflow as tf

from tfwm.nn.scope import Scope
from tfwm.nn.variables import find_variables

Network = TypeVar("Network")


class EMA(tf.Module, Generic[Network]):
    """Makes `network` an exponential moving average of its twin `source`, starting as a copy."""

    def __init__(self, scope: Scope, network: Network, source: Network) -> None:
        super().__init__()
        self.network = network
        sources = {found.path: found.variable for found in find_variables(source)}
        # Statistics such as a batch norm's follow too. Our own layers keep theirs themselves.
        self._pairs = [
            (variable, sources[path])
            for path, variable, trainable in find_variables(network)
            if trainable or (variable.dtype.is_floating and scope.is_foreign(variable))
        ]
        for slow, fast in self._pairs:
            slow.assign(fast)

    def update(self, rate: float | tf.Tensor) -> None:
        """Polyak averaging: moves each weight a share `rate` of the way to its twin."""
        for slow, fast in self._pairs:
            slow.assign_add(rate * (fast - slow))
