"""Implicit diffusion Q-learning (Hansen-Estruch et al. 2023, arXiv:2304.10573).

The critics learn from the data's actions alone, and the actor only imitates them. The policy
improves on the data by choosing among the actor's samples.
"""

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Metrics, Mode, Observation, Shapes, Update
from tfwm.nn.scope import Scope
from tfwm.offline import objectives
from tfwm.offline.action_chunks import nearest_valid_chunks, pick
from tfwm.offline.critics import QLearner, Value
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import Decisions, decisions
from tfwm.offline.trained import scheduled_optimizer
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

# Each loss of the value, with the weights that resample the data into the policy that it values.
_OBJECTIVES = {
    "expectile": (objectives.expectile_loss, objectives.expectile_weights),
    "quantile": (objectives.quantile_loss, objectives.quantile_weights),
    "exponential": (objectives.exponential_loss, objectives.exponential_weights),
}


class IDQL(QLearner):
    make_actor = DiffusionActor

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(scope, config, shapes, config.idql)
        self.config = idql = config.idql
        self.value_loss, self.resampling = _OBJECTIVES[idql.loss]
        self.greed = idql.sharpness if idql.loss == "exponential" else idql.expectile
        self.value = Value(scope / "value", config, shapes, [idql.units] * idql.layers)
        self.value_optimizer = scheduled_optimizer(scope / "value", self.value, idql.lr, config)

    def learn(self, batch: Batch, noise: Noise) -> Update:
        data = decisions(batch)
        metrics = self._update_value(data)
        target, valid = self.target(batch, noise)
        with tf.GradientTape() as tape:
            loss, errors = self.q_loss(data, target, valid)
        return Update(metrics | self.q.step(tape, loss) | self.actor.update(data, noise), errors)

    def predict(self, mode: Mode, observation: Observation, noise: Noise) -> tf.Tensor:
        config = self.config
        samples = self.actor.sample(observation, config.samples, noise)
        chunks = nearest_valid_chunks(self.shapes, samples)
        scores = self._score(observation, chunks)
        if mode == "evaluate" or config.explore == "argmax":
            return pick(chunks, tf.argmax(scores, 1, tf.int32))
        greed = self.greed if config.resample_weight == "auto" else config.resample_weight
        weights = self.resampling(scores - self.value(observation)[:, None], greed)
        return pick(chunks, noise.split("choice").choice(weights))

    def next_value(self, observation: Observation, noise: Noise) -> tf.Tensor:
        return self.value(observation)

    def _score(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """[B, N], the lower of the two target networks."""
        return tf.reduce_min(self.q.ema(observation, chunks), 0)

    def _update_value(self, data: Decisions) -> Metrics:
        score = self._score(data.observation, data.chunk[:, None])[:, 0]
        with tf.GradientTape() as tape:
            value = self.value(data.observation)
            loss = masked_mean(self.value_loss(score - value, self.greed), data.valid)
        return self.value_optimizer.step(tape, loss) | {"value/mean": tf.reduce_mean(value)}
