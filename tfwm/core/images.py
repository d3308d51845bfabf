"""Area resampling in NumPy, equal to what an agent does to the images that it is given."""

import numpy as np

from tfwm.core.rows import Array, Rows


def overlaps(old: int, new: int) -> Array:
    """[old, new]: the share of each new pixel that each old one covers."""
    edges, starts = np.linspace(0, old, new + 1), np.arange(old)[:, None]
    overlap = np.minimum(starts + 1, edges[1:]) - np.maximum(starts, edges[:-1])
    return (np.maximum(overlap, 0) * (new / old)).astype(np.float32)


def resample(images: Array, shape: tuple[int, ...]) -> Array:
    """Images [..., H, W] or [..., H, W, C], each at `shape`, as floats unless they are bytes."""
    leading, given = images.shape[: -len(shape)], images.shape[-len(shape) :]
    if given == shape:
        return images
    down, across = overlaps(given[0], shape[0]).T, overlaps(given[1], shape[1]).T
    is_bytes = images.dtype == np.uint8
    result = np.empty((*leading, *shape), np.uint8 if is_bytes else np.float32)
    for index in np.ndindex(leading):
        lines = down @ images[index].reshape(given[0], -1).astype(np.float32)
        image = (across @ lines.reshape(shape[0], given[1], -1)).reshape(shape)
        result[index] = np.rint(image) if is_bytes else image
    return result


def sized_like(rows: Rows, example: Rows, axes: int) -> Rows:
    """`rows` with images of the size that `example` has. Both have `axes` leading axes."""
    shapes = {key: column.shape[axes:] for key, column in example.items()}
    return {
        key: resample(column, shapes[key]) if len(shapes.get(key, ())) > 1 else column
        for key, column in rows.items()
    }
