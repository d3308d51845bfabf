"""The action-value functions of `QActorCritic`.

Axes: M members, N rows, F features, A action entries, K values of all choices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Metrics, Shapes
from tfwm.nn.distributions import RelativeError
from tfwm.nn.ema import EMA
from tfwm.nn.heads import VALUE_UNIT
from tfwm.nn.layers import MLP, Style
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope

_MEMBERS, _WIDENING = 2, 2
_PESSIMISM = 0.25  # Times the members' difference. A half would be the lower of the two.
_CHOICE_UNIT = 0.25  # A choice changes a value far less than the state does.
_MANY_VALUES, _NEIGHBOURHOODS, _SHARED = 10, 28, 0.9


class Targets(NamedTuple):
    features: tf.Tensor  # [N, F]
    action: tf.Tensor  # [N, A]
    returns: tf.Tensor  # [N]
    weights: tf.Tensor  # [N]


class QCritic(tf.Module):
    """Continuous entries are inputs. Each value of a choice has an output, which adds to the first.

    So one pass gives the value of every choice, and the expectation under any odds.
    """

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, features: int) -> None:
        super().__init__()
        self.config, self.continuous = config.actor_critic, shapes.continuous
        widths = [_WIDENING * config.network.units] * self.config.critic_layers
        sizes = features + shapes.continuous, widths, 1 + sum(shapes.choices)
        self.network, twin = (
            MLP(home, *sizes, Style.of(config.network), gain=0.0, members=_MEMBERS)
            for home in (scope, scope / "slow")
        )
        self.neighbours = Neighbours((1, *shapes.choices))
        self.slow = EMA(scope, twin, self.network)
        self.optimizer = Optimizer(scope, [self.network], self.config.critic_lr, config.optimizer)

    def table(self, features: tf.Tensor, action: tf.Tensor, *, slow: bool = False) -> tf.Tensor:
        """[M, N, 1 + K], at the continuous entries of `action`."""
        network = self.slow.network if slow else self.network
        return self.neighbours(network(tf.concat([features, action[:, : self.continuous]], -1)))

    def value(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[N], a little below the members' mean. In place of a choice, `action` may have odds."""
        first, second = tf.unstack(self._pick(table, action))
        return VALUE_UNIT * ((first + second) / 2 - _PESSIMISM * tf.abs(first - second))

    def update(self, targets: Targets) -> Metrics:
        features, action, returns, weights = targets
        with tf.GradientTape() as tape:
            values = RelativeError(self._pick(self.table(features, action), action), VALUE_UNIT)
            # In the rewards' units. In the network's, gradients would drown in Adam's epsilon.
            loss = -(VALUE_UNIT**2) * tf.reduce_mean(weights * values.log_prob(returns))
        metrics = self.optimizer.step(tape, loss)
        self.slow.update(self.config.slow_rate)
        return metrics

    def _pick(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        if table.shape[-1] == 1:
            return table[..., 0]
        chosen = tf.reduce_sum(table[..., 1:] * action[:, self.continuous :], -1)
        return table[..., 0] + _CHOICE_UNIT * chosen


class Neighbours:
    """An invertible blur within groups of outputs [..., K]: a value teaches those near it.

    Many values are mostly an amount in steps, and too many to try each one. Few share nothing.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        members = scipy.linalg.block_diag(*map(self._members, sizes)).astype(np.float32)
        self.shared = np.float32(_SHARED) * members.any(1)
        self.pool = members / members.sum(0)
        self.spread = members.T / np.maximum(members.sum(1), 1)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.shared * (x @ self.pool @ self.spread - x) if self.pool.size else x

    @staticmethod
    def _members(size: int) -> np.ndarray:
        """[size, neighbourhoods], how much each value belongs to each."""
        count = _NEIGHBOURHOODS if size >= _MANY_VALUES else 0
        apart = np.subtract.outer(np.linspace(0, count - 1, size), np.arange(count))
        return np.exp(-(apart**2) / 2)
