"""The noise in the next readings, in units of what the linear term leaves."""

import math

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.nn.distributions import tfd
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.ops.noise import Noise

_LEAST_STD = 0.02


class Mixture(tf.Module):
    """A mixture of normals over [D], given a context [N, inputs]. Its mean is zero."""

    def __init__(self, scope: Scope, config: Config, inputs: int, size: int) -> None:
        super().__init__()
        self.modes, self.size = config.rssm.modes, size
        outputs, width = self.modes * (2 * size + 1), math.ceil(config.rssm.hidden / 4)
        self.network = MLP(scope, inputs, [width], outputs, Style.of(config.network), gain=0.1)

    def sample(self, context: tf.Tensor, noise: Noise) -> tf.Tensor:
        log_weights, offsets, stds = self._components(context)
        chosen = tf.one_hot(noise.split("mode").choice(tf.exp(log_weights)), self.modes)
        draws = offsets + stds * noise.split("noise").normal(1, self.size)
        return tf.reduce_sum(chosen[..., None] * draws, 1)

    def surprise(self, context: tf.Tensor, error: tf.Tensor) -> tf.Tensor:
        """[N]: the nats by which `error` [N, D] is less likely than any could be."""
        log_weights, offsets, stds = self._components(context)
        normals = tfd.Independent(tfd.Normal(offsets, stds), 1)
        mixture = tfd.MixtureSameFamily(tfd.Categorical(log_weights), normals)
        return -self.size * math.log(_LEAST_STD * math.sqrt(2 * math.pi)) - mixture.log_prob(error)

    def _components(self, context: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The log-weights [N, C], and the offsets and stds [N, C, D]."""
        modes, size = self.modes, self.size
        logits, *rest = tf.split(self.network(context), [modes, modes * size, modes * size], -1)
        offsets, log_stds = (tf.reshape(x, [-1, modes, size]) for x in rest)
        # At first the later components are rarer and wider, or nothing would tell them apart.
        order = np.arange(modes, dtype=np.float32)
        log_weights = tf.nn.log_softmax(logits - order)
        offsets -= tf.reduce_sum(tf.exp(log_weights)[..., None] * offsets, 1, keepdims=True)
        stds = tf.exp(tf.minimum(log_stds + (order[:, None] - 1) / 2, 6.0)) + _LEAST_STD
        return log_weights, offsets, stds
