"""The RSSM's recurrent cores: (deter, stoch, embedded action) to the next deter, in float32."""

import abc

import numpy as np
import tensorflow as tf

from tfwm.config.schema import RSSMConfig
from tfwm.execution.graphs import read
from tfwm.execution.loops import recur
from tfwm.nn.layers import ACTIVATIONS, Dense, Hidden, Normalization, Style
from tfwm.nn.scope import Scope
from tfwm.ops.nests import by_rows, swap_axes
from tfwm.ops.products import MANY_ROWS, side_by_side, transposed

BLOCKS = 8
_TIME_CONSTANTS = (1.5, 128.0)  # Of a MinGRU's units at first, in steps.


class Cell(tf.Module, abc.ABC):
    @abc.abstractmethod
    def embed(self, action: tf.Tensor) -> tf.Tensor:
        """The part that needs only the action [..., A], so that it can run ahead of a loop."""

    @abc.abstractmethod
    def __call__(self, deter: tf.Tensor, stoch: tf.Tensor, embedded: tf.Tensor) -> tf.Tensor: ...


class GRU(Cell):
    """Keras's GRU (DreamerV1), or as `norm_gru` one with a LayerNorm on its gates (DreamerV2)."""

    def __init__(
        self, scope: Scope, config: RSSMConfig, stoch: int, action: int, style: Style
    ) -> None:
        super().__init__()
        hidden, deter, both = config.hidden, config.deter, stoch + action
        self.action = Dense(scope / "action", action, hidden, style.init, bias=False, fan_in=both)
        self.input = Hidden(scope / "input", stoch, hidden, style, fan_in=both)
        self.norm = None
        if config.cell == "norm_gru":
            self.gates = Dense(scope / "gates", hidden + deter, 3 * deter, style.init)
            self.norm = Normalization(scope / "gates", 3 * deter, "layer", 1e-3)
        else:
            self.gates = Dense(scope / "gates", hidden, 3 * deter, style.init)
            self.recurrent = Dense(scope / "recurrent", deter, 3 * deter, style.init)

    def embed(self, action: tf.Tensor) -> tf.Tensor:
        return self.action(action)

    def __call__(self, deter: tf.Tensor, stoch: tf.Tensor, embedded: tf.Tensor) -> tf.Tensor:
        x = self.input(stoch, embedded)
        if self.norm is not None:
            gates = self.norm(self.gates(tf.concat([x, tf.cast(deter, x.dtype)], -1)))
            return _gated(deter, *tf.split(gates, 3, -1))
        new = tf.split(tf.cast(self.gates(x), tf.float32), 3, -1)
        old = tf.split(tf.cast(self.recurrent(deter), tf.float32), 3, -1)
        keep, reset = tf.sigmoid(new[0] + old[0]), tf.sigmoid(new[1] + old[1])
        return keep * deter + (1 - keep) * tf.tanh(new[2] + reset * old[2])


class BlockGRU(Cell):
    """DreamerV3's core: the state is eight blocks, which meet only through `hidden`-wide layers."""

    def __init__(
        self, scope: Scope, config: RSSMConfig, stoch: int, action: int, style: Style
    ) -> None:
        super().__init__()
        hidden, deter, init = config.hidden, config.deter, style.init
        self.deter = Hidden(scope / "deter", deter, hidden, style)
        self.stoch = Hidden(scope / "stoch", stoch, hidden, style)
        self.action = Hidden(scope / "action", action, hidden, style)
        # Every block sees the same three layers, so that part of its product is one dense layer.
        fan_in = deter + BLOCKS * 3 * hidden
        self.shared = Dense(scope / "shared", 3 * hidden, deter, init, bias=False, fan_in=fan_in)
        self.within_blocks = BlockDense(scope / "own", deter, deter, style, fan_in=fan_in)
        self.norm = Normalization(scope / "own", deter, style.norm, style.norm_epsilon)
        self.activation = ACTIVATIONS[style.activation]
        self.gates = BlockDense(scope / "gates", deter, 3 * deter, style)

    def embed(self, action: tf.Tensor) -> tf.Tensor:
        return self.action(action)

    def __call__(self, deter: tf.Tensor, stoch: tf.Tensor, embedded: tf.Tensor) -> tf.Tensor:
        shared = self.shared(tf.concat([self.deter(deter), self.stoch(stoch), embedded], -1))
        blocks = to_blocks(deter)
        x = self.activation(self.norm(shared + side_by_side(self.within_blocks(blocks))))
        gates = tf.cast(self.gates(to_blocks(tf.cast(x, shared.dtype))), tf.float32)
        return side_by_side(_gated(blocks, *tf.split(gates, 3, -1)))


