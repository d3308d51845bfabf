"""Camera frames at the networks' size, in temporary files."""

import dataclasses
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tfwm.core.rows import Array
from tfwm.datasets.columns import require_room, writing_temporary
from tfwm.datasets.frames import FrameColumn, LazyFrames, at_side


class FrameCache:
    """Frames of one shape in a nameless file.

    It is read rather than mapped, as mapped pages would count as the process's own memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], count: int) -> None:
        self._dtype, self._bytes, self._count = dtype, math.prod(shape) * dtype.itemsize, 0
        require_room(count * self._bytes, "A camera at observation.image_size")
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, frames: Iterable[Array]) -> int:
        """Returns the place of the first."""
        first = self._count
        with writing_temporary("a camera's frames"):
            for frame in frames:
                self._file.write(np.ascontiguousarray(frame, self._dtype).data)
                self._count += 1
            self._file.flush()
        return first

    def read_into(self, frame: Any, place: int) -> None:
        with self._lock:
            self._file.seek(place * self._bytes)
            self._file.readinto(frame)


@dataclasses.dataclass(frozen=True, eq=False)
class CachedColumn:
    """A column of images, indexed by rows as an array is. Each has a cache and a place there."""

    caches: Array
    places: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> Array:
        caches, places = np.ravel(self.caches[rows]), self.places[rows]
        frames = np.empty((places.size, *self.shape[1:]), self.dtype)
        for frame, cache, place in zip(frames, caches, places.ravel().tolist(), strict=True):
            cache.read_into(frame, place)
        return frames.reshape(*places.shape, *self.shape[1:])


def uncached(column: FrameColumn, side: int) -> list[LazyFrames]:
    return [part for part in dict.fromkeys(column.parts) if side not in part.copies]


def cache_column(column: FrameColumn, side: int, advance: Callable[[int], Any]) -> CachedColumn:
    """The same rows, `side` pixels square or with 0 as they are. `advance` counts those decoded."""
    shape = at_side(column.shape[1:], side)
    if missing := uncached(column, side):
        cache = FrameCache(shape, column.dtype, sum(part.shape[0] for part in missing))
        for part in missing:
            part.copies[side] = cache, cache.add(part.frames(np.arange(part.shape[0]), side))
            advance(part.shape[0])
    caches, firsts = map(np.array, zip(*(part.copies[side] for part in column.parts), strict=True))
    owners = np.searchsorted(column.starts, column.numbers, side="right") - 1
    places = firsts[owners] + column.numbers - column.starts[owners]
    return CachedColumn(caches[owners], places, (len(column), *shape), column.dtype)
