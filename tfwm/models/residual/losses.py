"""What the predictor and the noise learn from: errors one step ahead, and many."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfwm.contracts import Losses
from tfwm.execution.graphs import Execution
from tfwm.execution.loops import recur
from tfwm.models.residual.mixture import Mixture
from tfwm.models.residual.predictor import FURTHEST, Past, Predictor
from tfwm.ops.nests import clear, detach, each, merge_axes, select, split_axis, swap_axes
from tfwm.ops.noise import Noise

_DEGREES = 20.0  # Of the errors' Student's t, which is near a normal but forgives a glitch.


class Moves(NamedTuple):
    """Consecutive moves of windows, [B, T, ...]."""

    left: Past
    action: tf.Tensor
    reached: tf.Tensor  # The readings.
    is_sane: tf.Tensor  # Whether those on both sides are.
    is_move: tf.Tensor  # Whether it also stays in its episode.

    @classmethod
    def last(cls, count: int, predictor: Predictor, pasts: Past, action: tf.Tensor) -> "Moves":
        left = each(lambda x: x[:, -count - 1 : -1], pasts._replace(cues=()))
        reached = predictor.newest(pasts)[:, -count:]
        sizes = tf.maximum(tf.abs(predictor.newest(left)), tf.abs(reached))
        is_sane = ~(tf.reduce_max(sizes, -1) >= FURTHEST)  # A NaN must go on to fail the update.
        is_move = is_sane & (pasts.age[:, -count:, 0] > 1)
        return cls(left, action[:, -count:], reached, is_sane, is_move)


def step_losses(predictor: Predictor, mixture: Mixture, moves: Moves, noise: Noise) -> Losses:
    """[B, T]: the error of one member's mean, and how unlikely the noise finds that error."""
    left, action, reached, _, is_move = merge_axes(moves)
    member = merge_axes(predictor.draw_member(noise.expand(moves.is_move.shape[1])))
    expected, context = predictor(left, action, member)
    error = (reached - expected) / predictor.linear.residual_std
    # The likelihood would teach the predictor to know rows by heart, so it trains the noise alone.
    losses = {"vector": _student(error**2), "dynamics": mixture.surprise(*detach((context, error)))}
    return split_axis(each(lambda x: tf.where(is_move, x, 0.0), losses), *moves.is_move.shape)


def rollout_loss(
    predictor: Predictor, moves: Moves, is_first: tf.Tensor, noise: Noise, execution: Execution
) -> tf.Tensor:
    """[B]: the error of one member's mean, fed its own predictions through all the `moves`.

    Args:
        is_first: [B, T], where it starts again from the truth.
    """
    horizon, unit = is_first.shape[1], predictor.linear.residual_std
    (left, action, truth, *_), starts_again = swap_axes((moves, is_first | ~moves.is_sane))
    member = tf.tile(predictor.draw_member(noise)[None], [horizon, 1, 1])

    def step(past: Past, inputs: tuple[Any, ...]) -> tuple[Past, tuple[()]]:
        begins, left, member, action, starts_again, truth = inputs
        past = select(begins, left, past)  # No gradient reaches a loop's first state.
        reading = select(starts_again, truth, predictor(past, action, member)[0])
        age, action = clear(starts_again, (past.age, action))
        return predictor.push(past._replace(age=age), action, reading), ()

    begins = tf.broadcast_to(tf.range(horizon)[:, None] == 0, starts_again.shape)
    inputs = begins, left, member, action, starts_again, truth
    blank = each(lambda x: tf.zeros_like(x[0]), left)
    squares = tf.square(predictor.newest(recur(step, blank, inputs, execution)[0]) - truth)

    # Each reading weighs by its usual error, so one that is only noise counts for little.
    count = tf.reduce_sum(tf.cast(~starts_again, tf.float32))
    sums, count = execution.mean((tf.stop_gradient(tf.reduce_sum(squares, [0, 1])), count))
    return tf.reduce_mean(_student(squares / (sums / (count + 1e-6) + tf.square(0.1 * unit))), 0)


def _student(squares: tf.Tensor) -> tf.Tensor:
    """[...]: the loss of standardised squared errors [..., D]."""
    return (_DEGREES + 1) / 2 * tf.reduce_sum(tf.math.log1p(squares / _DEGREES), -1)
