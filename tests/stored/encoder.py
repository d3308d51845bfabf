"""A user's encoder, which a stored run names. The run holds this file's digest: do not edit it."""

import keras
import tensorflow as tf

import tfwm


class KerasEncoder(tfwm.Encoder):
    def __init__(self, scope, config, shapes):
        super().__init__()
        self.dense = keras.layers.Dense(config.network.encoder_args["units"], "tanh")
        self.gain = tf.Variable(1.0)

    def __call__(self, views, *, training):
        return self.gain * self.dense(views.vector)
