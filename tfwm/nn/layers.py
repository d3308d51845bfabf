"""Dense layers, norms and the networks made of them.

Layers take any leading axes and compute in the execution's type. Output layers return float32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Activation, Init, NetworkConfig, Norm
from tfwm.execution.graphs import read
from tfwm.nn.scope import Scope
from tfwm.ops.nests import leading_shape, repeat_rows
from tfwm.ops.noise import Noise
from tfwm.ops.transforms import mish

_NARROW = 255  # Outputs, as of the widest two-hot head. More are latents or observations.

ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "silu": lambda x: x * tf.sigmoid(x),
    "elu": lambda x: tf.where(x > 0, x, tf.exp(tf.minimum(x, 0.0)) - 1),  # XLA's expm1 is slow.
    "relu": tf.nn.relu,
    "mish": mish,
}


@dataclasses.dataclass(frozen=True)
class Style:
    """What the hidden layers of a network have in common."""

    activation: Activation
    norm: Norm
    init: Init
    norm_epsilon: float = 1e-3

    @classmethod
    def of(cls, network: NetworkConfig) -> "Style":
        epsilon = 1e-4 if network.norm == "rms" else 1e-3
        return cls(network.activation, network.norm, network.init, epsilon)


TDMPC2_STYLE = Style("mish", "layer", "small", norm_epsilon=1e-5)


class Split(NamedTuple):
    """A layer's input in two parts, as if side by side. Each has a product of its own.

    So a gradient to one part spares the other, and a row of `first` that serves `copies`
    neighbouring rows of `second` is multiplied once.
    """

    first: tf.Tensor  # [N, F]
    second: tf.Tensor  # [N * copies, A]
    copies: int = 1


class Dense(tf.Module):
    """[..., inputs] to [..., outputs].

    With `members`, it is that many independent layers in one product: [N, inputs] or
    [members, N, inputs] to [members, N, outputs].
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        init: Init,
        *,
        gain: float = 1.0,
        bias: bool = True,
        members: int = 0,
        fan_in: int = 0,
    ) -> None:
        super().__init__()
        self.execution = scope.execution
        stack = (members,) if members else ()
        kernel = scope.kernel((*stack, inputs, outputs), init, fan_in or inputs, outputs)
        self.kernel = scope.variable("kernel", gain * kernel)
        self.bias = scope.variable("bias", np.zeros(_row(members, outputs))) if bias else None

    @property
    def dtype(self) -> tf.DType:
        return self.execution.dtype

    def __call__(self, x: tf.Tensor | Split) -> tf.Tensor:
        return self.apply(x, self.kernel, self.bias)

    def apply(self, x: tf.Tensor | Split, kernel: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
        """The same with the weights as arguments, such as those of a few members."""
        if isinstance(x, Split):
            upper, lower = tf.split(read(kernel, self.dtype), [x.first.shape[-1], -1], -2)
            y = self.apply(x.first, upper, bias)
            y = repeat_rows(y, x.copies) if x.copies > 1 else y
            return y + self.apply(x.second, lower, None)
        x, kernel = tf.cast(x, self.dtype), read(kernel, self.dtype)
        if kernel.shape.rank == 2 and x.shape.rank != 2:
            rows = self.execution.product(tf.reshape(x, [-1, x.shape[-1]]), kernel)
            y = tf.reshape(rows, [*leading_shape(x, -1), kernel.shape[-1]])
        else:
            y = self.execution.product(x, kernel)
        return y if bias is None else y + tf.cast(bias, y.dtype)


class Output(Dense):
    """A network's last layer. Values, energies, actions and their like are computed in float32.

    In bfloat16, values near 100 lie 0.5 apart, which would hide the differences between actions.
    """

    @property
    def dtype(self) -> tf.DType:
        return tf.float32 if self.kernel.shape[-1] <= _NARROW else self.execution.dtype

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(super().__call__(x), tf.float32)


class Normalization(tf.Module):
    """LayerNorm, RMSNorm or nothing, over the last axis.

    The result is float32, for the activation: in bfloat16 a CPU rounds after every operation.
    """

    def __init__(
        self, scope: Scope, width: int, kind: Norm, epsilon: float, *, members: int = 0
    ) -> None:
        super().__init__()
        self.kind, self.epsilon = kind, epsilon
        shape = _row(members, width)
        self.weights = [] if kind == "none" else [scope.variable("gain", np.ones(shape))]
        if kind == "layer":
            self.weights.append(scope.variable("shift", np.zeros(shape)))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.apply(x, *self.weights)

    def apply(self, x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
        """The same with the weights as arguments, for `Execution.fused`."""
        y = tf.cast(x, tf.float32)
        if self.kind == "none":
            return y
        if self.kind == "layer":
            y -= tf.reduce_mean(y, -1, keepdims=True)
        y *= tf.math.rsqrt(tf.reduce_mean(tf.square(y), -1, keepdims=True) + self.epsilon)
        return y * weights[0] + weights[1] if self.kind == "layer" else y * weights[0]


class Hidden(tf.Module):
    """Dense, norm, activation."""

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        style: Style,
        *,
        members: int = 0,
        fan_in: int = 0,
    ) -> None:
        super().__init__()
        self.dense = Dense(scope, inputs, outputs, style.init, members=members, fan_in=fan_in)
        self.norm = Normalization(scope, outputs, style.norm, style.norm_epsilon, members=members)
        self.activation = ACTIVATIONS[style.activation]

    def __call__(self, x: tf.Tensor | Split, extra: tf.Tensor | None = None) -> tf.Tensor:
        """`extra` [..., outputs] is the product of further inputs, worked out ahead of a loop."""
        y = self.dense(x)
        return tf.cast(self.activation(self.norm(y if extra is None else y + extra)), y.dtype)


class MLP(tf.Module):
    """Hidden layers of the given `widths`, then a linear layer if `outputs` is not zero."""

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        widths: Sequence[int],
        outputs: int,
        style: Style,
        *,
        gain: float = 1.0,
        members: int = 0,
    ) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.hidden = [
            Hidden(scope / index, sizes[index], width, style, members=members)
            for index, width in enumerate(widths)
        ]
        self.output = (
            Output(scope / "out", sizes[-1], outputs, style.init, gain=gain, members=members)
            if outputs
            else None
        )

    def __call__(self, x: tf.Tensor | Split) -> tf.Tensor:
        return self.head(self.trunk(x))

    def trunk(self, x: tf.Tensor | Split) -> tf.Tensor:
        for layer in self.hidden:
            x = layer(x)
        return x

    def head(self, x: tf.Tensor) -> tf.Tensor:
        return x if self.output is None else self.output(x)


def _row(members: int, width: int) -> tuple[int, ...]:
    return (members, 1, width) if members else (width,)


def drop(x: tf.Tensor, rate: float, noise: Noise) -> tf.Tensor:
    """Dropout on `x` whose leading axes are those of `noise`."""
    if not rate:
        return x
    kept = tf.cast(noise.uniform(*x.shape[noise.keys.shape.rank :]) > rate, tf.float32)
    return x * tf.cast(tf.math.divide_no_nan(kept, 1 - rate), x.dtype)
