"""Reshaping that treats a nest of tensors as one."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

Nest = TypeVar("Nest")


def each(function: Callable[..., tf.Tensor], nest: Nest, *others: Any) -> Nest:
    return tf.nest.map_structure(function, nest, *others)


def detach(nest: Nest) -> Nest:
    return each(tf.stop_gradient, nest)


def leading_shape(x: tf.Tensor, rank: int) -> list[Any]:
    """The first `rank` sizes of `x`. An unknown batch size, which only comes first, is -1."""
    return [-1 if size is None else size for size in x.shape[:rank]]


def merge_axes(nest: Nest, count: int = 2) -> Nest:
    """[A, B, ...] to [A * B, ...], or likewise for the first `count` axes."""
    return each(lambda x: tf.reshape(x, [-1, *x.shape[count:]]), nest)


def split_axis(nest: Nest, *sizes: int) -> Nest:
    """[A * B, ...] to [A, B, ...]."""
    return each(lambda x: tf.reshape(x, [*sizes, *x.shape[1:]]), nest)


def flatten_rows(nest: Any) -> tf.Tensor:
    """All of a nest [N, ...] side by side, as float32 [N, S]."""
    parts = [tf.cast(x, tf.float32) for x in tf.nest.flatten(nest)]
    return tf.concat([tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in parts], -1)


def unflatten_rows(flat: tf.Tensor, like: Nest) -> Nest:
    """The inverse of `flatten_rows`, for a nest `like` that with any number of rows."""
    parts = tf.split(flat, [math.prod(x.shape[1:]) for x in tf.nest.flatten(like)], -1)
    return each(
        lambda x, part: tf.cast(tf.reshape(part, [-1, *x.shape[1:]]), x.dtype),
        like,
        tf.nest.pack_sequence_as(like, parts),
    )


def by_rows(function: Callable[..., Any], *nests: Any) -> Any:
    """Calls a row-wise `function` on [A, B, ...] as [A * B, ...], which XLA fuses far better."""
    return split_axis(function(*merge_axes(nests)), *tf.nest.flatten(nests)[0].shape[:2])


def swap_axes(nest: Nest) -> Nest:
    """[A, B, ...] to [B, A, ...]."""
    return each(lambda x: tf.transpose(x, [1, 0, *range(2, x.shape.rank)]), nest)


def repeat_rows(nest: Nest, count: int) -> Nest:
    """[B, ...] to [B * count, ...], with a row's copies side by side."""
    return merge_axes(
        each(lambda x: tf.tile(x[:, None], [1, count] + [1] * (x.shape.rank - 1)), nest)
    )


def select(condition: tf.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """Rows of `chosen` where `condition` [...] holds, else rows of `otherwise`."""

    def pick(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return tf.where(condition[(..., *[None] * (a.shape.rank - condition.shape.rank))], a, b)

    return each(pick, chosen, otherwise)


def clear(condition: tf.Tensor, nest: Nest) -> Nest:
    """Zeroes the rows where `condition` [...] holds."""
    return select(condition, each(tf.zeros_like, nest), nest)


def prepend(first: Nest, rest: Nest) -> Nest:
    """[...] and [T, ...] to [T + 1, ...]."""
    return each(lambda a, b: tf.concat([a[None], b], 0), first, rest)