class MinGRU(tf.Module):
    """A memory whose gates see only the input (Feng et al., 2024), so a window's come at once."""

    def __init__(self, scope: Scope, inputs: int, size: int, style: Style) -> None:
        super().__init__()
        self.execution, self.input = scope.execution, Hidden(scope / "input", inputs, size, style)
        self.gate, self.candidate = (
            Dense(scope / x, size, size, style.init) for x in ("gate", "new")
        )
        self.gate_offset = -np.log(np.geomspace(*_TIME_CONSTANTS, size, dtype=np.float32) - 1)

    def __call__(self, memory: tf.Tensor, x: tf.Tensor, is_first: tf.Tensor) -> tf.Tensor:
        """One step, for rows [N]."""
        return _blend(memory, self._gates(x, is_first))[0]

    def run(self, x: tf.Tensor, is_first: tf.Tensor) -> tf.Tensor:
        """The memory at every row of windows [B, T], which begin with an `is_first`."""
        gates = by_rows(self._gates, *swap_axes((x, is_first)))
        return swap_axes(recur(_blend, tf.zeros_like(gates[0][0]), gates, self.execution)[0])

    def _gates(self, x: tf.Tensor, is_first: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The share of the memory to replace, and what with."""
        hidden = self.input(x)
        gate, new = (tf.cast(layer(hidden), tf.float32) for layer in (self.gate, self.candidate))
        return tf.where(is_first[:, None], 1.0, tf.sigmoid(gate + self.gate_offset)), new


def _blend(memory: tf.Tensor, gates: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tuple[()]]:
    return memory + gates[0] * (gates[1] - memory), ()


class BlockDense(tf.Module):
    """A block-diagonal layer: [BLOCKS, N, inputs / BLOCKS] to [BLOCKS, N, outputs / BLOCKS]."""

    def __init__(
        self, scope: Scope, inputs: int, outputs: int, style: Style, *, fan_in: int = 0
    ) -> None:
        super().__init__()
        self.execution = scope.execution
        shape = (BLOCKS, inputs // BLOCKS, outputs // BLOCKS)
        kernel = scope.kernel(shape, style.init, fan_in or inputs, outputs)
        self.kernel = scope.variable("kernel", kernel)
        self.bias = scope.variable("bias", np.zeros([BLOCKS, shape[2]]))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        dtype = self.execution.dtype
        y = self.execution.product(tf.cast(x, dtype), read(self.kernel, dtype))
        return y + tf.cast(self.bias[:, None], y.dtype)


def to_blocks(x: tf.Tensor) -> tf.Tensor:
    """[N, size] to [BLOCKS, N, size / BLOCKS]."""
    if (x.shape[0] or 0) >= MANY_ROWS:  # After a transposition, XLA multiplies in float32.
        return tf.stack(tf.split(x, BLOCKS, -1))
    return transposed(tf.reshape(x, [-1, BLOCKS, x.shape[1] // BLOCKS]), [1, 0, 2])


def _gated(
    deter: tf.Tensor, reset: tf.Tensor, candidate: tf.Tensor, update: tf.Tensor
) -> tf.Tensor:
    candidate = tf.tanh(tf.sigmoid(reset) * candidate)
    return deter + tf.sigmoid(update - 1) * (candidate - deter)
