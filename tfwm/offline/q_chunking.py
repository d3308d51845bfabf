"""Q-chunking (Li, Zhou and Levine 2025, arXiv:2507.07969).

A flow imitates the data's chunks, and the policy takes the best of its samples. Q sees every action
that earned a target's rewards, so a backup over several steps has no off-policy bias.
"""

import functools

import tensorflow as tf

from tfwm.contracts import (
    Batch,
    Controller,
    Learner,
    Mode,
    Observation,
    Shapes,
    Update,
    Window,
)
from tfwm.core.config.schema import Config
from tfwm.nn.scope import Scope
from tfwm.offline.action_chunks import chunk_controller, nearest_valid_chunks, pick
from tfwm.offline.critics import ChunkQ
from tfwm.offline.examples import augment, decisions, outcomes
from tfwm.offline.flow import FlowActor
from tfwm.offline.latency import refuse_latency
from tfwm.offline.objectives import bellman_target
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise


class QChunking(Learner):
    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        refuse_latency(config)
        self.config = own = config.q_chunking
        self.shapes, self.offline = shapes, config.offline
        self.window = Window(config.offline.chunk + 1, observed=(0, config.offline.execute))
        self.actor = FlowActor(scope / "actor", config, shapes)
        widths = [own.units] * own.layers
        build = functools.partial(ChunkQ, config=config, shapes=shapes, widths=widths)
        self.q = Trained(scope / "q", build, config, lr=own.lr, decay=1 - own.target_rate)

    def update(self, batch: Batch, noise: Noise) -> Update:
        batch = augment(batch, noise.split("shift"), self.offline.observation_noise)
        data, (target, valid) = decisions(batch), self._target(batch, noise)
        with tf.GradientTape() as tape:
            loss, errors = self.q.live.loss(data, target, valid)
        metrics = self.q.step(tape, loss) | {"q/mean": tf.reduce_mean(target)}
        return Update(metrics | self.actor.update(data, noise), errors)

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The Bellman error plus the actor's, since either can over-fit."""
        data = decisions(batch)
        bellman, _ = self.q.live.loss(data, *self._target(batch, noise))
        return bellman + self.actor.error(data, noise)

    def controller(self, mode: Mode) -> Controller:
        """The same in every mode: it explores through the flow's samples."""

        def predict(observation: Observation, noise: Noise) -> tf.Tensor:
            return self._best(self.q.ema, observation, self.config.samples, noise)

        return chunk_controller(predict, self.shapes, self.offline.execute)

    def _best(self, q: ChunkQ, observation: Observation, count: int, noise: Noise) -> tf.Tensor:
        """[B, chunk * A], the one of `count` samples that `q` scores highest."""
        chunks = nearest_valid_chunks(self.shapes, self.actor.sample(observation, count, noise))
        return pick(chunks, tf.argmax(tf.reduce_mean(q(observation, chunks), 0), 1, tf.int32))

    def _target(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """The return [B] of each window's chunk, and whether the window shows it."""
        steps, shift = self.offline.execute, self.offline.reward_shift
        result = outcomes(batch, steps, self.shapes.discounts[0], shift)
        # One pair of critics chooses and the other values, so that no error is counted twice.
        count = self.config.target_samples
        best = self._best(self.q.live, result.observation, count, noise.split("next"))
        value = tf.reduce_mean(self.q.ema(result.observation, best[:, None]), (0, 2))
        return bellman_target(result.reward, result.discount, value), result.valid
