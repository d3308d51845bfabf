"""The values of observations and of action chunks."""

from collections.abc import Sequence

import tensorflow as tf

from tfwm.contracts import Observation, Shapes
from tfwm.core.config.schema import Config
from tfwm.nn.critics import QEnsemble
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.offline.examples import Decisions
from tfwm.offline.objectives import bellman_loss
from tfwm.ops.nests import merge_axes, repeat_rows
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

    def loss(
        self, data: Decisions, target: tf.Tensor, valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The Bellman loss of the data's chunks, and the size of each one's TD error [B]."""
        squares = bellman_loss(self(data.observation, data.chunk[:, None])[..., 0], target)
        return masked_mean(squares, valid), tf.where(valid, tf.sqrt(squares), 0.0)
