"""Camera frames that stay in their files, and are decoded on demand."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.images import resample
from tfwm.core.rows import Array
from tfwm.datasets.fields import reading

SMALL_PIXELS = 64 * 64  # Frames up to this size gain nothing from staying in their files.


@dataclasses.dataclass(eq=False)
class LazyFrames:
    """Frames [N, H, W] or [N, H, W, C] that can be read at any time, as a `Field`'s array.

    Attributes:
        name: What and where they are, for messages.
        decode: Given ascending frame numbers, yields those frames. Given a side too, it may yield
            them at that size, if it has a quicker way than `resample`.
        copies: By side, the `FrameCache` that has these frames, and the place of the first there.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any
    decode: Callable[[Array, int | None], Iterator[Array]]
    copies: dict[int, tuple[Any, int]] = dataclasses.field(default_factory=dict)

    def __getitem__(self, rows: slice) -> Array:
        return np.stack(list(self.frames(np.arange(self.shape[0])[rows])))

    def frames(self, numbers: Array, side: int | None = None) -> Iterator[Array]:
        with reading(self.name):
            for frame in self.decode(numbers, side):
                if frame.shape not in (self.shape[1:], at_side(self.shape[1:], side)):
                    raise UsageError(
                        f"{self.name} has images of different shapes, {self.shape[1:]} and "
                        f"{frame.shape}. Resize them."
                    )
                if frame.dtype.kind == "f" and not np.isfinite(frame).all():
                    raise UsageError(f"{self.name} has values that are not finite. Repair them.")
                yield resample(frame, at_side(frame.shape, side))


@dataclasses.dataclass(frozen=True, eq=False)
class FrameColumn:
    """A column of images, indexed by rows as an array is.

    Attributes:
        numbers: [rows], each row's frame, counted through all the `parts`.
    """

    parts: tuple[LazyFrames, ...]
    numbers: Array
    dtype: np.dtype[Any]

    @classmethod
    def join(cls, pieces: Sequence[tuple[Any, Array]], dtype: Any) -> "FrameColumn":
        """The given rows of each piece, which is a column, lazy frames or an array."""
        parts: list[LazyFrames] = []
        numbers, start = [], 0
        for piece, rows in pieces:
            column = piece if isinstance(piece, FrameColumn) else _whole_column(piece)
            numbers.append(start + column.numbers[rows])
            parts += column.parts
            start += column.starts[-1]
        return cls(tuple(parts), np.concatenate(numbers), np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Array:
        wanted = self.numbers[rows]
        numbers, places = np.unique(wanted, return_inverse=True)
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        frames = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            owned = np.flatnonzero(owners == owner)
            decoded = self.parts[owner].frames(numbers[owned] - self.starts[owner])
            for place, frame in zip(owned, decoded, strict=True):
                frames[place] = frame
        return frames[places.reshape(np.shape(wanted))]

    @functools.cached_property
    def starts(self) -> Array:
        """The number of each part's first frame, and the total."""
        return np.cumsum([0, *(part.shape[0] for part in self.parts)])


def _whole_column(frames: Any) -> FrameColumn:
    def decode(numbers: Array, _: int | None) -> Iterator[Array]:
        return (frames[number] for number in numbers)

    is_lazy = isinstance(frames, LazyFrames)
    part = frames if is_lazy else LazyFrames("the images", frames.shape, frames.dtype, decode)
    return FrameColumn((part,), np.arange(frames.shape[0]), frames.dtype)


def is_large(array: Any) -> bool:
    """Whether a field's array is frames that are better left in their file."""
    return isinstance(array, LazyFrames) and math.prod(array.shape[1:3]) > SMALL_PIXELS


def at_side(shape: tuple[int, ...], side: int | None) -> tuple[int, ...]:
    return (side, side, *shape[2:]) if side else shape
