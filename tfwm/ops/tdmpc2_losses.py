"""The objective of TD-MPC2 (Hansen, Su and Wang, 2024), as pure functions of windows [B, H].

The model minimises `model_loss` plus `value_loss`, which Q minimises too. The prior minimises
`prior_loss`. In each, step t weighs rho to the power of t, and only `valid` steps count.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfwm.config.schema import TDMPC2Config
from tfwm.ops.transforms import masked_mean

BINS, LIMIT = 101, 10.0  # Of rewards and values, in symlog units.


def consistency(predicted: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    """Latents [B, H, Z] to [B, H]. The encoding of what really followed is a constant."""
    return tf.reduce_mean(tf.square(predicted - tf.stop_gradient(encoded)), -1)


def model_loss(
    losses: Mapping[str, tf.Tensor], valid: tf.Tensor, config: TDMPC2Config
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The weighted sum of `consistency`, `reward` and `termination`, and the mean of each."""
    means = {
        name: fading_mean(loss, valid, 1.0 if name == "termination" else config.rho)
        for name, loss in losses.items()
    }
    return tf.add_n([getattr(config, f"{name}_scale") * x for name, x in means.items()]), means


def td_targets(
    reward: tf.Tensor, is_terminal: tf.Tensor, discount: tf.Tensor, pair: tf.Tensor
) -> tf.Tensor:
    """Each reward, plus the lower of two target values [B, H, 2] of the state really reached."""
    return reward + tf.where(is_terminal, 0.0, discount * tf.reduce_min(pair, -1))


def value_loss(log_prob: tf.Tensor, valid: tf.Tensor, config: TDMPC2Config) -> tf.Tensor:
    """From each member's likelihood [members, B, H] of the `td_targets`."""
    return config.value_scale * fading_mean(-tf.reduce_mean(log_prob, 0), valid, config.rho)


def prior_loss(
    value: tf.Tensor, entropy: tf.Tensor, scale: tf.Tensor, valid: tf.Tensor, config: TDMPC2Config
) -> tf.Tensor:
    """From the `value` of the prior's actions, in units of `scale`."""
    return -fading_mean(value / scale + config.entropy * entropy, valid, config.rho)


def fading_mean(values: tf.Tensor, mask: tf.Tensor, rho: float) -> tf.Tensor:
    return masked_mean(values * rho ** np.arange(values.shape[1], dtype=np.float32), mask)
