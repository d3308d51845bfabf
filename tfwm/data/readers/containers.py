"""HDF5 and .npz files as collections of fields."""

import contextlib
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.data.fields import NUMBERS, Field, FieldPath, Fields, LazyArray, reading


class Container:
    """Named arrays in a file.

    Attributes:
        root: Maps names to arrays, or to further such mappings, as h5py and zarr groups do.
    """

    def __init__(self, path: Path, root: Any) -> None:
        self.path = path
        self.root = root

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
        with reading(f"'{name}' in {self.path}"):
            return self.root[name]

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
    import h5py

    with reading(path):
        file = h5py.File(path, "r")
    with file:
        yield Container(path, file)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[Container]:
    """Unlike `np.load`, tells an array's size before reading it, and can read it in parts."""
    with contextlib.ExitStack() as stack:
        with reading(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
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

    def read(rows: slice) -> Array:
        if fortran_order:
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)[rows]
        count = rows.stop - rows.start
        file.seek(start + rows.start * row_bytes)
        return np.frombuffer(file.read(count * row_bytes), dtype).reshape(count, *shape[1:])

    return LazyArray(shape, dtype, read)
