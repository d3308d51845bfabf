"""A diffusion model of the data's action chunks, given the observation."""

import tensorflow as tf

from tfwm.contracts import Shapes
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline import denoising
from tfwm.offline.actor import TIME_FEATURES, Actor, Field
from tfwm.offline.anchor import Frame
from tfwm.ops.noise import Noise


class DiffusionActor(Actor):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(scope, config, shapes, config.diffusion)
        self.config = own = config.diffusion
        self.signal = denoising.signal_shares(own.schedule, own.levels)
        self.features = denoising.level_features(own.levels, TIME_FEATURES)

    def squared_errors(self, field: Field, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        level = 1 + noise.split("level").integers(self.config.levels, 1)
        error = noise.split("error").normal(1, self.size)
        noisy = denoising.corrupt(chunk, error, self._signal_at(level))
        target = chunk if self.config.predict == "action" else error
        return tf.square(field(noisy, self._features_at(level)) - target)

    def generate(self, field: Field, start: tf.Tensor, noise: Noise, frame: Frame) -> tf.Tensor:
        config = self.config

        def estimate(noisy: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
            output = field(noisy, self._features_at(level))
            if config.predict == "noise":
                output = denoising.restore(noisy, output, self._signal_at(level))
            return frame.clip(output)

        steps, eta = (config.levels, 1) if config.sampler == "ddpm" else (config.ddim_steps, 0)
        path = denoising.reverse_path(self.signal, steps, eta)
        return denoising.denoise(estimate, start, path, noise)

    def _signal_at(self, level: tf.Tensor) -> tf.Tensor:
        """[...] to [..., 1]."""
        return tf.gather(tf.constant(self.signal[:, None], tf.float32), level)

    def _features_at(self, level: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.constant(self.features, tf.float32), level)
