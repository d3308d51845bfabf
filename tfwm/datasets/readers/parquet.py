"""Parquet files, read a few rows at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import refuse_other_format
from tfwm.datasets.fields import Field, reading

BATCH_ROWS, IMAGE_ROWS = 1024, 64


class ParquetRows:
    """An open file. Its rows are quickest to take in the order in which they are stored."""

    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        self.types = {column.name: column.type for column in file.schema_arrow}
        self._file = file

    def batches(self, names: Sequence[str]) -> Iterator[Any]:
        for name in names:
            if name not in self.types:
                raise UsageError(f"{self.path} has no field '{name}', which its format requires.")
        with reading(self.path):
            # Arrow holds on to what it has read until it leaves the row groups it was asked for.
            for group in range(self._file.num_row_groups):
                for batch in self._file.iter_batches(BATCH_ROWS, [group], names, False):
                    yield batch.select(names)  # It takes `a` to mean `a.b` as well.

    def cells(self, name: str, rows: Array) -> Iterator[Any]:
        """A column's values in ascending rows. Row groups without any are not read."""
        start = 0
        for group in range(self._file.num_row_groups):
            stop = start + self._file.metadata.row_group(group).num_rows
            batches = self._file.iter_batches(IMAGE_ROWS, [group], [name], False)
            while len(ahead := rows[(start <= rows) & (rows < stop)] - start):
                values = next(batches)[name]
                yield from values.take(ahead[ahead < len(values)]).to_pylist()
                start += len(values)
            start = stop

    def take(self, names: Sequence[str], selections: Sequence[Array]) -> Iterator[Any]:
        """A table for each selection of ascending row numbers, none of which may be empty."""
        import pyarrow

        batches, batch, start, stop = self.batches(names), None, 0, 0
        for rows in selections:
            if rows[0] < start:
                batches, start, stop = self.batches(names), 0, 0
            parts = []
            while len(rows):
                while rows[0] >= stop:
                    batch = next(batches)
                    start, stop = stop, stop + len(batch)
                assert batch is not None
                here, rows = np.split(rows, [np.searchsorted(rows, stop)])
                parts.append(batch.take(here - start))
            yield pyarrow.Table.from_batches(parts)


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[ParquetRows]:
    parquet = import_extra("pyarrow.parquet", "datasets", f"Reading {path}")
    with reading(path):
        refuse_other_format(path, b"PAR", "a Parquet table")
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    with file:
        yield ParquetRows(path, file)


def is_numeric(arrow_type: Any) -> bool:
    """Whether a column holds numbers, or nested lists of them."""
    from pyarrow import types

    while hasattr(arrow_type, "value_field"):
        arrow_type = arrow_type.value_type
    return any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_boolean))


def numeric_field(table: Any, name: str, source: Path) -> Field:
    """A column of a table or a batch, as [rows, ...]."""
    values, shape = table[name], [len(table)]
    if hasattr(values, "combine_chunks"):
        values = values.combine_chunks()
    while hasattr(values.type, "value_field"):
        sizes = np.unique(values.value_lengths().fill_null(0))
        if len(sizes) > 1:
            raise UsageError(f"'{name}' in {source} has rows of different lengths: {sizes}.")
        values, shape = values.flatten(), [*shape, int(sizes.max(initial=0))]
    if values.null_count:
        raise UsageError(f"'{name}' in {source} has missing values. Fill them in.")
    return Field(source, name, values.to_numpy(zero_copy_only=False).reshape(shape))
