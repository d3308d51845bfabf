"""A diffusion model of the data's action chunks, given the observation."""

import functools

import tensorflow as tf

from tfwm.contracts import Metrics, Observation, Shapes
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline import denoising
from tfwm.offline.examples import Decisions
from tfwm.offline.residual import ResidualMLP
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

_LEVEL_FEATURES = 16


class DiffusionActor(tf.Module):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config = own = config.diffusion
        self.execution = scope.execution
        self.size = config.offline.chunk * shapes.action
        build = functools.partial(
            ResidualMLP,
            shapes=shapes,
            config=config,
            inputs=self.size + _LEVEL_FEATURES,
            outputs=self.size,
            units=own.units,
            blocks=own.blocks,
            expansion=own.expansion,
            dropout=own.dropout,
        )
        self.denoiser = Trained(scope, build, config, lr=own.lr, decay=own.average)
        self.signal = denoising.signal_shares(own.schedule, own.levels)
        self.features = denoising.level_features(own.levels, _LEVEL_FEATURES)

    def update(self, data: Decisions, noise: Noise) -> Metrics:
        with tf.GradientTape() as tape:
            loss = self._loss(self.denoiser.live, data, noise, dropout=noise.split("dropout"))
        return self.denoiser.step(tape, loss)

    def error(self, data: Decisions, noise: Noise) -> tf.Tensor:
        """The loss of the weights that act."""
        return self._loss(self.denoiser.ema, data, noise, dropout=None)

    def sample(self, observation: Observation, count: int, noise: Noise) -> tf.Tensor:
        """[B, count, chunk * A], independent draws from the averaged weights."""
        context = self.denoiser.ema.context(observation)
        start = noise.split("start").normal(count, self.size)
        return self.execution.region(self._denoise)(context, start, noise)

    def _denoise(self, context: tf.Tensor, start: tf.Tensor, noise: Noise) -> tf.Tensor:
        config = self.config

        def estimate(noisy: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
            output = self.denoiser.ema(context, self._with_level(noisy, level))
            if config.predict == "action":
                return output
            return denoising.restore(noisy, output, self._signal_at(level))

        steps, eta = (config.levels, 1) if config.sampler == "ddpm" else (config.ddim_steps, 0)
        path = denoising.reverse_path(self.signal, steps, eta)
        return denoising.denoise(estimate, start, path, noise)

    def _loss(
        self, network: ResidualMLP, data: Decisions, noise: Noise, dropout: Noise | None
    ) -> tf.Tensor:
        clean = data.chunk[:, None]
        level = 1 + noise.split("level").integers(self.config.levels, 1)
        error = noise.split("error").normal(1, self.size)
        noisy = denoising.corrupt(clean, error, self._signal_at(level))
        output = network(network.context(data.observation), self._with_level(noisy, level), dropout)
        target = clean if self.config.predict == "action" else error
        return masked_mean(tf.reduce_mean(tf.square(output - target), (1, 2)), data.valid)

    def _signal_at(self, level: tf.Tensor) -> tf.Tensor:
        """[...] to [..., 1]."""
        return tf.gather(tf.constant(self.signal[:, None], tf.float32), level)

    def _with_level(self, noisy: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
        """Appends the features of `level`, which broadcasts to [B, N], to `noisy` [B, N, D]."""
        features = tf.gather(tf.constant(self.features, tf.float32), level)
        return tf.concat([noisy, features + tf.zeros_like(noisy[..., :1])], -1)
