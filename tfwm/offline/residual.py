"""The network of both the denoiser and the energy: a residual MLP, given an observation."""

import functools
from typing import Any

import tensorflow as tf

from tfwm.config.schema import Config, DiffusionConfig, FlowConfig, IBCConfig, Init
from tfwm.contracts import Observation, Shapes
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import ACTIVATIONS, Dense, Normalization, Output, Style, drop
from tfwm.nn.scope import Scope
from tfwm.offline.trained import Trained
from tfwm.ops.noise import Noise


class SpectralDense(Dense):
    """Dense, with the kernel divided by its largest singular value."""

    def __init__(self, scope: Scope, inputs: int, outputs: int, init: Init) -> None:
        super().__init__(scope, inputs, outputs, init)
        start = (scope / "direction").rng().standard_normal((1, outputs))
        self.direction = scope.variable("direction", start, trainable=False)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        largest = tf.sqrt(tf.reduce_sum(tf.square(self._power_iteration())))
        return super().__call__(tf.cast(x, tf.float32) / largest)

    def refine(self) -> None:
        """Stores one step of the power iteration. Only training calls it."""
        self.direction.assign(tf.math.l2_normalize(self._power_iteration()))

    def _power_iteration(self) -> tf.Tensor:
        """[1, outputs]: the top singular vector times its singular value, once converged."""
        left = tf.math.l2_normalize(tf.matmul(self.direction, self.kernel, transpose_b=True))
        return tf.stop_gradient(left) @ self.kernel


class SpectralOutput(SpectralDense, Output):
    pass


class Block(tf.Module):
    """Norm, Dense, activation, Dense."""

    def __init__(
        self, scope: Scope, units: int, hidden: int, style: Style, layer: type[Dense]
    ) -> None:
        super().__init__()
        self.norm = Normalization(scope, units, style.norm, style.norm_epsilon)
        self.expand = layer(scope / "expand", units, hidden, style.init)
        self.activation = ACTIVATIONS[style.activation]
        self.contract = layer(scope / "contract", hidden, units, style.init)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.contract(self.activation(self.expand(self.norm(x))))


class ResidualMLP(tf.Module):
    """Maps N inputs for each of B observations.

    Its first layer is split in two, so that `context` does an observation's share of the work
    once, however many candidates and iterations follow.
    """

    def __init__(
        self,
        scope: Scope,
        shapes: Shapes,
        config: Config,
        *,
        inputs: int,
        outputs: int,
        units: int,
        blocks: int,
        expansion: int = 1,
        dropout: float = 0.0,
        spectral: bool = False,
    ) -> None:
        super().__init__()
        style = Style.of(config.network)
        layer, output = (SpectralDense, SpectralOutput) if spectral else (Dense, Output)
        self.dropout = dropout
        self.encoder = make_encoder(scope / "encoder", config, shapes)
        self.project = layer(scope / "context", self.encoder.size, units, style.init)
        self.embed = layer(scope / "in", inputs, units, style.init)
        self.blocks = [
            Block(scope / index, units, expansion * units, style, layer) for index in range(blocks)
        ]
        self.activation = ACTIVATIONS[style.activation]
        self.output = output(scope / "out", units, outputs, style.init)

    def context(self, observation: Observation) -> tf.Tensor:
        """[B, ...] to [B, units]."""
        return self.project(self.encoder(observation))

    def __call__(self, context: tf.Tensor, x: tf.Tensor, noise: Noise | None = None) -> tf.Tensor:
        """[B, N, inputs] to float32 [B, N, outputs]. Giving `noise` [B] turns dropout on."""
        x = self.embed(x) + context[:, None]
        for index, block in enumerate(self.blocks):
            x += block(x if noise is None else drop(x, self.dropout, noise.split(index)))
        return self.output(self.activation(x))


def trained_mlp(
    scope: Scope,
    config: Config,
    shapes: Shapes,
    section: DiffusionConfig | FlowConfig | IBCConfig,
    **layout: Any,
) -> Trained[ResidualMLP]:
    """A `ResidualMLP` with the size, the rate and the averaging that `section` asks for."""
    layout |= {"units": section.units, "blocks": section.blocks}
    build = functools.partial(ResidualMLP, shapes=shapes, config=config, **layout)
    return Trained(scope, build, config, lr=section.lr, decay=section.average)
