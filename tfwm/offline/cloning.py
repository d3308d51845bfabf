"""Behaviour cloning with Diffusion Policy (Chi et al. 2023, arXiv:2303.04137), or with a flow."""

import functools

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Controller, Metrics, Mode, Observation, Shapes
from tfwm.nn.scope import Scope
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import decisions
from tfwm.offline.flow import FlowActor
from tfwm.offline.latency import Prefix, late_controller
from tfwm.offline.learner import ChunkLearner
from tfwm.ops.noise import Noise


class Cloning(ChunkLearner):
    allows_latency = True
    make_actor: type[DiffusionActor | FlowActor]

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.actor = self.make_actor(scope / "actor", config, shapes)

    def learn(self, batch: Batch, noise: Noise) -> Metrics:
        return self.actor.update(decisions(batch), noise)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        return self.actor.error(decisions(batch), noise)

    def predict(
        self, mode: Mode, observation: Observation, noise: Noise, prefix: Prefix | None = None
    ) -> tf.Tensor:
        """Every mode draws one sample: these models have no best action to offer."""
        return self.actor.sample(observation, 1, noise, prefix)[:, 0]

    def controller(self, mode: Mode) -> Controller:
        if self.offline.latency:
            return late_controller(functools.partial(self.predict, mode), self.shapes, self.offline)
        return super().controller(mode)


class DiffusionBC(Cloning):
    make_actor = DiffusionActor


class FlowBC(Cloning):
    make_actor = FlowActor
