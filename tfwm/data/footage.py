"""Camera frames that stay in their files, and are decoded on demand or cached at a small size."""

import dataclasses
import functools
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.core.images import resample
from tfwm.core.rows import Array
from tfwm.data.fields import reading

SMALL_PIXELS = 64 * 64  # Frames up to this size gain nothing from staying in their files.


@dataclasses.dataclass(eq=False)
class Footage:
    """Frames [N, H, W] or [N, H, W, C] that can be read at any time, as a `Field`'s array.

    Attributes:
        name: What and where they are, for messages.
        decode: Given ascending frame numbers, yields those frames. Given a side too, it may yield
            them at that size, if it has a quicker way than `resample`.
        copies: By side, the same frames in a cache.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any
    decode: Callable[[Array, int | None], Iterator[Array]]
    copies: dict[int, "Footage"] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_array(cls, images: Array) -> "Footage":
        return cls("the images", images.shape, images.dtype, lambda n, _: (images[i] for i in n))

    def __getitem__(self, rows: slice) -> Array:
        return np.stack(list(self.frames(np.arange(self.shape[0])[rows])))

    def frames(self, numbers: Array, side: int | None = None) -> Iterator[Array]:
        with reading(self.name):
            for frame in self.decode(numbers, side):
                if frame.shape not in (self.shape[1:], _at_side(self.shape[1:], side)):
                    raise UsageError(
                        f"{self.name} has images of different shapes, {self.shape[1:]} and "
                        f"{frame.shape}. Resize them."
                    )
                if frame.dtype.kind == "f" and not np.isfinite(frame).all():
                    raise UsageError(f"{self.name} has values that are not finite. Repair them.")
                yield resample(frame, _at_side(frame.shape, side))


@dataclasses.dataclass(frozen=True, eq=False)
class FrameColumn:
    """A column of images, indexed by rows as an array is.

    Attributes:
        numbers: [rows], each row's frame, counted through all the `parts`.
    """

    parts: tuple[Footage, ...]
    numbers: Array
    dtype: np.dtype[Any]

    @classmethod
    def join(cls, pieces: Sequence[tuple[Any, Array]], dtype: Any) -> "FrameColumn":
        """The given rows of each piece, which is a column, footage or an array."""
        parts: list[Footage] = []
        numbers, start = [], 0
        for piece, rows in pieces:
            is_column = isinstance(piece, FrameColumn)
            own = piece.parts if is_column else [piece]
            numbers.append(start + (piece.numbers[rows] if is_column else rows))
            parts += [x if isinstance(x, Footage) else Footage.of_array(x) for x in own]
            start += sum(part.shape[0] for part in own)
        return cls(tuple(parts), np.concatenate(numbers), np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Array:
        wanted = self.numbers[rows]
        numbers, places = np.unique(wanted, return_inverse=True)
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        frames = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            own = np.flatnonzero(owners == owner)
            decoded = self.parts[owner].frames(numbers[own] - self._starts[owner])
            for place, frame in zip(own, decoded, strict=True):
                frames[place] = frame
        return frames[places.reshape(np.shape(wanted))]

    def uncached(self, side: int) -> list[Footage]:
        """The parts that `cached` would decode."""
        return [part for part in dict.fromkeys(self.parts) if self._key(side) not in part.copies]

    def cached(self, side: int, advance: Callable[[int], Any]) -> "FrameColumn":
        """The same rows, decoded once to at most `side` pixels square. `advance` counts frames."""
        key = self._key(side)
        if missing := self.uncached(side):
            shape = _at_side(self.shape[1:], key)
            cache = FrameCache(shape, self.dtype, sum(part.shape[0] for part in missing))
            for part in missing:
                part.copies[key] = cache.add(part, key)
                advance(part.shape[0])
        return dataclasses.replace(self, parts=tuple(part.copies[key] for part in self.parts))

    def _key(self, side: int) -> int:
        """The side to cache at, or 0 where the frames are smaller as they are."""
        return side if side**2 < math.prod(self.shape[1:3]) else 0

    @functools.cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(part.shape[0] for part in self.parts)])


class FrameWriter:
    """Gathers a `FrameColumn`, as a `ColumnWriter` does an array."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._pieces: list[tuple[Footage, Array]] = []

    def add(self, footage: Footage, numbers: Array) -> None:
        self._pieces.append((footage, numbers))

    def finish(self) -> Any:
        return FrameColumn.join(self._pieces, self._dtype)


class FrameCache:
    """Frames of one shape in a nameless temporary file.

    It is read rather than mapped, as mapped pages would count as the process's own memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], count: int) -> None:
        self._shape, self._dtype, self._count = shape, dtype, 0
        self._bytes = math.prod(shape) * dtype.itemsize
        if count * self._bytes > shutil.disk_usage(tempfile.gettempdir()).free:
            raise UsageError(
                f"A camera's frames need {count * self._bytes / 1e9:,.1f} GB at the networks' "
                f"size, which is more than is free in {tempfile.gettempdir()}. Set TMPDIR to a "
                "folder on a larger disk, or lower observation.image_size."
            )
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, footage: Footage, side: int) -> Footage:
        first, count = self._count, footage.shape[0]
        try:
            for frame in footage.frames(np.arange(count), side):
                self._file.write(np.ascontiguousarray(frame, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Could not keep a camera's frames in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on a larger disk."
            ) from error
        self._count += count
        shape = (count, *self._shape)
        return Footage(footage.name, shape, self._dtype, lambda n, _: map(self._read, first + n))

    def _read(self, number: int) -> Array:
        with self._lock:
            self._file.seek(int(number) * self._bytes)
            return np.frombuffer(self._file.read(self._bytes), self._dtype).reshape(self._shape)


def is_large(array: Any) -> bool:
    """Whether a field's array is footage that is better left in its file."""
    return isinstance(array, Footage) and math.prod(array.shape[1:3]) > SMALL_PIXELS


def _at_side(shape: tuple[int, ...], side: int | None) -> tuple[int, ...]:
    return (side, side, *shape[2:]) if side else shape
