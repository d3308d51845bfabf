"""A method of your own: plain behaviour cloning, with a Keras network.

tfwm train --method examples/own_method.py:Cloning --dataset demos.hdf5 --method_args '{lr: 3e-4}'
"""

from typing import Any

import keras
import tensorflow as tf

import tfwm


class Cloning(tfwm.Learner):
    """Regresses the recorded action, and takes the likeliest of each choice."""

    needs_dataset, needs_rewards, collects = True, False, False

    def __init__(self, scope: tfwm.Scope, config: Any, shapes: tfwm.Shapes) -> None:
        super().__init__()
        self.parts = [shapes.continuous, *shapes.choices]
        self.encoder = tfwm.make_encoder(scope / "encoder", config, shapes)
        hidden = [keras.layers.Dense(config.network.units, "silu") for _ in range(2)]
        self.network = keras.Sequential([*hidden, keras.layers.Dense(shapes.action)])
        lr, trained = config.method_args.get("lr", 1e-3), [self.encoder, self.network]
        self.optimizer = tfwm.Optimizer(scope / "policy", trained, lr, config.optimizer)

    def error(self, batch: tfwm.Batch, noise: tfwm.Noise) -> tf.Tensor:
        seen = {name: value[:, 0] for name, value in batch.observation.items()}
        taken = batch.action[:, 1]  # A row holds the action that led to it.
        counts = tf.cast(~(batch.is_first | batch.is_padding)[:, 1:], tf.float32)
        return tf.reduce_mean(counts * tf.square(self.network(self.encoder(seen)) - taken))

    def update(self, batch: tfwm.Batch, noise: tfwm.Noise) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = self.error(batch, noise)
        return self.optimizer.step(tape, loss)

    def controller(self, mode: str) -> tfwm.Controller:
        def act(carry: Any, observation: Any, previous: tf.Tensor, noise: tfwm.Noise) -> Any:
            amounts, *scores = tf.split(self.network(self.encoder(observation)), self.parts, -1)
            choices = [tf.one_hot(tf.argmax(score, -1), score.shape[-1]) for score in scores]
            return tf.concat([tf.clip_by_value(amounts, -1, 1), *choices], -1), carry

        return tfwm.Controller(initial=lambda rows: (), act=act)
