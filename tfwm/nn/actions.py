"""Operations on encoded actions [..., A]: continuous entries, then one-hot groups."""

from collections.abc import Callable

import tensorflow as tf

from tfwm.contracts import Shapes
from tfwm.ops.noise import Noise


def map_parts(
    shapes: Shapes,
    action: tf.Tensor,
    continuous: Callable[[tf.Tensor], tf.Tensor],
    choice: Callable[[int, tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Applies one function to the continuous entries, and `choice(index, group)` to each group."""
    if not shapes.choices:
        return continuous(action)
    sizes = [size for size in (shapes.continuous, *shapes.choices) if size]
    groups = tf.split(action, sizes, -1)
    parts = [continuous(groups.pop(0))] if shapes.continuous else []
    return tf.concat([*parts, *(choice(index, group) for index, group in enumerate(groups))], -1)


def nearest_valid(shapes: Shapes, action: tf.Tensor) -> tf.Tensor:
    """Clips the continuous entries, and makes each group one-hot at its largest entry."""
    return map_parts(
        shapes,
        action,
        lambda values: tf.clip_by_value(values, -1, 1),
        lambda _, group: tf.one_hot(tf.argmax(group, -1, tf.int32), group.shape[-1]),
    )


def allowed_entries(shapes: Shapes, mask: tf.Tensor) -> tf.Tensor:
    """From a `mask` [..., K] over the choices to [..., A]. A choice with no value left gets all."""
    padded = tf.pad(mask, [[0, 0]] * (mask.shape.rank - 1) + [[shapes.continuous, 0]])
    return map_parts(
        shapes, padded, tf.ones_like, lambda _, x: x + 1 - tf.reduce_max(x, -1, keepdims=True)
    )


def restrict(shapes: Shapes, action: tf.Tensor, allowed: tf.Tensor, noise: Noise) -> tf.Tensor:
    """`action` [N, A], with each choice at its largest `allowed` entry. Ties are drawn by lot."""
    scores = tf.where(allowed > 0, action + 1e-4 * noise.uniform(shapes.action), -1e9)
    chosen = nearest_valid(shapes, scores)[:, shapes.continuous :]
    return tf.concat([action[:, : shapes.continuous], chosen], -1)


def uniform_action(shapes: Shapes, noise: Noise) -> tf.Tensor:
    return nearest_valid(shapes, 2 * noise.uniform(shapes.action) - 1)


def perturb(shapes: Shapes, action: tf.Tensor, amount: float, noise: Noise) -> tf.Tensor:
    """Adds normal noise of std `amount`, and redraws each choice with probability `amount`."""

    def redraw(index: int, group: tf.Tensor) -> tf.Tensor:
        group_noise, size = noise.split(index), group.shape[-1]
        random = tf.one_hot(group_noise.split("choice").integers(size), size)
        return tf.where(group_noise.uniform(1) < amount, random, group)

    def shake(values: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(values + amount * noise.normal(shapes.continuous), -1, 1)

    return map_parts(shapes, action, shake, redraw)
