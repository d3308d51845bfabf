"""Parts as users write them, with plain variables and Keras layers. Some are wrong on purpose."""

import itertools

import keras
import tensorflow as tf

import tfwm
from examples.own_encoder import Pretrained


class TinyBackbone(Pretrained):
    def make_backbone(self):
        return keras.Sequential([keras.layers.Conv2D(2, 8, 8, activation="tanh")])


class Spy(tfwm.Encoder):
    """Trainable, with a batch norm, and keeps what it was shown."""

    calls = []  # noqa: RUF012

    def __init__(self, scope, config, shapes):
        super().__init__()
        size = config.network.encoder_args.get("size", 4)
        self.dense = keras.layers.Dense(size, use_bias=False)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def __call__(self, views, *, training):
        Spy.calls.append((views, training))
        means = [tf.reduce_mean(image, [1, 2]) for image in views.cameras.values()]
        return self.norm(self.dense(tf.concat([*means, views.vector], -1)), training=training)


class Plain(tfwm.Behavior):
    """Learns to push by 0.5, through a plain variable, a Keras layer and a frozen one."""

    def __init__(self, scope, config, model):
        super().__init__()
        self.model, self.offset = model, tf.Variable(tf.zeros([model.shapes.action]))
        self.layers = {"frozen": keras.layers.Dense(3, trainable=False)}
        self.head = keras.layers.Dense(model.shapes.action)
        trained = [self.offset, self.layers, self.head]
        self.optimizer = tfwm.Optimizer(scope / "policy", trained, 0.02, config.optimizer)

    def push(self, features):
        return tf.tanh(self.head(self.layers["frozen"](features)) + self.offset)

    def act(self, state, carry, noise, *, sample):
        return self.push(self.model.features(state)), carry

    def update(self, experience, noise):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.push(experience.features) - 0.5))
        return tfwm.Feedback(self.optimizer.step(tape, loss))


STRAY = tf.Variable(0.1, name="stray")


class UsesAGlobal(Plain):
    def push(self, features):
        return super().push(features) * STRAY


class MakesLayersLate(Plain):
    def push(self, features):
        return keras.layers.Dense(2)(features)


class HasAnIdleWeight(Plain):
    def push(self, features):
        return tf.tanh(self.head(self.layers["frozen"](features)))


class LearnsOutsideVariables(Plain):
    counter = itertools.count()

    def __init__(self, scope, config, model):
        super().__init__(scope, config, model)
        self.gain = 1 / (2 + next(self.counter))

    def push(self, features):
        return self.gain * super().push(features)


class Constant(tfwm.Guide):
    def __init__(self, scope, config, model):
        super().__init__()
        self.model = model

    def act(self, state, carry, noise, *, sample):
        return tf.zeros_like(self.model.features(state)[:, : self.model.shapes.action]), carry

    def value(self, state, noise):
        return tf.zeros_like(self.model.features(state)[:, 0])


class Recorder(keras.callbacks.Callback):
    lines, videos = [], []

    def __init__(self, label):
        super().__init__()
        self.label = label

    def on_log(self, step, figures):
        self.lines.append((self.label, figures))

    def on_video(self, step, name, frames):
        self.videos.append((name, frames.dtype, frames.ndim))
