"""Images that are stored encoded, one by one."""

import io
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
from PIL import Image, UnidentifiedImageError

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import HEAD_BYTES, refuse_stand_in
from tfwm.datasets.fields import Field, LazyArray, reading

# Not all of Pillow's: it hands PostScript to another program to run.
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")


def still_frames(source: Path, name: str, encoded: Any) -> Field:
    """A field from an array of image files' bytes."""
    what = f"'{name}' in {source}"

    def read(rows: slice) -> Array:
        images = [decode_image(bytes(frame), what) for frame in encoded[rows]]
        if len(shapes := {image.shape for image in images}) > 1:
            raise UsageError(f"{what} has images of different shapes, {shapes}. Resize them.")
        return np.stack(images)

    with reading(what):
        first = read(slice(0, 1))
    return Field(source, name, LazyArray((encoded.shape[0], *first.shape[1:]), first.dtype, read))


def decode_image(encoded: bytes, what: str) -> Array:
    try:
        Image.open(io.BytesIO(encoded), formats=FORMATS).close()
    except (UnidentifiedImageError, KeyError):  # An older Pillow has no entry for the last.
        refuse_stand_in(encoded[:HEAD_BYTES], f"An image of {what}")
        raise UsageError(
            f"{what} has an image that starts {encoded[:12]!r}, for which tfwm has no codec. "
            f"Save the images as one of {', '.join(FORMATS)}."
        ) from None
    return iio.imread(io.BytesIO(encoded), plugin="pillow")
