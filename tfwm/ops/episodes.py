"""Which rows of a window belong together."""

import tensorflow as tf


def same_episode(breaks: tf.Tensor, lag: int | None = None) -> tf.Tensor:
    """Whether moves lead from one row to another, given the rows [B, T] that no move leads to.

    Returns:
        [B, T], from row 0 to each row; or with a `lag` [B, T - lag], from row t to row t + lag.
    """
    episode = tf.cumsum(tf.cast(breaks, tf.int32), 1)
    if lag is None:
        return tf.equal(episode, episode[:, :1])
    return tf.equal(episode[:, lag:], episode[:, : breaks.shape[1] - lag])
