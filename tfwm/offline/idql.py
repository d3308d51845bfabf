"""Implicit diffusion Q-learning (Hansen-Estruch et al. 2023, arXiv:2304.10573).

The critics learn from the data's actions alone, and the actor only imitates them. The policy
improves on the data by choosing among the actor's samples.
"""

import functools

import tensorflow as tf

from tfwm.contracts import (
    Batch,
    Controller,
    Learner,
    Metrics,
    Mode,
    Observation,
    Shapes,
    Update,
    Window,
)
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline import objectives
from tfwm.offline.action_chunks import chunk_controller, nearest_valid_chunks, pick
from tfwm.offline.critics import ChunkQ, Value
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import Decisions, Outcomes, augment, decisions, outcomes
from tfwm.offline.latency import refuse_latency
from tfwm.offline.trained import Trained, scheduled_optimizer
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

# Each loss of the value, with the weights that resample the data into the policy that it values.
_OBJECTIVES = {
    "expectile": (objectives.expectile_loss, objectives.expectile_weights),
    "quantile": (objectives.quantile_loss, objectives.quantile_weights),
    "exponential": (objectives.exponential_loss, objectives.exponential_weights),
}


class IDQL(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        refuse_latency(config)
        self.config = own = config.idql
        self.shapes, self.offline = shapes, config.offline
        self.value_loss, self.resampling = _OBJECTIVES[own.loss]
        self.greed = own.sharpness if own.loss == "exponential" else own.expectile
        self.window = Window(config.offline.chunk + 1, observed=(0, self.offline.execute))
        self.actor = DiffusionActor(scope / "actor", config, shapes)
        widths = [own.units] * own.layers
        self.value = Value(scope / "value", config, shapes, widths)
        self.value_optimizer = scheduled_optimizer(scope / "value", self.value, own.lr, config)
        build = functools.partial(ChunkQ, config=config, shapes=shapes, widths=widths)
        self.q = Trained(scope / "q", build, config, lr=own.lr, decay=1 - own.target_rate)

    def update(self, batch: Batch, noise: Noise) -> Update:
        batch = augment(batch, noise.split("shift"), self.offline.observation_noise)
        data, result = self._examples(batch)
        metrics = self._update_value(data)
        target = self._target(result)
        with tf.GradientTape() as tape:
            loss, errors = self.q.live.loss(data, target, result.valid)
        return Update(metrics | self.q.step(tape, loss) | self.actor.update(data, noise), errors)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The Bellman error plus the actor's, since either can over-fit."""
        data, result = self._examples(batch)
        bellman, _ = self.q.live.loss(data, self._target(result), result.valid)
        return bellman + self.actor.error(data, noise)

    def controller(self, mode: Mode) -> Controller:
        config = self.config
        greed = self.greed if config.resample_weight == "auto" else config.resample_weight

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            samples = self.actor.sample(observation, config.samples, noise)
            chunks = nearest_valid_chunks(self.shapes, samples)
            scores = self._score(observation, chunks)
            if mode == "evaluate" or config.explore == "argmax":
                return pick(chunks, tf.argmax(scores, 1, tf.int32))
            weights = self.resampling(scores - self.value(observation)[:, None], greed)
            return pick(chunks, noise.split("choice").choice(weights))

        return chunk_controller(predict, self.shapes, self.offline.execute)

    def _examples(self, batch: Batch) -> tuple[Decisions, Outcomes]:
        result = outcomes(
            batch, self.offline.execute, self.shapes.discounts[0], self.offline.reward_shift
        )
        return decisions(batch), result

    def _score(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """[B, N], the lower of the two target networks."""
        return tf.reduce_min(self.q.ema(observation, chunks), 0)

    def _update_value(self, data: Decisions) -> Metrics:
        score = self._score(data.observation, data.chunk[:, None])[:, 0]
        with tf.GradientTape() as tape:
            value = self.value(data.observation)
            loss = masked_mean(self.value_loss(score - value, self.greed), data.valid)
        return self.value_optimizer.step(tape, loss) | {"value/mean": tf.reduce_mean(value)}

    def _target(self, result: Outcomes) -> tf.Tensor:
        value = self.value(result.observation)
        return objectives.bellman_target(result.reward, result.discount, value)
