"""Returns over time, and which rows of a window belong to one episode."""

import tensorflow as tf

from tfwm.ops.nests import swap_axes


def lambda_returns(
    reward: tf.Tensor, discount: tf.Tensor, next_value: tf.Tensor, lambda_: float | tf.Tensor
) -> tf.Tensor:
    """G_t = r_t + d_t * ((1 - lambda_) * v_{t+1} + lambda_ * G_{t+1}), closed with the last value.

    Args:
        reward: [T, N], earned on the move.
        discount: [T, N], the weight of what follows it. It includes gamma; zero ends the episode.
        next_value: [T, N], the value of the state reached.
        lambda_: A number or [T, N]. Zero bootstraps at once, as at a time limit.

    Returns:
        [T, N], the return from the state that each move leaves.
    """
    carry = discount * lambda_
    total = reward + (discount - carry) * next_value
    # G_t = total_t + carry_t * G_{t+1}. Composing these maps in pairs takes log2(T) passes, so the
    # graph needs no loop and barely grows with T.
    total = tf.concat([total[:-1], total[-1:] + carry[-1:] * next_value[-1:]], 0)
    reach = 1
    while reach < reward.shape[0]:
        padding = [[0, reach], [0, 0]]
        total += carry * tf.pad(total[reach:], padding)
        carry *= tf.pad(carry[reach:], padding)
        reach *= 2
    return total


def window_returns(
    reward: tf.Tensor,
    discount: tf.Tensor,
    values: tf.Tensor,
    breaks: tf.Tensor,
    lambda_: float | tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`lambda_returns` along windows [B, T] of real rows, which bootstrap where an episode is cut.

    Args:
        reward: Of the move that led to each row, as is `discount`.
        values: [B, T - 1], of all rows but the first.
        breaks: The rows that no move leads to.
        lambda_: A number, or [B, T - 2] for each move but the last.

    Returns:
        [B, T - 1]: the return from each row, and one where a move leaves it, else zero.
    """
    is_move = tf.cast(~breaks[:, 1:], tf.float32)
    lambdas = tf.pad(lambda_ * is_move[:, 1:], [[0, 0], [0, 1]])
    returns = lambda_returns(*swap_axes((reward[:, 1:], discount[:, 1:], values, lambdas)))
    return swap_axes(returns), is_move


def survival(discount: tf.Tensor) -> tf.Tensor:
    """[T + 1, ...]: the weight of each state, given the `discount` [T, ...] of each move."""
    weights = [tf.ones(discount.shape[1:])]
    for step in tf.unstack(discount):
        weights.append(weights[-1] * step)
    return tf.stack(weights)


def same_episode(breaks: tf.Tensor, lag: int | None = None) -> tf.Tensor:
    """Whether moves lead from one row to another, given the rows [B, T] that no move leads to.

    Returns:
        [B, T], from row 0 to each row; or with a `lag` [B, T - lag], from row t to row t + lag.
    """
    episode = tf.cumsum(tf.cast(breaks, tf.int32), 1)
    if lag is None:
        return tf.equal(episode, episode[:, :1])
    return tf.equal(episode[:, lag:], episode[:, : breaks.shape[1] - lag])


def last_break(breaks: tf.Tensor) -> tf.Tensor:
    """[B, T]: the latest row, up to each, that no move leads to. Zero where there is none."""
    time = tf.range(breaks.shape[1])
    return tf.reduce_max(tf.where(breaks[:, None] & (time <= time[:, None]), time, 0), -1)
