"""Uniformly random actions."""

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Behavior, State, WorldModel
from tfwm.nn.actions import uniform_action
from tfwm.nn.scope import Scope
from tfwm.ops.noise import Noise


class Random(Behavior):
    trains_model = False

    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        self.shapes = model.shapes

    def act(
        self, state: State, carry: State, noise: Noise, *, sample: bool
    ) -> tuple[tf.Tensor, State]:
        return uniform_action(self.shapes, noise), carry
