"""Observations to embeddings."""

import tensorflow as tf

from tfwm.core.config.schema import NetworkConfig
from tfwm.nn.contracts import Observation, Shapes
from tfwm.nn.convolutions import Conv
from tfwm.nn.layers import MLP, Style
from tfwm.nn.scope import Scope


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


class Encoder(tf.Module):
    """An observation [N, ...] to float32 [N, size]: the image's embedding, then the vector's.

    With no `layers`, the vector is passed on as it is.
    """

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
