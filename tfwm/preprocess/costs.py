"""Learning within `cost_limit`, by a Lagrange multiplier on the cost (Tessler et al., 2019)."""

import math

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Experience, Metrics, WorldModel
from tfwm.nn.heads import ScalarHead
from tfwm.nn.layers import Style
from tfwm.nn.normalizers import RewardScale
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import join_move, window_moves
from tfwm.ops.transforms import masked_mean
from tfwm.preprocess.observations import Columns

_RANGE = math.log(0.01), math.log(20)  # Of what a usual cost weighs, in normalised rewards.
_FIRST = 0.05  # Small, or ending the episode would be the first way that the actor finds to save.
_HEAD_RATE = 3e-3
_GAIN_PER_EPISODE, _MOST_GAIN = 0.15, 0.01
_PROPORTIONAL_GAIN = 0.5  # Damps the swing of a purely integral multiplier (Stooke et al., 2020).
# The policy follows the multiplier late, so one that fell as fast as it rose would overshoot into
# breaking the limit. A slow fall also leaves more margin the more the episodes' costs vary.
_FALL = 1 / 3
_TARGET = 0.8  # Of the limit. A cost that settles on the limit itself is above it half the time.


class CostPenalty(tf.Module):
    """What to take off each reward. It grows while the episodes just collected cost too much.

    Every method learns from the penalised reward, so a planner and its guide agree on the limit.
    """

    def __init__(self, scope: Scope, config: Config) -> None:
        super().__init__()
        self.target, self.train_every = _TARGET * float(config.cost_limit), config.train_every
        self.execution, self.size = scope.execution, RewardScale(scope / "size")
        self.integral = scope.variable("integral", math.log(_FIRST), trainable=False)
        self.multiplier = scope.variable("multiplier", _FIRST, trainable=False)

    def update(self, rows: Columns) -> None:
        """Takes in windows [B, T], with their source's `longest` and `recent_cost` [B]."""
        self.size.update(rows["cost"])
        cost, length = self.execution.mean(
            tuple(tf.reduce_mean(rows[name]) for name in ("recent_cost", "longest"))
        )
        # Linear up to three times the target, so that free episodes do not outweigh costly ones.
        # With no episode to go by, the cost is NaN and nothing changes.
        excess = (cost - self.target) / tf.maximum(2 * self.target, cost - self.target)
        excess = tf.where(tf.math.is_finite(excess), tf.maximum(excess, -0.5), 0.0)
        gain = tf.minimum(_MOST_GAIN, _GAIN_PER_EPISODE * self.train_every / tf.maximum(length, 1))
        gain *= tf.where(excess < 0, _FALL, 1.0)
        self.integral.assign(tf.clip_by_value(self.integral + gain * excess, *_RANGE))
        self.multiplier.assign(tf.exp(self.integral + _PROPORTIONAL_GAIN * excess))

    def __call__(self, cost: tf.Tensor) -> tf.Tensor:
        return self.multiplier * cost / self.size.value


class PenaltyHead(tf.Module):
    """Predicts the penalty of a move, so that `imagine` can report true rewards."""

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        widths, style = [config.network.units], Style.of(config.network)
        inputs = 2 * model.feature_size + model.shapes.action
        self.head = ScalarHead(scope, inputs, widths, "mean_twohot", style)
        self.optimizer = Optimizer(scope, [self.head], _HEAD_RATE, config.optimizer)

    def __call__(self, left: tf.Tensor, action: tf.Tensor, reached: tf.Tensor) -> tf.Tensor:
        return self.head(join_move(left, action, reached)).mean()

    def update(self, experience: Experience) -> Metrics:
        batch = experience.batch
        moves, known = window_moves(experience.features, batch.action, batch.is_first)
        with tf.GradientTape() as tape:
            errors = -self.head(moves).log_prob(batch.extras["penalty"])
            loss = masked_mean(errors, known)
        return self.optimizer.step(tape, loss)
