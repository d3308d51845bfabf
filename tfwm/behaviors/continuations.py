"""Rollouts that go on from one update to the next, for as long as the model can be trusted."""

import math

import numpy as np
import tensorflow as tf

from tfwm.contracts import State, WorldModel
from tfwm.nn.scope import Scope
from tfwm.ops.nests import clear, flatten_rows, select, unflatten_rows
from tfwm.ops.noise import Noise

_SLOTS = 64


class Continuations(tf.Module):
    """Keeps the ends of up to half of N rollouts, which then replace their rows' real starts.

    The replay holds what a noisy policy met, and a rollout is short. So the actor would never see
    where it settles by itself, and would leave a lasting error there.
    """

    def __init__(self, scope: Scope, model: WorldModel) -> None:
        super().__init__()
        self.execution, size = scope.execution, flatten_rows(model.initial(1)).shape[1]
        self.ends = scope.variable("ends", np.zeros([_SLOTS, size]), trainable=False)
        self.goes_on = scope.variable("goes_on", np.zeros(_SLOTS), trainable=False)

    def resume(self, start: State, alive: tf.Tensor) -> tuple[State, tf.Tensor]:
        """Real states [N] and whether the task goes on there, with some rows replaced."""
        rows, stride = alive.shape[0], self._stride(alive)
        count, slots = math.ceil(rows / stride), np.arange(rows) // stride
        ends, goes_on = (
            tf.gather(self.execution.share(x, count), slots) for x in (self.ends, self.goes_on)
        )
        resumes = (goes_on > 0) & (np.arange(rows) % stride == 0)
        return select(resumes, (unflatten_rows(ends, start), goes_on), (start, alive))

    def keep(self, ends: tf.Tensor, chance: tf.Tensor, noise: Noise) -> None:
        """Each of the flat `ends` [N, S] that has a slot goes on with its `chance` [N]."""
        goes_on = (noise.uniform() < chance) & tf.math.is_finite(tf.reduce_sum(ends, -1))
        kept = clear(~goes_on, (ends, tf.ones_like(chance)))
        for variable, value in zip((self.ends, self.goes_on), kept, strict=True):
            value = self.execution.gather(value[:: self._stride(chance)])[:_SLOTS]
            variable.assign(tf.concat([value, variable[value.shape[0] :]], 0))

    def _stride(self, rows: tf.Tensor) -> int:
        return max(2, math.ceil(rows.shape[0] / max(1, _SLOTS // self.execution.replicas)))
