"""Features back to observations."""

import tensorflow as tf

from tfwm.config.schema import Config, NetworkConfig
from tfwm.contracts import Decoder, Observation, WorldModel
from tfwm.models.cells import BLOCKS, BlockDense, to_blocks
from tfwm.nn.convolutions import Conv
from tfwm.nn.layers import ACTIVATIONS, MLP, Dense, Normalization, Style
from tfwm.nn.scope import Scope


class StandardDecoder(Decoder):
    def __init__(self, scope: Scope, config: Config, model: WorldModel) -> None:
        super().__init__()
        shapes, size, network = model.shapes, model.feature_size, config.network
        self.parts: dict[str, ImageDecoder | MLP] = {}
        if shapes.image:
            deter = model.latent_sizes.get("deter", (size - 1) // BLOCKS * BLOCKS)
            self.parts["image"] = ImageDecoder(
                scope / "image", deter, size - deter, shapes.image, network
            )
        if shapes.vector:
            widths = [network.units] * config.world_model.decoder_layers
            self.parts["vector"] = MLP(
                scope / "vector", size, widths, shapes.vector, Style.of(network)
            )

    def __call__(self, features: tf.Tensor) -> Observation:
        return {name: part(features) for name, part in self.parts.items()}

    def vector(self, features: tf.Tensor) -> tf.Tensor:
        return self.parts["vector"](features)


class ImageDecoder(tf.Module):
    """Features [N, stoch + deter] to float32 images [N, S, S, C], mirroring `ImageEncoder`.

    Only the `pooled` kind treats the two parts differently.
    """

    def __init__(
        self,
        scope: Scope,
        deter: int,
        stoch: int,
        image: tuple[int, int, int],
        network: NetworkConfig,
    ) -> None:
        super().__init__()
        style, d = Style.of(network), network.cnn_depth
        self.split = [stoch, deter]
        self.kind, channels = network.cnn, image[2]
        side, width = (1, 32 * d) if self.kind == "unpadded" else (image[0] // 16, 4 * d)
        self.grid, size = (side, side, width), side * side * width
        if self.kind == "pooled":
            self.deter = BlockDense(scope / "deter", deter, size, style)
            self.stoch = MLP(scope / "stoch", stoch, [2 * network.units], size, style)
        else:
            self.input = Dense(scope / "input", deter + stoch, size, style.init)
        if self.kind != "unpadded":
            self.norm = Normalization(scope / "input", width, style.norm, style.norm_epsilon)
            self.activation = ACTIVATIONS[style.activation]

        stages = {  # The channels, the kernel's size and the way up.
            "strided": [
                (2 * d, 4, "transpose"),
                (2 * d, 4, "transpose"),
                (channels, 1, "subpixel"),
            ],
            "unpadded": [
                (outputs, kernel, "transpose")
                for outputs, kernel in ((4 * d, 5), (2 * d, 5), (d, 6), (channels, 6))
            ],
            "pooled": [(outputs, 5, "nearest") for outputs in (4 * d, 3 * d, 2 * d, channels)],
        }[self.kind]
        self.layers = []
        for index, (outputs, kernel, resample) in enumerate(stages):
            self.layers.append(
                Conv(
                    scope / index,
                    width,
                    outputs,
                    kernel,
                    style,
                    resample,  # type: ignore[arg-type]
                    factor=4 if resample == "subpixel" else 2,
                    padding="VALID" if self.kind == "unpadded" else "SAME",
                    linear=index == len(stages) - 1,
                )
            )
            width = outputs

    def __call__(self, features: tf.Tensor) -> tf.Tensor:
        x = self._grid(features)
        for layer in self.layers:
            x = layer(x)
        x = tf.cast(x, tf.float32)
        return tf.sigmoid(x) - 0.5 if self.kind == "pooled" else x

    def _grid(self, features: tf.Tensor) -> tf.Tensor:
        shape = [-1, *self.grid]
        if self.kind == "pooled":
            # Each block of the state supplies an eighth of the channels, at every position.
            stoch, deter = tf.split(features, list(self.split), -1)
            blocks = self.deter(to_blocks(deter))
            blocks = tf.reshape(blocks, [BLOCKS, -1, shape[3] // BLOCKS])
            x = tf.reshape(tf.transpose(blocks, [1, 0, 2]), shape)
            x += tf.reshape(tf.cast(self.stoch(stoch), x.dtype), shape)
        else:
            x = tf.reshape(self.input(features), shape)
        return x if self.kind == "unpadded" else self.activation(self.norm(x))
