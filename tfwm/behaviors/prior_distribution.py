"""The distribution of TD-MPC2's policy prior."""

import itertools
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfwm.contracts import Shapes
from tfwm.nn.distributions import Head, Joined, TanhNormal, draw, one_hot, tfd
from tfwm.ops.nests import detach
from tfwm.ops.noise import Noise

_MIN_LOG_STD, _MAX_LOG_STD = -10.0, 2.0


class Proposal(Head):
    """The prior at N states: a tanh-normal for continuous entries, a categorical for each choice.

    It is made from the network's `output`. Its actions are zero outside `mask` [N, A].
    """

    def __init__(self, shapes: Shapes, output: tf.Tensor, mask: tf.Tensor) -> None:
        super().__init__(
            {"shapes": shapes, "output": output, "mask": mask}, output[..., : shapes.action], 1
        )
        self.size, self.mask = shapes.continuous, mask
        centre, spread = output[..., : shapes.action], output[..., shapes.action :]
        log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * (tf.tanh(spread) + 1) / 2
        self.continuous = TanhNormal(centre[..., : self.size], tf.exp(log_std))
        logits = tf.where(mask > 0, centre, -1e9)
        edges = itertools.pairwise(itertools.accumulate(shapes.choices, initial=self.size))
        self.choices = [one_hot(logits[..., start:stop], unimix=0.0) for start, stop in edges]

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return dict.fromkeys(("output", "mask"), tfp.util.ParameterProperties(event_ndims=1))

    def _sample_n(self, n: int, seed: Any = None) -> tf.Tensor:
        continuous = [tfd.Independent(self.continuous, 1)] if self.size else []
        return self.mask * Joined([*continuous, *self.choices], self._like).sample(n, seed)

    def _log_prob(self, value: tf.Tensor) -> tf.Tensor:
        each = self.mask[..., : self.size] * self.continuous.log_prob(value[..., : self.size])
        return tf.reduce_sum(each, -1) + (self.log_prob_of_choices(value) if self.choices else 0)

    def _entropy(self) -> tf.Tensor:
        each = self.mask[..., : self.size] * self.continuous.entropy()
        return tf.reduce_sum(each, -1) + sum(choice.entropy() for choice in self.choices)

    def _mode(self) -> tf.Tensor:
        return self._join(self.continuous.mode(), [choice.mode() for choice in self.choices])

    def draw(self, noise: Noise) -> tf.Tensor:
        """[N, A], differentiable in the continuous entries."""
        choices = [draw(choice, noise.split(index)) for index, choice in enumerate(self.choices)]
        return self._join(draw(self.continuous, noise), detach(choices))

    def scaled_entropy(self, action: tf.Tensor) -> tf.Tensor:
        """[N]: the entropy before the tanh times the action's size, less what the tanh takes."""
        entropy = tf.reduce_sum(self.mask[..., : self.size] * self.continuous.normal.entropy(), -1)
        entropy += sum(choice.entropy() for choice in self.choices)
        log_derivative = tf.math.log(tf.nn.relu(1 - tf.square(action[..., : self.size])) + 1e-6)
        return tf.reduce_sum(self.mask, -1) * entropy + tf.reduce_sum(log_derivative, -1)

    def log_prob_of_choices(self, action: tf.Tensor) -> tf.Tensor:
        probs = tf.concat([choice.probs_parameter() for choice in self.choices], -1)
        return tf.reduce_sum(action[..., self.size :] * tf.math.log(probs), -1)

    def _join(self, continuous: tf.Tensor, choices: list[tf.Tensor]) -> tf.Tensor:
        return self.mask * tf.concat([continuous, *choices] if self.size else choices, -1)


draw.register(Proposal, Proposal.draw)
