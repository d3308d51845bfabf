"""A task's rewards and horizon, as the learner sees them."""

import numpy as np
import tensorflow as tf

from tfwm.config.auto import DISCOUNT_RANGE, discount
from tfwm.config.schema import Config
from tfwm.core.spaces import Spaces
from tfwm.nn.normalizers import Mean, RewardScale, RewardStandard, stray_rewards
from tfwm.nn.scope import Scope
from tfwm.preprocess.observations import Columns


class RewardCodec(tf.Module):
    """Normalises rewards so that every policy keeps its rank.

    Subtracting a constant from each reward would change what it is worth to end an episode early.
    So a terminal step is paid that constant for all the steps that it forgoes.

    Attributes:
        discount: Gamma. It is a variable if it follows the episodes that are seen.
        ending: What is added to the encoded reward of a terminal step.
        usual_last: The mean encoded reward of the terminal steps so far, without `ending`.
    """

    def __init__(self, scope: Scope, config: Config, spaces: Spaces) -> None:
        super().__init__()
        self.rule, self.execution = config.normalize_reward, scope.execution
        self.lookahead = config.auto_discount.lookahead
        self.measures = config.discount == "auto" and not spaces.episode_length
        self.discount: float | tf.Variable = discount(config, spaces)
        self.ending: float | tf.Variable = 0.0
        self.usual_last: float | tf.Variable = 0.0
        episodes = scope / "episodes"
        if self.measures:
            self.discount = episodes.variable("discount", self.discount, trainable=False)
        if self.measures or self.rule == "standard":
            self.longest = episodes.variable("longest", 1.0, trainable=False)
        if self.rule == "standard":
            self.standard = RewardStandard(scope / "reward")
            self.ends_early = episodes.variable("ends_early", 0.0, trainable=False)
            self.ending = (scope / "reward").variable("ending", 0.0, trainable=False)
            self.last = Mean(scope / "reward/last")
            self.usual_last = (scope / "reward").variable("usual_last", 0.0, trainable=False)
        else:
            self.scale = RewardScale(scope / "reward")

    def update(self, rows: Columns) -> None:
        """Takes in windows [B, T], with their source's `longest` and `shortest_terminated` [B]."""
        gather = self.execution.gather
        if self.measures or self.rule == "standard":
            self.longest.assign(tf.maximum(self.longest, tf.reduce_max(gather(rows["longest"]))))
        if isinstance(self.discount, tf.Variable):
            horizon = tf.maximum(self.longest / 5, tf.minimum(self.longest, self.lookahead))
            gamma = 1 - 1 / horizon
            self.discount.assign(tf.clip_by_value(gamma, *DISCOUNT_RANGE))
        if self.rule == "scale":
            self.scale.update(rows["reward"])
        if isinstance(self.ending, tf.Variable) and isinstance(self.usual_last, tf.Variable):
            early = tf.reduce_min(gather(rows["shortest_terminated"])) < self.longest
            self.ends_early.assign(tf.maximum(self.ends_early, tf.cast(early, tf.float32)))
            self.standard.update(rows["reward"], ~rows["is_first"])
            forgone = self.discount / tf.maximum(1 - self.discount, np.float32(1e-3))
            self.ending.assign(-self.ends_early * forgone * self.standard.centre / self._unit())
            ignored = rows["is_first"] | stray_rewards(rows["reward"] - self.standard.centre)
            self.last.update(rows["reward"], rows["is_terminal"] & ~ignored)
            usual = (self.last.value - self.standard.centre) / self._unit()
            self.usual_last.assign(tf.where(self.last.weight > 0, usual, 0.0))

    def encode(self, reward: tf.Tensor, is_first: tf.Tensor, is_terminal: tf.Tensor) -> tf.Tensor:
        if self.rule == "standard":
            encoded = tf.where(is_first, 0.0, (reward - self.standard.centre) / self._unit())
            return encoded + self.ending * tf.cast(is_terminal, tf.float32)
        if self.rule == "tanh":
            return tf.tanh(reward)
        return reward / self.scale.value if self.rule == "scale" else reward

    def decode(self, reward: tf.Tensor, continuation: tf.Tensor) -> tf.Tensor:
        """The inverse of `encode`, given the chance that the task goes on."""
        if self.rule == "standard":
            return (reward - self.ending * (1 - continuation)) * self._unit() + self.standard.centre
        if self.rule == "tanh":
            return tf.atanh(tf.clip_by_value(reward, -0.999, 0.999))
        return reward * self.scale.value if self.rule == "scale" else reward

    def _unit(self) -> tf.Tensor:
        """Where episodes end early the offset is part of the task, and so of its size."""
        unit = tf.maximum(self.standard.unit, self.ends_early * tf.abs(self.standard.centre))
        return tf.where(unit > 0, unit, 1.0)
