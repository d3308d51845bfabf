"""HDF5 and .npz files as collections of fields."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.archives import open_zip
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.columns import COPY_SHARE, ColumnWriter, slabs
from tfwm.datasets.diagnosis import refuse_other_format
from tfwm.datasets.fields import NUMBERS, Field, FieldPath, Fields, LazyArray, reading


@dataclasses.dataclass(frozen=True)
class Container:
    """Named arrays in a file.

    Attributes:
        root: Maps names to arrays, or to further such mappings, as h5py and zarr groups do.
        check: Given a member and its description, refuses one that cannot be decoded.
    """

    path: Path
    root: Any
    check: Callable[[Any, str], None] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.root

    def __getitem__(self, name: str) -> Field:
        if not hasattr(array := self.member(name), "dtype"):
            raise UsageError(f"'{name}' in {self.path} must be an array, but is a group.")
        return Field(self.path, name, array)

    def optional(self, name: str) -> Field | None:
        return self[name] if name in self.root else None

    def member(self, name: str) -> Any:
        if name not in self:
            raise UsageError(f"{self.path} has no field '{name}', which its format requires.")
        with reading(what := f"'{name}' in {self.path}"):
            member = self.root[name]
            if self.check:
                self.check(member, what)
        return member

    def tree(self, name: str, path: FieldPath = ()) -> Fields:
        """The array `name`, or every array of numbers under the group `name`."""
        if hasattr(member := self.member(name), "dtype"):
            return {path: self[name]} if not path or holds_numbers(member) else {}
        fields: Fields = {}
        for key in member:
            fields |= self.tree(f"{name}/{key}", (*path, key))
        return fields


def holds_numbers(array: Any) -> bool:
    """Whether an array can be a field, unlike text, a lone value or rows of nothing."""
    shape = array.shape
    return np.dtype(array.dtype).kind in NUMBERS and bool(shape) and math.prod(shape[1:]) > 0


def numbered(names: Any, prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in the order of their numbers."""
    matches = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(matches, key=lambda name: int(name.removeprefix(prefix)))


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Container]:
    from tfwm.datasets import hdf5  # It imports h5py, which is slow.

    with hdf5.open_self_contained(path) as file:
        yield Container(path, file, hdf5.require_filters)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Container]:
    """Unlike `np.load`, tells an array's size before reading it, and can read it in parts."""
    with contextlib.ExitStack() as stack:
        with reading(path):
            refuse_other_format(path, b"PK", "an .npz file")
            archive = open_zip(stack.enter_context(path.open("rb")))
        arrays = {}
        for member in archive.namelist():
            if (name := member.removesuffix(".npy")) != member:
                with reading(f"'{name}' in {path}"):
                    arrays[name] = _lazy_npy(stack.enter_context(archive.open(member)))
        yield Container(path, arrays)


def _lazy_npy(file: Any) -> LazyArray:
    npy = np.lib.format
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    start, row_bytes = file.tell(), math.prod(shape[1:]) * dtype.itemsize

    @functools.cache
    def unpacked() -> Array:
        """Column-major rows are scattered through the file, which is slow to seek in."""
        writer = ColumnWriter((), dtype, COPY_SHARE)
        for slab in slabs((math.prod(shape),)):
            size = (slab.stop - slab.start) * dtype.itemsize
            writer.append(np.frombuffer(file.read(size), dtype))
        return writer.finish().reshape(shape, order="F")

    def read(rows: slice) -> Array:
        if fortran_order:
            return unpacked()[rows]
        count = rows.stop - rows.start
        file.seek(start + rows.start * row_bytes)
        return np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape[1:])

    return LazyArray(shape, dtype, read)
