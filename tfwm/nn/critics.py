"""The ensemble of Q functions that the online and the offline methods share."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfwm.nn.distributions import TwoHot, tfd
from tfwm.nn.layers import Hidden, Output, Split, Style, drop
from tfwm.nn.scope import Scope
from tfwm.ops.nests import swap_axes
from tfwm.ops.noise import Noise
from tfwm.ops.planning import random_pair


class QEnsemble(tf.Module):
    """Features [N, F] and actions [N, A] to a distribution over returns [members, N].

    Args:
        inputs: F + A.
        layers: The width of each hidden layer, by its name in the scope.
        two_hot: The bins and their limit in symlog units. Without them, returns are normal.
        dropout: The rate in the first layer, wherever a call has noise for it.
    """

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        layers: Mapping[Any, int],
        members: int,
        style: Style,
        *,
        two_hot: tuple[int, float] | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.members, self.two_hot, self.dropout = members, two_hot, dropout
        self.hidden = []
        for name, width in layers.items():
            self.hidden.append(Hidden(scope / name, inputs, width, style, members=members))
            inputs = width
        outputs, gain = (two_hot[0], 0.0) if two_hot else (1, 1.0)
        self.output = Output(scope / "out", inputs, outputs, style.init, gain=gain, members=members)

    def __call__(
        self,
        inputs: tf.Tensor | Split,
        dropout: Noise | None = None,
        members: tf.Tensor | None = None,
    ) -> tfd.Distribution:
        """`inputs` are the features, then the actions. Given indices, only those `members` run."""

        def chosen(*weights: tf.Tensor) -> list[tf.Tensor]:
            return [x if members is None else tf.gather(x, members) for x in weights]

        x: Any = inputs
        for index, layer in enumerate(self.hidden):
            x = layer.dense.apply(x, *chosen(layer.dense.kernel, layer.dense.bias))
            if dropout is not None and index == 0:
                x = drop(x, self.dropout, swap_axes(dropout.expand(x.shape[0])))
            x = tf.cast(
                layer.activation(layer.norm.apply(x, *chosen(*layer.norm.weights))), x.dtype
            )
        x = self.output.apply(x, *chosen(self.output.kernel, self.output.bias))
        return TwoHot(x, self.two_hot[1]) if self.two_hot else tfd.Normal(x[..., 0], 1.0)

    def pair(self, inputs: Split, choice: Noise, dropout: Noise | None = None) -> tf.Tensor:
        """[N, 2]: the values that two members expect. The single key of `choice` draws them."""
        members = None
        if self.members > 2:
            members = random_pair(tf.range(self.members)[None], Noise(choice.keys[None]))[0]
        return swap_axes(self(inputs, dropout, members).mean())

    def pair_by_row(self, inputs: Split, choices: Noise) -> tf.Tensor:
        """`pair` with a key for each row. It is as quick if they agree, as in one decision."""

        def differing() -> tf.Tensor:
            return random_pair(swap_axes(self(inputs).mean()), choices)

        if self.members == 2:
            return differing()
        key = choices.keys[0]
        agree = tf.reduce_all(tf.equal(choices.keys, key))
        return tf.cond(agree, lambda: self.pair(inputs, Noise(key)), differing)
