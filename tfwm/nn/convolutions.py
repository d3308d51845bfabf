"""Convolutional layers on [N, H, W, C]."""

import functools
from typing import Literal

import numpy as np
import tensorflow as tf

from tfwm.nn.layers import ACTIVATIONS, Normalization, Style
from tfwm.nn.scope import Scope
from tfwm.ops.noise import Noise

Resample = Literal["stride", "pool", "transpose", "subpixel", "nearest"]


class Conv(tf.Module):
    """A convolution that changes the resolution by `factor`, then norm and activation.

    Args:
        resample: Down by `stride`, or by max-`pool` after a full-resolution convolution. Up by a
            `transpose`d convolution, by `nearest`-neighbour before the convolution, or by
            `subpixel`: a convolution whose channels are spread over a patch of pixels.
        linear: Leaves out the norm and the activation.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        size: int,
        style: Style,
        resample: Resample,
        *,
        factor: int = 2,
        padding: Literal["SAME", "VALID"] = "SAME",
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.execution = scope.execution
        self.resample, self.factor, self.padding = resample, factor, padding
        channels = {"transpose": (outputs, inputs), "subpixel": (inputs, outputs * factor**2)}
        shape = (size, size, *channels.get(resample, (inputs, outputs)))
        kernel = scope.kernel(shape, style.init, size**2 * inputs, size**2 * outputs)
        self.kernel = scope.variable("kernel", kernel)
        self.bias = scope.variable("bias", np.zeros(outputs))
        kind = "none" if linear else style.norm
        self.norm = Normalization(scope, outputs, kind, style.norm_epsilon)
        self.activation = tf.identity if linear else ACTIVATIONS[style.activation]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        dtype = self.execution.dtype
        convolve = functools.partial(self._convolve, kernel=tf.cast(self.kernel, dtype))
        y = self.execution.on_images(convolve, tf.cast(x, dtype))
        weights = map(tf.convert_to_tensor, (self.bias, *self.norm.weights))
        return self.execution.fused(self._finish)(y, *weights)

    def _finish(self, y: tf.Tensor, bias: tf.Tensor, *norm: tf.Tensor) -> tf.Tensor:
        normed = self.norm.apply(tf.cast(y, tf.float32) + bias, *norm)
        return tf.cast(self.activation(normed), y.dtype)

    def _convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        factor = self.factor
        if self.resample == "stride":
            return tf.nn.conv2d(x, kernel, factor, self.padding)
        if self.resample == "pool":
            return tf.nn.max_pool2d(tf.nn.conv2d(x, kernel, 1, "SAME"), factor, factor, "VALID")
        if self.resample == "nearest":
            return tf.nn.depth_to_space(tf.nn.conv2d(x, fold_upsampling(kernel), 1, "SAME"), 2)
        if self.resample == "subpixel":
            return tf.nn.depth_to_space(tf.nn.conv2d(x, kernel, 1, "SAME"), factor)
        side = x.shape[1] * factor + (kernel.shape[0] - factor) * (self.padding == "VALID")
        if x.shape[1] == 1 and self.padding == "VALID":  # From one pixel, it is a dense layer.
            flat = tf.reshape(kernel, [-1, x.shape[-1]])
            y = tf.matmul(x[:, 0, 0], flat, transpose_b=True)
            return tf.reshape(y, [-1, *kernel.shape[:3]])
        shape = [tf.shape(x)[0], side, side, kernel.shape[2]]
        return tf.nn.conv2d_transpose(x, kernel, shape, factor, self.padding)


def fold_upsampling(kernel: tf.Tensor) -> tf.Tensor:
    """Turns a [5, 5, I, O] kernel for a doubled image into [3, 3, I, 4 * O] for the original.

    Doubling repeats each pixel, so taps that read the same pixel can be added first. That leaves
    9 products of 25, for each of the four positions in a doubled pixel.
    """
    position, tap = np.arange(2)[:, None], np.arange(5)
    reads = tf.constant(np.eye(3)[(position + tap) // 2], kernel.dtype)  # [2, 5, 3]
    folded = tf.einsum("pxa,qyb,xyio->abipqo", reads, reads, kernel)
    return tf.reshape(folded, [3, 3, kernel.shape[2], 4 * kernel.shape[3]])


def random_shift(images: tf.Tensor, noise: Noise, reach: int = 3) -> tf.Tensor:
    """Moves each of `images` [N, S, S, C] by up to `reach` pixels, repeating its edge."""
    side = images.shape[1]
    offsets = noise.integers(2 * reach + 1, 2) - reach
    for axis in (1, 2):
        source = tf.clip_by_value(tf.range(side) + offsets[:, axis - 1, None], 0, side - 1)
        images = tf.gather(images, source, axis=axis, batch_dims=1)
    return images
