"""Estimates a load that is not measured from the model's errors, as offset-free MPC does."""

from typing import NamedTuple

import tensorflow as tf

from tfwm.contracts import State, WorldModel
from tfwm.nn.normalizers import unsquash
from tfwm.ops.nests import clear

_USUAL_RATE, _MOST_USUAL = 0.1, 3.0


class Offset(NamedTuple):
    """What the model must add to each step [B, D], so that its errors average to zero."""

    value: tf.Tensor
    usual_error: tf.Tensor  # [B, D], the running mean of their sizes

    @classmethod
    def initial(cls, model: WorldModel, rows: int | tf.Tensor) -> "Offset":
        return cls(*[tf.zeros([rows, model.shapes.vector])] * 2)

    def update(
        self,
        model: WorldModel,
        move: tuple[State, tf.Tensor, State],
        rate: float,
        skips: tf.Tensor,
    ) -> "Offset":
        """Takes in a real `move`: a state, the action there, and the state that was observed.

        The rows [B] that it `skips` have made no such move.
        """
        before, action, after = move
        expected = model.expect(before, action, self.value)
        seen, expected = (unsquash(model.decode(state)["vector"]) for state in (after, expected))
        error = clear(skips, seen - expected)
        # One jump or stray reading is no load. A lasting error soon becomes the usual one.
        most = _MOST_USUAL * self.usual_error
        return Offset(
            self.value + rate * tf.minimum(tf.maximum(error, -most), most),
            self.usual_error + _USUAL_RATE * (tf.abs(error) - self.usual_error),
        )
