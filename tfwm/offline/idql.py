"""Implicit diffusion Q-learning (Hansen-Estruch et al. 2023, arXiv:2304.10573).

The critics learn from the data's actions alone, and the actor only imitates them. The policy
improves on the data by choosing among the actor's samples.
"""

import functools

import tensorflow as tf

from tfwm.contracts import Batch, Controller, Learner, Metrics, Mode, Observation, Shapes, Window
from tfwm.core.config.schema import Config
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller, nearest_valid_chunks, pick
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import Decisions, Outcomes, augment, decisions, outcomes
from tfwm.offline.objectives import expectile_loss, expectile_weights
from tfwm.offline.trained import Trained, scheduled_optimizer
from tfwm.ops.nests import merge_axes, repeat_rows
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean


class Value(tf.Module):
    """An observation [B, ...] to its value [B]."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        widths = [config.idql.units] * config.idql.layers
        self.head = MLP(scope, self.encoder.size, widths, 1, Style.of(config.network))

    def __call__(self, observation: Observation) -> tf.Tensor:
        return self.head(self.encoder(observation))[:, 0]


class TwinQ(tf.Module):
    """Two estimates of a chunk's value. They see only the actions that would be executed."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.executed = config.offline.execute * shapes.action
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        inputs, widths = self.encoder.size + self.executed, [config.idql.units] * config.idql.layers
        self.heads = MLP(scope, inputs, widths, 1, Style.of(config.network), members=2)

    def __call__(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """`chunks` [B, N, chunk * A] to [2, B, N]."""
        count = chunks.shape[1]
        features = repeat_rows(self.encoder(observation), count)
        inputs = tf.concat([features, merge_axes(chunks[..., : self.executed])], -1)
        return tf.reshape(self.heads(inputs), [2, -1, count])


class IDQL(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.config = own = config.idql
        self.shapes, self.execute = shapes, config.offline.execute
        self.window = Window(config.offline.chunk + 1, observed=(0, self.execute))
        self.actor = DiffusionActor(scope / "actor", config, shapes)
        self.value = Value(scope / "value", config, shapes)
        self.value_optimizer = scheduled_optimizer(scope / "value", self.value, own.lr, config)
        build = functools.partial(TwinQ, config=config, shapes=shapes)
        self.q = Trained(scope / "q", build, config, lr=own.lr, decay=1 - own.target_rate)

    def update(self, batch: Batch, noise: Noise) -> Metrics:
        data, result = self._examples(augment(batch, noise.split("shift")))
        metrics = self._update_value(data)
        target = self._target(result)
        with tf.GradientTape() as tape:
            loss = self._q_loss(data, target, result.valid)
        return metrics | self.q.step(tape, loss) | self.actor.update(data, noise)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The Bellman error plus the actor's, since either can over-fit."""
        data, result = self._examples(batch)
        bellman = self._q_loss(data, self._target(result), result.valid)
        return bellman + self.actor.error(data, noise)

    def controller(self, mode: Mode) -> Controller:
        config = self.config

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            samples = self.actor.sample(observation, config.samples, noise)
            chunks = nearest_valid_chunks(self.shapes, samples)
            scores = self._score(observation, chunks)
            if mode == "evaluate" or config.explore == "argmax":
                return pick(chunks, tf.argmax(scores, 1, tf.int32))
            weights = expectile_weights(scores - self.value(observation)[:, None], config.expectile)
            return pick(chunks, noise.split("choice").choice(weights))

        return chunk_controller(predict, self.shapes, self.execute)

    def _examples(self, batch: Batch) -> tuple[Decisions, Outcomes]:
        return decisions(batch), outcomes(batch, self.execute, self.shapes.discounts[0])

    def _score(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """[B, N], the lower of the two target networks."""
        return tf.reduce_min(self.q.ema(observation, chunks), 0)

    def _update_value(self, data: Decisions) -> Metrics:
        score = self._score(data.observation, data.chunk[:, None])[:, 0]
        with tf.GradientTape() as tape:
            value = self.value(data.observation)
            loss = masked_mean(expectile_loss(score - value, self.config.expectile), data.valid)
        return self.value_optimizer.step(tape, loss) | {"value/mean": tf.reduce_mean(value)}

    def _target(self, result: Outcomes) -> tf.Tensor:
        return result.reward + result.discount * self.value(result.observation)

    def _q_loss(self, data: Decisions, target: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        estimates = self.q.live(data.observation, data.chunk[:, None])[..., 0]
        return masked_mean(tf.reduce_mean(tf.square(estimates - target), 0), valid)
