"""Columns that are built a slab at a time, and move to the disk when they are big."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Spaces

SLAB_VALUES = 2**22
SPILL_BYTES = 256 * 2**20
COPY_SHARE = 1 / 8  # For a column made from another, of which there may be many.


def slabs(shape: tuple[int, ...]) -> Iterator[slice]:
    """Consecutive ranges of rows that cover an array, each small enough to hold in memory."""
    rows = max(SLAB_VALUES // max(math.prod(shape[1:]), 1), 1)
    return (slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))


class ColumnWriter:
    """Gathers rows in memory, or past its `share` of `SPILL_BYTES` in a nameless temporary file."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, share: float = 1.0) -> None:
        self._memory_bytes = share * SPILL_BYTES
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.rows = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def reserve(self, rows: int, what: object) -> None:
        if (needed := rows * _row_bytes(self.shape, self.dtype)) > SPILL_BYTES:
            require_room(needed, what)

    def append(self, rows: Array) -> None:
        self._memory += np.ascontiguousarray(rows, self.dtype).data
        self.rows += len(rows)
        if self._file or len(self._memory) > self._memory_bytes:
            self._spill()

    def finish(self) -> Array:
        """The whole column, [rows, ...]. Its file, if any, goes when the array does."""
        shape = (self.rows, *self.shape)
        if not self._file:
            return np.frombuffer(self._memory, self.dtype).reshape(shape)
        try:
            with self._file:
                return np.asarray(np.memmap(self._file, self.dtype, "r", shape=shape))
        except OSError as error:
            raise RunError(
                f"Could not map a large dataset from the disk: {error.strerror}. It needs address "
                "space rather than memory, so lift any limit that 'ulimit -v' shows."
            ) from error

    def _spill(self) -> None:
        with writing_temporary("a large dataset"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(self._memory)
            self._file.flush()
        self._memory = bytearray()


def require_room(needed: int, what: object) -> None:
    """Refuses, before any is written, more bytes than the temporary folder can take."""
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise UsageError(
            f"{what} needs {needed / 1e9:,.1f} GB, which is more than is free in "
            f"{tempfile.gettempdir()}. Set TMPDIR to a folder on a larger disk."
        )


@contextlib.contextmanager
def writing_temporary(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not keep {what} in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder on a larger disk."
        ) from error


def column_writers(spaces: Spaces, pixels: bool = True, **others: Any) -> dict[str, ColumnWriter]:
    """They share `SPILL_BYTES`. `others` are further columns, each with its shape and type."""
    layout = {key: x for key, x in (spaces.columns | others).items() if pixels or x[1] != "uint8"}
    total = sum(_row_bytes(*column) for column in layout.values())
    return {
        key: ColumnWriter(shape, dtype, _row_bytes(shape, dtype) / total)
        for key, (shape, dtype) in layout.items()
    }


def _row_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def map_column(
    column: Array, function: Callable[[Array], Array], shape: tuple[int, ...], dtype: str
) -> Array:
    """Applies a function of rows to a column of any size. Gives [len(column), *shape]."""
    writer = ColumnWriter(shape, dtype, COPY_SHARE)
    for slab in slabs(column.shape):
        writer.append(function(column[slab]))
    return writer.finish()
