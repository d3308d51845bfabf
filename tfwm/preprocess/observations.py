"""Between a task's raw observation columns and what the networks see."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tfwm.config.schema import ObservationConfig
from tfwm.contracts import Observation
from tfwm.core.images import overlaps
from tfwm.core.spaces import Leaf, Spaces
from tfwm.nn.normalizers import Moments
from tfwm.nn.scope import Scope
from tfwm.ops.transforms import symexp, symlog

Columns = dict[str, tf.Tensor]


class ObservationCodec(tf.Module):
    """Joins columns [N, ...] into one `vector` [N, D] and one `image` [N, S, S, C]."""

    def __init__(self, scope: Scope, spaces: Spaces, config: ObservationConfig) -> None:
        super().__init__()
        self.config = config
        leaves = spaces.observations.items()
        self.images = {key: leaf for key, leaf in leaves if leaf.kind == "image"}
        self.vectors = {key: leaf for key, leaf in leaves if leaf.kind != "image"}
        self.vector_size = sum(map(_width, self.vectors.values()))
        self.cameras = {leaf.label or "image": _channels(leaf) for leaf in self.images.values()}
        self.channels = sum(self.cameras.values())
        # Bytes have a known range. Depth and other float images are standardised per channel.
        sizes = {
            key: _channels(leaf) if leaf.kind == "image" else leaf.size
            for key, leaf in leaves
            if leaf.stored_dtype == "float32"
            and (leaf.kind == "image" or config.normalize == "standard")
        }
        self.moments = {key: Moments(scope / key, size) for key, size in sizes.items()}

    def update(self, columns: Columns) -> None:
        for key, moments in self.moments.items():
            x = columns[key]
            is_image = key in self.images
            moments.update(_channels_last(self.images[key], x) if is_image else _flatten(x))

    def encode(self, columns: Columns) -> Observation:
        images = [self._encode_image(key, columns[key]) for key in self.images]
        vectors = [self._encode_vector(key, _flatten(columns[key])) for key in self.vectors]
        parts = {"image": images, "vector": vectors}
        return {name: tf.concat(values, -1) for name, values in parts.items() if values}

    def decode(self, observation: Observation) -> Columns:
        """The inverse of `encode`: every column in its own shape, units and stored type."""
        columns = {}
        for name, leaves, width, decode in (
            ("image", self.images, _channels, self._decode_image),
            ("vector", self.vectors, _width, self._decode_vector),
        ):
            if leaves:
                parts = tf.split(observation[name], list(map(width, leaves.values())), -1)
                for (key, leaf), part in zip(leaves.items(), parts, strict=True):
                    columns[key] = tf.reshape(decode(key, part), [-1, *leaf.shape])
        return columns

    def _encode_vector(self, key: str, x: tf.Tensor) -> tf.Tensor:
        leaf = self.vectors[key]
        if leaf.kind == "discrete":
            ranges = enumerate(zip(leaf.low, leaf.choices, strict=True))
            return tf.concat([tf.one_hot(x[:, i] - int(low), n) for i, (low, n) in ranges], -1)
        if key in self.moments:
            return self.moments[key].standardize(x)
        return symlog(x) if self.config.normalize == "symlog" else x

    def _decode_vector(self, key: str, x: tf.Tensor) -> tf.Tensor:
        leaf = self.vectors[key]
        if leaf.kind == "discrete":
            groups = tf.split(x, leaf.choices, -1)
            indices = tf.stack([tf.argmax(group, -1, tf.int32) for group in groups], -1)
            return indices + np.array(leaf.low, np.int32)
        if key in self.moments:
            return self.moments[key].restore(x)
        return symexp(x) if self.config.normalize == "symlog" else x

    def _encode_image(self, key: str, x: tf.Tensor) -> tf.Tensor:
        leaf = self.images[key]
        x = tf.cast(_channels_last(leaf, x), tf.float32)
        if key in self.moments:
            x = self.moments[key].standardize(x) / 4
        else:
            low, high = leaf.pixel_range
            scale = 1 / max(high - low, 1)
            x = x * scale - (0.5 + low * scale)
        return _resize(x, self.config.image_size, self.config.image_size)

    def _decode_image(self, key: str, x: tf.Tensor) -> tf.Tensor:
        leaf = self.images[key]
        x = _resize(x, *leaf.resolution)
        if key in self.moments:
            x = self.moments[key].restore(4 * x)
        else:
            low, high = leaf.pixel_range
            x = tf.round((x + 0.5) * (high - low) + low)
            x = tf.cast(tf.clip_by_value(x, low, high), tf.uint8)
        return _native_order(leaf, x)


def _width(leaf: Leaf) -> int:
    return sum(leaf.choices) if leaf.kind == "discrete" else leaf.size


def _channels(leaf: Leaf) -> int:
    return leaf.size // math.prod(leaf.resolution)


def _flatten(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def _channels_last(leaf: Leaf, x: tf.Tensor) -> tf.Tensor:
    """Images [N, ...] as [N, H, W, C], with the frames of a stack joined along the channels."""
    leaf = dataclasses.replace(leaf, shape=tuple(x.shape[1:]))  # A dataset's may be small already.
    before, pixels, after = _blocks(leaf)
    if before > 1:
        x = tf.transpose(tf.reshape(x, [-1, before, pixels, after]), [0, 2, 1, 3])
    return tf.reshape(x, [-1, *leaf.resolution, before * after])


def _native_order(leaf: Leaf, x: tf.Tensor) -> tf.Tensor:
    """The inverse of `_channels_last`, up to a reshape."""
    before, pixels, after = _blocks(leaf)
    if before == 1:
        return x
    return tf.transpose(tf.reshape(x, [-1, pixels, before, after]), [0, 2, 1, 3])


def _blocks(leaf: Leaf) -> tuple[int, int, int]:
    """The sizes of an image's axes before its height and width, of those two, and of the rest."""
    axis, shape = leaf.height_axis, leaf.shape
    return math.prod(shape[:axis]), math.prod(leaf.resolution), math.prod(shape[axis + 2 :])


def _resize(x: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Area resampling as two matrix products, since XLA and LiteRT have no operator for it."""
    if x.shape[1:3] == (height, width):
        return x
    planes = tf.transpose(x, [0, 3, 1, 2])
    planes = tf.linalg.matrix_transpose(planes @ overlaps(x.shape[2], width))
    return tf.transpose(planes @ overlaps(x.shape[1], height), [0, 3, 2, 1])
