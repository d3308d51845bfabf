"""An explorer of your own: random network distillation (Burda et al., 2019).

tfwm train --task gym_MountainCarContinuous-v0 --expl_behavior examples/own_explorer.py:Distillation
"""

from typing import Any

import keras
import tensorflow as tf

import tfwm


class Distillation(tfwm.Explorer):
    """A predictor imitates a fixed random network, and fails where it has seen little data.

    Both look at the observation's vector. The model's features would keep shifting as it learns.
    """

    def __init__(self, scope: tfwm.Scope, config: Any, model: tfwm.WorldModel) -> None:
        if not model.shapes.vector:
            raise tfwm.UsageError("Distillation needs a vector among the observations.")
        units = config.behavior_args.get("units", 64)
        super().__init__(scope, config, model, predictor=network(units, "silu"))
        self.model, self.target = model, network(units, "tanh")
        self.target.trainable = False

    def novelty(self, vector: tf.Tensor) -> tf.Tensor:
        """[..., D] to [...]."""
        return tf.sqrt(tf.reduce_mean(tf.square(self.predictor(vector) - self.target(vector)), -1))

    def predictor_loss(self, experience: tfwm.Experience) -> tf.Tensor:
        return tf.reduce_mean(tf.square(self.novelty(experience.batch.observation["vector"])))

    def intrinsic_reward(self, rollout: tfwm.Rollout) -> tf.Tensor:
        return self.novelty(self.model.decode_features(rollout.features[1:])["vector"])


def network(units: int, activation: str) -> keras.Model:
    hidden = [keras.layers.Dense(units, activation, kernel_initializer="he_normal") for _ in (1, 2)]
    return keras.Sequential([*hidden, keras.layers.Dense(16)])
