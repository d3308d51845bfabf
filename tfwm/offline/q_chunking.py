"""Q-chunking (Li, Zhou and Levine 2025, arXiv:2507.07969).

A flow imitates the data's chunks, and the policy takes the best of its samples. Q sees every action
that earned a target's rewards, so a backup over several steps has no off-policy bias.
"""

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.contracts import Batch, Mode, Observation, Shapes, Update
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import nearest_valid_chunks, pick
from tfwm.offline.critics import ChunkQ, QLearner
from tfwm.offline.examples import decisions
from tfwm.offline.flow import FlowActor
from tfwm.ops.noise import Noise


class QChunking(QLearner):
    make_actor = FlowActor

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__(scope, config, shapes, config.q_chunking)
        self.config = config.q_chunking

    def learn(self, batch: Batch, noise: Noise) -> Update:
        data, (target, valid) = decisions(batch), self.target(batch, noise)
        with tf.GradientTape() as tape:
            loss, errors = self.q_loss(data, target, valid)
        metrics = self.q.step(tape, loss) | {"q/mean": tf.reduce_mean(target)}
        return Update(metrics | self.actor.update(data, noise), errors)

    def predict(self, mode: Mode, observation: Observation, noise: Noise) -> tf.Tensor:
        """The same in every mode: it explores through the flow's samples."""
        return self._best(self.q.ema, observation, self.config.samples, noise)

    def next_value(self, observation: Observation, noise: Noise) -> tf.Tensor:
        # One pair of critics chooses and the other values, so that no error is counted twice.
        best = self._best(self.q.live, observation, self.config.target_samples, noise)
        return tf.reduce_mean(self.q.ema(observation, best[:, None]), (0, 2))

    def _best(self, q: ChunkQ, observation: Observation, count: int, noise: Noise) -> tf.Tensor:
        """[B, chunk * A], the one of `count` samples that `q` scores highest."""
        chunks = nearest_valid_chunks(self.shapes, self.actor.sample(observation, count, noise))
        return pick(chunks, tf.argmax(tf.reduce_mean(q(observation, chunks), 0), 1, tf.int32))
