"""The values of observations and of action chunks, and learners that choose by them."""

import abc
import functools
from collections.abc import Sequence

import tensorflow as tf

from tfwm.config.schema import Config, IDQLConfig, QChunkingConfig
from tfwm.contracts import Batch, Observation, Shapes
from tfwm.nn.critics import QEnsemble
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.offline.diffusion import DiffusionActor
from tfwm.offline.examples import Decisions, decisions, outcomes
from tfwm.offline.flow import FlowActor
from tfwm.offline.learner import ChunkLearner
from tfwm.offline.objectives import bellman_loss, bellman_target
from tfwm.offline.trained import Trained
from tfwm.ops.nests import merge_axes, repeat_rows
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean


class Value(tf.Module):
    """An observation [B, ...] to its value [B]."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        self.head = MLP(scope, self.encoder.size, widths, 1, Style.of(config.network))

    def __call__(self, observation: Observation) -> tf.Tensor:
        return self.head(self.encoder(observation))[:, 0]


class ChunkQ(tf.Module):
    """Two estimates of a chunk's value. They see only the actions that would be executed."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.executed = config.offline.execute * shapes.action
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        inputs = self.encoder.size + self.executed
        self.q = QEnsemble(scope, inputs, dict(enumerate(widths)), 2, Style.of(config.network))

    def __call__(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """`chunks` [B, N, chunk * A] to [2, B, N]."""
        count = chunks.shape[1]
        features = repeat_rows(self.encoder(observation), count)
        inputs = tf.concat([features, merge_axes(chunks[..., : self.executed])], -1)
        return tf.reshape(self.q(inputs).mean(), [2, -1, count])


class QLearner(ChunkLearner):
    """An `actor` that imitates the data, and a `q` that learns what its chunks lead to."""

    make_actor: type[DiffusionActor | FlowActor]

    def __init__(
        self, scope: Scope, config: Config, shapes: Shapes, section: IDQLConfig | QChunkingConfig
    ) -> None:
        super().__init__(config, shapes)
        self.window = self.window._replace(observed=(0, config.offline.execute))
        self.actor = self.make_actor(scope / "actor", config, shapes)
        widths = [section.units] * section.layers
        build = functools.partial(ChunkQ, config=config, shapes=shapes, widths=widths)
        self.q = Trained(scope / "q", build, config, lr=section.lr, decay=1 - section.target_rate)

    @abc.abstractmethod
    def next_value(self, observation: Observation, noise: Noise) -> tf.Tensor:
        """[B], what a backup takes an observation to be worth."""

    def error(self, batch: Batch, noise: Noise) -> tf.Tensor:
        """The Bellman error plus the actor's, since either can over-fit."""
        data = decisions(batch)
        bellman, _ = self.q_loss(data, *self.target(batch, noise))
        return bellman + self.actor.error(data, noise)

    def target(self, batch: Batch, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """The return [B] of each window's chunk, and whether the window shows it."""
        steps, shift = self.offline.execute, self.offline.reward_shift
        result = outcomes(batch, steps, self.shapes.discounts[0], shift)
        value = self.next_value(result.observation, noise.split("next"))
        return bellman_target(result.reward, result.discount, value), result.valid

    def q_loss(
        self, data: Decisions, target: tf.Tensor, valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The Bellman loss of the data's chunks, and the size of each one's TD error [B]."""
        squares = bellman_loss(self.q.live(data.observation, data.chunk[:, None])[..., 0], target)
        return masked_mean(squares, valid), tf.where(valid, tf.sqrt(squares), 0.0)
