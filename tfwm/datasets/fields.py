"""Arrays in other people's files: named, checked, and read only when needed."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Array
from tfwm.datasets.columns import slabs
from tfwm.datasets.diagnosis import explain

MAX_ROWS = 10**9
MAX_ROW_VALUES = 10**8
NUMBERS = "biuf"

FieldPath: TypeAlias = tuple[str | int, ...]


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns a library's failure to read `what` into a refusal."""
    try:
        yield
    except (UsageError, RunError, MemoryError):
        raise
    except Exception as error:
        raise explain(error, what) from error


@dataclasses.dataclass(frozen=True)
class Field:
    """One array with a row per step.

    Attributes:
        source: The file that holds it.
        name: Its name there.
        array: Anything with `shape` and `dtype` that can be sliced by rows, from first to last.
        elements: The name of each value in a row, where the file has them.
    """

    source: object
    name: str
    array: Any
    elements: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype.kind not in NUMBERS:
            raise UsageError(f"{self} must hold numbers, but its type is {self.dtype}.")
        if not self.shape:
            raise UsageError(f"{self} is a single value, but must have one row for each step.")
        if self.shape[0] >= MAX_ROWS or not 0 < math.prod(self.shape[1:]) < MAX_ROW_VALUES:
            raise UsageError(
                f"{self} declares the shape {list(self.shape)}. A field must have fewer than "
                f"{MAX_ROWS:,} rows, each of at least 1 and fewer than {MAX_ROW_VALUES:,} values."
            )

    def __str__(self) -> str:
        return f"'{self.name}' in {self.source}"

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.array.dtype)

    def read(self, rows: slice | None = None) -> Array:
        """The given rows, or all of them, every value finite as a float32."""
        rows = rows or slice(0, len(self))
        with reading(self):
            values = np.asarray(self.array[rows])
        if self.dtype.kind == "f":
            finite = np.abs(values) <= np.finfo(np.float32).max
            if not finite.all():
                place = np.unravel_index(finite.argmin(), finite.shape)
                raise UsageError(
                    f"{self} holds {values[place]} in row {rows.start + place[0]}. Values must be "
                    "finite and fit a float32; repair or remove that episode."
                )
        return values

    def scalars(self) -> Array:
        """All rows of a field that is stored as [N] or [N, 1], as [N]."""
        return self.flattened().read()

    def flags(self) -> Array:
        scalars, flags = self.flattened(), np.zeros(len(self), bool)
        for slab in slabs(flags.shape):
            flags[slab] = scalars.read(slab)
        return flags

    def flattened(self) -> "Field":
        """A field that is stored as [N] or [N, 1], as [N]."""
        if math.prod(self.shape[1:]) != 1:
            raise UsageError(f"{self} must have one value a row, but is {list(self.shape)}.")
        return self.found(LazyArray((len(self),), self.dtype, lambda r: self.read(r).ravel()))

    def without_rows(self, dropped: Array) -> "Field":
        """The field without the rows at these ascending places."""
        kept_before = dropped - np.arange(len(dropped))

        def read(rows: slice) -> Array:
            first, last = np.searchsorted(kept_before, [rows.start, rows.stop], side="right")
            stored = self.read(slice(rows.start + int(first), rows.stop + int(last)))
            return np.delete(stored, dropped[first:last] - (rows.start + first), axis=0)

        shape = (max(len(self) - len(dropped), 0), *self.shape[1:])
        return self.found(LazyArray(shape, self.dtype, read))

    def found(self, array: Any) -> "Field":
        """The same name for other values."""
        return dataclasses.replace(self, array=array)

    def converted(self, function: Callable[[Array], Array], dtype: str) -> "Field":
        """The same field, with an elementwise function applied as it is read."""
        return self.found(LazyArray(self.shape, dtype, lambda rows: function(self.read(rows))))

    def require_rows(self, rows: int, reason: str) -> None:
        if len(self) != rows:
            raise UsageError(
                f"{self} has {len(self):,} rows, but {reason} calls for {rows:,}. "
                "Export the dataset again with matching lengths."
            )

    def require_beside(self, *others: "Field | None") -> None:
        """Refuses fields that do not have a row for each of this one's."""
        for other in others:
            if other is not None:
                other.require_rows(len(self), f"'{self.name}'")


@dataclasses.dataclass(frozen=True)
class LazyArray:
    """Rows that a function makes on demand."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[slice], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


Fields: TypeAlias = dict[FieldPath, Field]
"""The arrays of a possibly nested observation or action, by `Leaf.path`."""
