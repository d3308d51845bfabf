"""Observations to embeddings: our own networks, and the one place where an encoder is chosen."""

from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from tfwm.config.imports import import_callable
from tfwm.config.schema import Config, NetworkConfig
from tfwm.contracts import Observation, Shapes, Views
from tfwm.core.errors import UsageError
from tfwm.execution.graphs import is_training, training
from tfwm.nn.convolutions import Conv
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope


class Embedder(Protocol):
    """An observation [N, ...] to float32 [N, size]."""

    size: int

    def __call__(self, observation: Observation) -> tf.Tensor: ...


def make_encoder(
    scope: Scope, config: Config, shapes: Shapes, *, layers: int = 0, default: Any = None
) -> Embedder:
    """The encoder that `network.encoder` asks for, as a module with a `size`.

    It takes an encoded observation [N, ...] and returns float32 [N, size]. A frozen encoder is made
    once for the whole agent. So is a shared one, which the first network that asked for it trains.

    Args:
        layers: The hidden layers for the vector, if the encoder is the built-in one.
        default: `scope -> encoder`, in place of the built-in one.
    """
    network, memo = config.network, scope.shared
    if "encoder" in memo:
        return _Borrowed(memo["encoder"])
    encoder: Any
    if network.encoder != "auto":
        encoder = _UserEncoder(scope, config, shapes)
    else:
        encoder = default(scope) if default else StandardEncoder(scope, shapes, network, layers)
    frozen = network.freeze_encoder or getattr(encoder, "frozen", False)
    if frozen or network.share_encoder:
        memo["encoder"] = encoder
    return _Borrowed(encoder) if frozen else encoder


class StandardEncoder(tf.Module):
    """The image's embedding, then the vector's. With no `layers`, the vector is passed on."""

    def __init__(self, scope: Scope, shapes: Shapes, network: NetworkConfig, layers: int) -> None:
        super().__init__()
        self.parts: dict[str, ImageEncoder | MLP] = {}
        self.size = 0
        if shapes.image:
            self.parts["image"] = image = ImageEncoder(scope / "image", shapes.image, network)
            self.size += image.size
        if shapes.vector:
            widths = [network.units] * layers
            self.parts["vector"] = MLP(
                scope / "vector", shapes.vector, widths, 0, Style.of(network)
            )
            self.size += network.units if layers else shapes.vector

    def __call__(self, observation: Observation) -> tf.Tensor:
        parts = [part(observation[name]) for name, part in sorted(self.parts.items())]
        return tf.concat([tf.cast(part, tf.float32) for part in parts], -1)


class ImageEncoder(tf.Module):
    """Images [N, S, S, C] to [N, size].

    `strided` is our own: 4x4 patches, then two strided convolutions. `unpadded` is DreamerV1's and
    V2's, and `pooled` is DreamerV3's.
    """

    def __init__(self, scope: Scope, image: tuple[int, int, int], network: NetworkConfig) -> None:
        super().__init__()
        style, depth = Style.of(network), network.cnn_depth
        side, _, channels = image
        widths = {"strided": (2, 2, 4), "unpadded": (1, 2, 4, 8), "pooled": (2, 3, 4, 4)}
        self.layers = []
        for index, multiple in enumerate(widths[network.cnn]):
            common = (scope / index, channels, multiple * depth)
            if network.cnn == "pooled":
                layer, side = Conv(*common, 5, style, "pool"), side // 2
            elif network.cnn == "unpadded":
                layer, side = Conv(*common, 4, style, "stride", padding="VALID"), side // 2 - 1
            else:
                factor = 2 if index else 4
                layer, side = Conv(*common, 4, style, "stride", factor=factor), side // factor
            self.layers.append(layer)
            channels = multiple * depth
        self.size = side * side * channels

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in self.layers:
            x = layer(x)
        return tf.reshape(x, [-1, self.size])


class _UserEncoder(tf.Module):
    """Gives a user's `tfwm.Encoder` one time step at a time, and joins its answers."""

    def __init__(self, scope: Scope, config: Config, shapes: Shapes) -> None:
        super().__init__()
        self.shapes, self.execution, name = shapes, scope.execution, config.network.encoder
        self.encoder = scope.make(import_callable(name, "encoder"), config, shapes.of_one_step())
        self.frozen = getattr(self.encoder, "frozen", False)
        blank = {"vector": tf.zeros([2, shapes.vector])} if shapes.vector else {}
        blank |= {"image": tf.zeros([2, *shapes.image])} if shapes.image else {}
        with training(False):
            self.size = self(blank).shape[-1]  # This also has Keras make its variables.
        scope.adopt_all()

    def __call__(self, observation: Observation) -> tf.Tensor:
        if self.shapes.cameras:
            return self.execution.on_images(self._embed, observation)
        return self._embed(observation)

    def _embed(self, observation: Observation) -> tf.Tensor:
        steps, cameras = self.shapes.history, self.shapes.cameras
        rows = tf.shape(observation["image" if cameras else "vector"])[0]
        vectors = [tf.zeros([rows, 0])] * steps
        if self.shapes.vector:
            vectors = tf.split(observation["vector"], steps, -1)
        images = tf.split(observation["image"] + 0.5, steps, -1) if cameras else [None] * steps
        embeddings = []
        for vector, image in zip(vectors, images, strict=True):
            parts = tf.split(image, list(cameras.values()), -1) if cameras else []
            views = Views(dict(zip(cameras, parts, strict=True)), vector)
            embedding = self.encoder(views, training=is_training())
            if not tf.is_tensor(embedding) or embedding.shape.rank != 2:
                found = getattr(embedding, "shape", type(embedding).__name__)
                raise UsageError(f"An encoder must return one tensor [N, size], not {found}.")
            embeddings.append(tf.cast(embedding, tf.float32))
        return tf.concat(embeddings, -1)


class _Borrowed:
    """An encoder that its user cannot change: it holds no variable, and passes no gradient."""

    def __init__(self, encoder: Embedder) -> None:
        self.size = encoder.size
        self._encode: Callable[[Observation], tf.Tensor] = encoder.__call__

    def __call__(self, observation: Observation) -> tf.Tensor:
        with training(False):
            return tf.stop_gradient(self._encode(observation))
