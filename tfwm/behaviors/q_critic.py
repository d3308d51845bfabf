"""The action-value functions of `QActorCritic`.

Axes: M members, N rows, F features, A action entries, K values of all choices.
"""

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
_SHARED, _NEIGHBOURHOOD = 0.9, 1 / 20  # Of a value's output, and of the choice's size.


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
        self.sharing = scipy.linalg.block_diag(1, *map(_neighbours, shapes.choices)).astype("f")
        self.slow = EMA(scope, twin, self.network)
        self.optimizer = Optimizer(scope, [self.network], self.config.critic_lr, config.optimizer)

    def table(self, features: tf.Tensor, action: tf.Tensor, *, slow: bool = False) -> tf.Tensor:
        """[M, N, 1 + K], at the continuous entries of `action`."""
        network = self.slow.network if slow else self.network
        output = network(tf.concat([features, action[:, : self.continuous]], -1))
        return output @ self.sharing if len(self.sharing) > 1 else output

    def value(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[N], a little below the members' mean. In place of a choice, `action` may have odds."""
        first, second = tf.unstack(self._pick(table, action))
        return VALUE_UNIT * ((first + second) / 2 - _PESSIMISM * tf.abs(first - second))

    def update(self, targets: Targets) -> Metrics:
        features, action, returns, weights = targets
        with tf.GradientTape() as tape:
            values = RelativeError(self._pick(self.table(features, action), action), VALUE_UNIT)
            loss = -10 * tf.reduce_mean(weights * values.log_prob(returns))
        metrics = self.optimizer.step(tape, loss)
        self.slow.update(self.config.slow_rate)
        return metrics

    def _pick(self, table: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        if table.shape[-1] == 1:
            return table[..., 0]
        chosen = tf.reduce_sum(table[..., 1:] * action[:, self.continuous :], -1)
        return table[..., 0] + _CHOICE_UNIT * chosen


def _neighbours(size: int) -> np.ndarray:
    """[size, size], invertible: what a value teaches, those next to it learn too.

    Many values are mostly an amount in steps, and too many to try each one. Few share nothing.
    """
    apart = np.subtract.outer(range(size), range(size)) / (_NEIGHBOURHOOD * size)
    kernel = np.exp(-(apart**2) / 2)
    return (1 - _SHARED) * np.eye(size) + _SHARED * kernel / kernel.sum(0)
