"""Images that are stored encoded, one by one or as a video."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.data.fields import Field, LazyArray, reading


def still_frames(source: Path, name: str, encoded: Any) -> Field:
    """A field from a sequence of JPEG or PNG files' bytes."""

    def read(rows: slice) -> Array:
        files = (io.BytesIO(bytes(frame)) for frame in encoded[rows])
        return np.stack([iio.imread(file, plugin="pillow") for file in files])

    with reading(f"'{name}' in {source}"):
        first = read(slice(0, 1))
    return Field(source, name, LazyArray((len(encoded), *first.shape[1:]), first.dtype, read))


@contextlib.contextmanager
def video_frames(path: Path, name: str, start: float, count: int) -> Iterator[Field]:
    """A field of `count` RGB frames from `start` seconds on, which can be read once, in order."""
    ffmpeg = import_extra("imageio_ffmpeg", "datasets", f"Reading {path}")
    decoder = ffmpeg.read_frames(
        path.absolute(),
        input_params=["-ss", f"{start:.6f}"] if start > 0 else [],
        # Without passthrough, ffmpeg repeats and drops frames to keep a steady rate.
        output_params=["-fps_mode", "passthrough", "-frames:v", str(count)],
    )
    with contextlib.closing(decoder):
        with reading(f"'{name}' in {path}"):
            width, height = next(decoder)["size"]

        def read(rows: slice) -> Array:
            frames = list(itertools.islice(decoder, rows.stop - rows.start))
            if (found := rows.start + len(frames)) < rows.stop:
                raise UsageError(
                    f"'{name}' in {path} has {found} frames for an episode of {count} steps. "
                    "It may be truncated; download or export it again."
                )
            return np.frombuffer(b"".join(frames), np.uint8).reshape(-1, height, width, 3)

        yield Field(path, name, LazyArray((count, height, width, 3), "uint8", read))
