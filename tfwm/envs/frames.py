"""Pictures of an environment, as uint8 [H, W, 3]."""

import numpy as np
from PIL import Image

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces


def resize(frame: Array, size: int) -> Array:
    """Averages uint8 [H, W] or [H, W, 3] to `size` pixels a side."""
    if frame.shape[:2] == (size, size):
        return frame
    return np.array(Image.fromarray(frame).resize((size, size), Image.Resampling.BOX))


def as_rgb(image: Array) -> Array:
    """A copy of [H, W] or [H, W, C] to look at. Values other than bytes are stretched to fit."""
    image = np.atleast_3d(image)
    image = image[..., :3] if image.shape[-1] >= 3 else image[..., [0, 0, 0]]
    if image.dtype != np.uint8:
        image = image.astype(np.float32)
        image = 255 * (image - image.min()) / (np.ptp(image) or 1)
    return image.astype(np.uint8, order="C")


def observed_frame(spaces: Spaces, row: Rows) -> Array | None:
    """The first image in one row, if it has any. Of a stack, that is the last frame."""
    for key, leaf in spaces.observations.items():
        if leaf.kind == "image" and key in row:
            frame = _last_frame(leaf, row[key])
            if leaf.pixel_range != (0, 255):
                frame = np.interp(frame, leaf.pixel_range, (0, 255)).astype(np.uint8)
            return as_rgb(np.moveaxis(frame, 0, -1) if leaf.channels_first else frame)
    return None


def _last_frame(leaf: Leaf, image: Array) -> Array:
    while image.ndim > 3:
        image = image[-1] if leaf.height_axis else image[..., -1]
    return image
