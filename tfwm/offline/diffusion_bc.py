"""Behaviour cloning with Diffusion Policy (Chi et al. 2023, arXiv:2303.04137)."""

import tensorflow as tf

from tfwm.contracts import Batch, Controller, Learner, Metrics, Mode, Observation, Shapes, Window
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import augment, decisions
from tfwm.ops.noise import Noise


class DiffusionBC(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.shapes, self.execute = shapes, config.offline.execute
        self.window = Window(config.offline.chunk + 1, observed=(0,))
        self.actor = DiffusionActor(scope / "actor", config, shapes)

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        return self.actor.update(decisions(augment(batch, noise.split("shift"))), noise)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.actor.error(decisions(batch), noise)

    def controller(self, mode: Mode) -> Controller:
        """Every mode draws one sample: a diffusion model has no best action to offer."""

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            return self.actor.sample(observation, 1, noise)[:, 0]

        return chunk_controller(predict, self.shapes, self.execute)
