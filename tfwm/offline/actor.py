"""What diffusion and flow models of the data's action chunks have in common."""

import abc
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tfwm.config.schema import Config, DiffusionConfig, FlowConfig
from tfwm.contracts import Metrics, Observation, Shapes
from tfwm.nn.scope import Scope
from tfwm.offline.anchor import Anchor, Frame
from tfwm.offline.examples import Decisions
from tfwm.offline.latency import Prefix
from tfwm.offline.residual import ResidualMLP, trained_mlp
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import masked_mean

TIME_FEATURES = 16

Field: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""The network, given each row's observation: noisy chunks [B, N, D], and features of how noisy
they are that broadcast to [B, N, TIME_FEATURES], to [B, N, D]."""


class Actor(tf.Module, abc.ABC):
    """Turns normal noise into chunks like the data's, given the observation."""

    def __init__(
        self, scope: Scope, config: Config, shapes: Shapes, section: DiffusionConfig | FlowConfig
    ) -> None:
        super().__init__()
        self.execution, self.latency = scope.execution, config.offline.latency
        self.action_size, self.size = shapes.action, config.offline.chunk * shapes.action
        inputs = self.size * (2 if self.latency else 1) + TIME_FEATURES
        layout = {"expansion": section.expansion, "dropout": section.dropout}
        self.network = trained_mlp(
            scope, config, shapes, section, inputs=inputs, outputs=self.size, **layout
        )
        self.anchor = None
        if config.offline.relative and shapes.vector:
            self.anchor = Anchor(scope / "anchor", config, shapes)

    @abc.abstractmethod
    def squared_errors(self, field: Field, chunk: tf.Tensor, noise: Noise) -> tf.Tensor:
        """[B, 1, D], for the data's `chunk` [B, 1, D] with a random amount of noise."""

    @abc.abstractmethod
    def generate(self, field: Field, start: tf.Tensor, noise: Noise, frame: Frame) -> tf.Tensor:
        """Standard normal `start` [B, N, D] to chunks, as `frame` encodes them."""

    def update(self, data: Decisions, noise: Noise) -> Metrics:
        metrics = self.anchor.update(data) if self.anchor else {}
        with tf.GradientTape() as tape:
            loss = self._loss(self.network.live, data, noise, dropout=noise.split("dropout"))
        return metrics | self.network.step(tape, loss)

    def error(self, data: Decisions, noise: Noise) -> tf.Tensor:
        """The loss of the weights that act."""
        return self._loss(self.network.ema, data, noise, dropout=None)

    def sample(
        self, observation: Observation, count: int, noise: Noise, prefix: Prefix | None = None
    ) -> tf.Tensor:
        """[B, count, D], independent draws from the averaged weights.

        With a latency it needs a `prefix`, and the result means nothing in the prefix's place.
        """
        network, frame = self.network.ema, self._frame(observation)
        if prefix is not None:
            prefix = prefix._replace(chunk=frame.encode(prefix.chunk[:, None])[:, 0])

        def generate(
            context: tf.Tensor, noise: Noise, prefix: Prefix | None, frame: Frame
        ) -> tf.Tensor:
            start = noise.split("start").normal(count, self.size)
            field = _given(network, context, prefix, None)
            return frame.decode(self.generate(field, start, noise, frame))

        return self.execution.subfunction(generate)(
            network.context(observation), noise, prefix, frame
        )

    def _frame(self, observation: Observation) -> Frame:
        return self.anchor(observation) if self.anchor else Frame(tf.zeros([]), tf.ones([]))

    def _loss(
        self, network: ResidualMLP, data: Decisions, noise: Noise, dropout: Noise | None
    ) -> tf.Tensor:
        prefix, chunk = None, self._frame(data.observation).encode(data.chunk[:, None])
        if self.latency:  # Shorter prefixes occur at an episode's start.
            steps = noise.split("prefix").integers(self.latency + 1)
            prefix = Prefix.of(chunk[:, 0], steps, self.action_size)
        field = _given(network, network.context(data.observation), prefix, dropout)
        errors = self.squared_errors(field, chunk, noise)[:, 0]
        losses = tf.reduce_mean(errors, 1) if prefix is None else prefix.mean_of_rest(errors)
        return masked_mean(losses, data.valid)


def _given(
    network: ResidualMLP, context: tf.Tensor, prefix: Prefix | None, dropout: Noise | None
) -> Field:
    def field(x: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        shown = x if prefix is None else prefix.show(x)
        return network(context, tf.concat([shown, time + tf.zeros_like(x[..., :1])], -1), dropout)

    return field
