"""The action-value functions of `QActorCritic`.

Axes: M members, N rows, F features, A action entries, K values of all choices, C changes.
"""

import operator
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
from tfwm.nn.layers import MLP, Dense, Style
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import each

_MEMBERS, _WIDENING = 2, 2
_STEPS = 2  # Of an update, each on a part of its rows.
_PESSIMISM = 0.25  # Times the members' difference. A half would be the lower of the two.
_LEAST_CHANGE = 1e-3
_CHOICE_UNIT = 0.25  # A choice changes a value far less than the state does.
_MANY_VALUES, _NEIGHBOURHOODS, _SHARED = 10, 28, 0.9


class Targets(NamedTuple):
    features: tf.Tensor  # [N, F]
    action: tf.Tensor  # [N, A]
    change: tf.Tensor  # [N, C], of the first features in that move
    returns: tf.Tensor  # [N]
    weights: tf.Tensor  # [N]


class QCritic(tf.Module):
    """Continuous entries are inputs. Each value of a choice has an output, which adds to the first.

    So one pass gives the value of every choice, and the expectation under any odds.

    Attributes:
        change: Predicts how the first `changes` features move, from the last hidden layer. That
            teaches far more about actions than a return does (Fujimoto et al., 2025).
    """

    def __init__(
        self, scope: Scope, config: Config, shapes: Shapes, features: int, changes: int
    ) -> None:
        super().__init__()
        self.execution = scope.execution
        self.config, self.continuous = config.actor_critic, shapes.continuous
        widths = [_WIDENING * config.network.units] * (self.config.critic_layers + 1)
        sizes = features + shapes.continuous, widths, 1 + sum(shapes.choices)
        self.network, twin = (
            MLP(home, *sizes, Style.of(config.network), gain=0.0, members=_MEMBERS)
            for home in (scope, scope / "slow")
        )
        self.neighbours = Neighbours((1, *shapes.choices))
        self.slow = EMA(scope, twin, self.network)
        self.change = Dense(scope / "change", widths[-1], changes, config.network.init, gain=0.1)
        trained = [self.network, self.change]
        self.optimizer = Optimizer(scope, trained, self.config.critic_lr, config.optimizer)

    def table(self, features: tf.Tensor, action: tf.Tensor, *, slow: bool = False) -> tf.Tensor:
        """[M, N, 1 + K], at the continuous entries of `action`."""
        network = self.slow.network if slow else self.network
        return self.neighbours(network(self._inputs(features, action)))

    def value(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[N], a little below the members' mean. In place of a choice, `action` may have odds."""
        first, second = tf.unstack(self._pick(table, action))
        return VALUE_UNIT * ((first + second) / 2 - _PESSIMISM * tf.abs(first - second))

    def update(self, targets: Targets) -> Metrics:
        weights = targets.weights[:, None]
        moments = tf.reduce_mean(weights * tf.square(targets.change), 0), tf.reduce_mean(weights)
        size = tf.sqrt(tf.math.divide_no_nan(*self.execution.mean(moments))) + _LEAST_CHANGE
        targets = targets._replace(change=targets.change / size)
        parts = min(_STEPS, weights.shape[0])
        for part in range(parts):
            metrics = self._step(each(operator.itemgetter(np.s_[part::parts]), targets))
        self.slow.update(self.config.slow_rate)
        for name in ("critic/skipped", "critic/failing"):  # A run counts updates, not steps.
            metrics[name] = tf.math.ceil(metrics[name] / parts)
        return metrics

    def _step(self, targets: Targets) -> Metrics:
        features, action, change, returns, weights = targets
        with tf.GradientTape() as tape:
            hidden = self.network.trunk(self._inputs(features, action))
            table = self.neighbours(self.network.head(hidden))
            values = RelativeError(self._pick(table, action), VALUE_UNIT)
            # In the rewards' units. In the network's, gradients would drown in Adam's epsilon.
            surprise = -(VALUE_UNIT**2) * values.log_prob(returns)
            error = tf.square(tf.cast(self.change(hidden), tf.float32) - change)
            loss = tf.reduce_mean(weights * (surprise + tf.reduce_mean(error, -1)))
        return self.optimizer.step(tape, loss)

    def _inputs(self, features: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.concat([features, action[:, : self.continuous]], -1)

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
