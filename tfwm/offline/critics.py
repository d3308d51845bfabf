"""The values of observations and of action chunks."""

from collections.abc import Sequence

import tensorflow as tf

from tfwm.contracts import Observation, Shapes
from tfwm.core.config.schema import Config
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope
from tfwm.ops.nests import merge_axes, repeat_rows


class Value(tf.Module):
    """An observation [B, ...] to its value [B]."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        self.head = MLP(scope, self.encoder.size, widths, 1, Style.of(config.network))

    def __call__(self, observation: Observation) -> tf.Tensor:
        return self.head(self.encoder(observation))[:, 0]


class TwinQ(tf.Module):
    """Two estimates of a chunk's value. They see only the actions that would be executed."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.executed = config.offline.execute * shapes.action
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        inputs = self.encoder.size + self.executed
        self.heads = MLP(scope, inputs, widths, 1, Style.of(config.network), members=2)

    def __call__(self, observation: Observation, chunks: tf.Tensor) -> tf.Tensor:
        """`chunks` [B, N, chunk * A] to [2, B, N]."""
        count = chunks.shape[1]
        features = repeat_rows(self.encoder(observation), count)
        inputs = tf.concat([features, merge_axes(chunks[..., : self.executed])], -1)
        return tf.reshape(self.heads(inputs), [2, -1, count])
