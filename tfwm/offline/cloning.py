"""Behaviour cloning with Diffusion Policy (Chi et al. 2023, arXiv:2303.04137), or with a flow."""

import tensorflow as tf

from tfwm.contracts import Batch, Controller, Learner, Metrics, Mode, Observation, Shapes, Window
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller
from tfwm.offline.actor import Actor
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import augment, decisions
from tfwm.offline.flow import FlowActor
from tfwm.offline.latency import Prefix, late_controller
from tfwm.ops.noise import Noise


class Cloning(Learner):
    def __init__(self, actor: Actor, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.actor, self.config, self.shapes = actor, config.offline, shapes
        self.window = Window(config.offline.chunk + 1, observed=(0,))

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        batch = augment(batch, noise.split("shift"), self.config.observation_noise)
        return self.actor.update(decisions(batch), noise)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.actor.error(decisions(batch), noise)

    def controller(self, mode: Mode) -> Controller:
        """Every mode draws one sample: these models have no best action to offer."""

        def predict(
            observation: Observation, noise: Noise, prefix: Prefix | None = None
        ) -> tf.Tensor:
            return self.actor.sample(observation, 1, noise, prefix)[:, 0]

        if self.config.latency:
            return late_controller(predict, self.shapes, self.config)
        return chunk_controller(predict, self.shapes, self.config.execute)


class DiffusionBC(Cloning):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(DiffusionActor(scope / "actor", config, shapes), config, shapes)


class FlowBC(Cloning):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(FlowActor(scope / "actor", config, shapes), config, shapes)
