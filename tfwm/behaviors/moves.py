"""What a plan pays for changing its actions, and how far it may.

Axes: B rows, S plans, H steps, A encoded action entries, E entries of the task's own action.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Anchor, Shapes
from tfwm.core.errors import UsageError
from tfwm.core.spaces import bounds

UNLIMITED = 1e9  # In encoded units.
_ROUNDING = 1e-6  # Of an entry's largest value: what encoding and decoding may add to a move.


class Moves:
    """`mppi.move_cost` and `mppi.max_move`, for encoded plans [B, S, H, A]."""

    _holds_nothing = True

    def __init__(self, config: Config, shapes: Shapes) -> None:
        assert shapes.units is not None
        self.units, settings = shapes.units, config.mppi
        self.is_rewarded, self.is_limited = not settings.objective, bool(settings.max_move)
        spaces = self.units.spaces.controls()
        is_choice, (low, high) = spaces.is_choice, bounds(spaces.action)
        self._weights = _by_entry("move_cost", settings.move_cost or [0], len(low))
        most = _by_entry("max_move", settings.max_move or ["none"], len(low))
        is_for_all = len(settings.max_move) == 1 and not is_choice.all()
        if (is_choice & (most < high - low)).any() and not is_for_all:
            raise UsageError(
                "mppi.max_move cannot limit a discrete action. Give none for each of those, and "
                "use mppi.move_cost to make switching rare."
            )
        most = np.maximum(most - _ROUNDING * np.maximum(abs(low), abs(high)), 0)[~is_choice]
        self._most = np.pad(most, (0, shapes.action - len(most)), constant_values=np.inf)

    def weights(self) -> tf.Tensor:
        """[A]: the cost of a squared change of each continuous entry."""
        return tf.reduce_sum(tf.square(self._priced()), -1)

    def reach(self) -> tf.Tensor:
        """[A]: the most that each entry may change in a step."""
        gains = tf.reduce_sum(tf.abs(self.units.action_gains()), -1)
        return tf.minimum(self._most / (gains + 1e-30), UNLIMITED)

    def cost(self, plans: tf.Tensor, anchor: Anchor) -> tf.Tensor:
        """[B, S, H]. Where the last action is unknown, the first move is free."""
        first = (plans[:, :, 0] - anchor.action[:, None]) * anchor.is_known[:, None, None]
        changes = tf.concat([first[:, :, None], plans[:, :, 1:] - plans[:, :, :-1]], 2)
        priced = tf.reshape(changes, [-1, plans.shape[-1]]) @ self._priced()
        return tf.reshape(tf.reduce_sum(tf.square(priced), -1), [-1, *plans.shape[1:3]])

    def limit(self, plans: tf.Tensor, anchor: Anchor) -> tf.Tensor:
        """`plans` with each action as near as the one before it allows."""
        if not self.is_limited:
            return plans
        usual, last, actions = self.reach(), anchor.action[:, None], []
        reach = usual + UNLIMITED * (1 - anchor.is_known[:, None, None])
        for action in tf.unstack(plans, axis=2):
            last, reach = tf.minimum(tf.maximum(action, last - reach), last + reach), usual
            actions.append(last)
        return tf.stack(actions, 2)

    def _priced(self) -> tf.Tensor:
        """[A, E]: from an encoded change to the roots of its costs, in the units of a score."""
        scale = self.units.reward_gain() if self.is_rewarded else 1.0
        return self.units.action_gains() * tf.sqrt(scale * self._weights)


def _by_entry(key: str, values: Sequence[Any], entries: int) -> np.ndarray:
    if len(values) not in (1, entries):
        raise UsageError(
            f"mppi.{key} has {len(values)} numbers, and the action has {entries} entries. Give "
            "one for each entry, or one for all."
        )
    numbers = [math.inf if value == "none" else value for value in values]
    return np.full(entries, numbers, np.float32)
