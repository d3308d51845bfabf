"""A loss of your own: inverse dynamics, so that the state keeps what the actions change.

    tfwm train --task gym_Pendulum-v1 --world_model.heads examples/own_loss.py:InverseDynamics

It is logged as `model/inverse_loss`, and `--world_model.scales.inverse 10` weighs it.
"""

from typing import Any

import tensorflow as tf

import tfwm


class InverseDynamics(tfwm.Head):
    """Predicts each action from the state before it and the observation after it."""

    def __init__(self, scope: tfwm.Scope, config: Any, model: tfwm.WorldModel) -> None:
        super().__init__()
        inputs = model.feature_size + model.latent_sizes["embed"]
        widths = [config.world_model.head_args.get("units", config.network.units)]
        self.network = tfwm.MLP(
            scope, inputs, widths, model.shapes.action, tfwm.Style.of(config.network)
        )

    def losses(self, batch: tfwm.Batch, seen: tfwm.Trajectory, noise: tfwm.Noise) -> dict[str, Any]:
        # The next state would give the action away, since it was computed from it.
        inputs = tf.concat([seen.features[:, :-1], seen.latents["embed"][:, 1:]], -1)
        errors = tf.reduce_sum(tf.square(self.network(inputs) - batch.action[:, 1:]), -1)
        errors = tf.where(batch.is_first[:, 1:], 0.0, errors)  # No action leads to a reset.
        return {"inverse": tf.pad(errors, [[0, 0], [1, 0]])}
