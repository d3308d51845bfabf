"""The networks of TD-MPC2 that end in a latent: groups of eight entries, each summing to one."""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from tfwm.config.schema import Config, TDMPC2Config
from tfwm.contracts import Observation, Shapes
from tfwm.nn.convolutions import Conv
from tfwm.nn.encoders import make_encoder
from tfwm.nn.layers import MLP, TDMPC2_STYLE, Normalization, Split, Style
from tfwm.nn.scope import Scope
from tfwm.ops.planning import simnorm

_KERNELS_AND_STRIDES = ((7, 2), (5, 2), (3, 2), (3, 1))
_CHANNELS, _PUBLISHED_SIDE = 32, 64


class LatentMLP(tf.Module):
    """Hidden layers of the given `widths`, then Dense, LayerNorm and SimNorm."""

    def __init__(self, scope: Scope, inputs: int, widths: Sequence[int], latent: int) -> None:
        super().__init__()
        self.network = MLP(scope, inputs, widths, latent, TDMPC2_STYLE)
        self.norm = Normalization(
            scope / "out", latent, TDMPC2_STYLE.norm, TDMPC2_STYLE.norm_epsilon
        )

    def __call__(self, x: tf.Tensor | Split) -> tf.Tensor:
        return simnorm(self.norm(self.network(x)))


class ConvStack(tf.Module):
    """Images [N, S, S, C] to float32 [N, size], channel by channel."""

    def __init__(self, scope: Scope, image: tuple[int, int, int]) -> None:
        super().__init__()
        side, _, channels = image
        padded = side < _PUBLISHED_SIDE  # Unpadded, little or nothing of a small image is left.
        self.layers = []
        for index, (size, stride) in enumerate(_KERNELS_AND_STRIDES):
            layer = Conv(
                scope / index,
                channels,
                _CHANNELS,
                size,
                Style("relu", "none", "small"),
                "stride",
                factor=stride,
                padding="SAME" if padded else "VALID",
                linear=index == len(_KERNELS_AND_STRIDES) - 1,
            )
            # PyTorch's initial values, which the paper keeps for its convolutions.
            rng, limit = (scope / index).rng(), 1 / math.sqrt(size * size * channels)
            for weight in (layer.kernel, layer.bias):
                weight.assign(rng.uniform(-limit, limit, weight.shape).astype("float32"))
            self.layers.append(layer)
            side, channels = (side - (1 if padded else size)) // stride + 1, _CHANNELS
        self.size = side * side * channels

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.layers:
            x = layer(x)
        return tf.cast(tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [-1, self.size]), tf.float32)


class PublishedEncoder(tf.Module):
    """An observation [N, ...] to float32 [N, size], by the paper's networks."""

    def __init__(self, scope: Scope, config: TDMPC2Config, shapes: Shapes) -> None:
        super().__init__()
        self.parts: dict[str, ConvStack | MLP] = {}
        self.size = 0
        if shapes.image:
            self.parts["image"] = image = ConvStack(scope / "image", shapes.image)
            self.size += image.size
        if shapes.vector:
            widths = [config.encoder_units] * (config.encoder_layers - 1)
            self.parts["vector"] = MLP(scope / "vector", shapes.vector, widths, 0, TDMPC2_STYLE)
            self.size += config.encoder_units

    def __call__(self, observation: Observation) -> tf.Tensor:
        parts = [part(observation[name]) for name, part in sorted(self.parts.items())]
        return tf.concat([tf.cast(part, tf.float32) for part in parts], -1)


class LatentEncoder(tf.Module):
    """An observation [N, ...] to a latent [N, Z].

    The vector comes with the task's embedding, of `task_units` entries, already appended.
    """

    def __init__(self, scope: Scope, config: Config, shapes: Shapes, task_units: int) -> None:
        super().__init__()
        settings, seen = (
            config.tdmpc2,
            dataclasses.replace(shapes, vector=shapes.vector + task_units),
        )
        self.embed = make_encoder(
            scope, config, seen, default=lambda scope: PublishedEncoder(scope, settings, seen)
        )
        fits = self.embed.size == settings.latent and not shapes.vector
        fits &= isinstance(self.embed, PublishedEncoder)
        self.to_latent = simnorm if fits else LatentMLP(scope, self.embed.size, [], settings.latent)

    def __call__(self, observation: Observation) -> tf.Tensor:
        return self.to_latent(self.embed(observation))
