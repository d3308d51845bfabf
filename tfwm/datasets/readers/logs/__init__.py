"""Logs as text, workbooks, Parquet or DataFrames: a row for each step, in named columns.

Only `names` and `options` may be imported before pandas is known to be installed.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfwm.core.errors import UsageError, import_extra
from tfwm.datasets.episodes import Episodes
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.options import Options

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
TABLES = (".csv", ".tsv", ".tab", *PARQUET)
SUFFIXES = (*TABLES, *WORKBOOKS)
TEXT = (".dat", ".prn", ".txt", ".log")  # Logs only if they hold text.
FORMATS = ("csv", "parquet", "xlsx", "dataframe")
LISTED = 10

log = logging.getLogger("tfwm")


def find_files(folder: Path, columns: Columns) -> list[Path]:
    """The logs in a folder and its subfolders. A warning names whatever else it holds."""
    entries = [
        path
        for path in sorted(folder.rglob("*") if columns.action else folder.iterdir())
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and (path.is_symlink() or not path.is_dir())
    ]
    candidates = [path for path in entries if not path.name.startswith(("_", "~$"))]
    # The first kind that it has: a workbook beside CSV files may be a copy, and a .txt a README.
    for suffixes in (TABLES, WORKBOOKS, TEXT[:2], TEXT[2:]) if columns.action else [SUFFIXES]:
        if files := [path for path in candidates if path.suffix.lower() in suffixes]:
            if others := sorted(set(entries) - set(files)):
                names = ", ".join(str(path.relative_to(folder)) for path in others[:LISTED])
                log.warning("Leaving out %d other file(s) in %s: %s.", len(others), folder, names)
            return files
    return []


def format_of(path: Path) -> str:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() in PARQUET
    return "parquet" if is_parquet else "xlsx" if path.suffix.lower() in WORKBOOKS else "csv"


def read(files: Sequence[Path], columns: Columns, options: Options) -> Iterator[Episodes]:
    for module in ("pandas", "pyarrow"):
        import_extra(module, "datasets", f"Reading {files[0]}")
    from tfwm.datasets.readers.logs import episodes, tables, text

    columns = dataclasses.replace(columns, files=len(files), are_joined=bool(options.period))
    readers = {"csv": text.read_csv, "xlsx": text.read_workbook, "parquet": tables.read_parquet}
    each = (readers[format_of(path)](path, columns, options) for path in files)
    return episodes.from_tables(each, columns, options)


def read_frames(frames: Sequence[Any], columns: Columns, options: Options) -> Iterator[Episodes]:
    for frame in frames:
        if not any(kind.__name__ == "DataFrame" for kind in type(frame).__mro__):
            raise UsageError(
                f"load_dataset takes a path or a pandas DataFrame, not a {type(frame).__name__}. "
                "A list must be all paths or all DataFrames. Pass arrays to "
                "tfwm.Dataset.from_arrays."
            )
    import_extra("pyarrow", "datasets", "Reading a DataFrame")
    from tfwm.datasets.readers.logs import episodes, tables

    columns = dataclasses.replace(columns, files=len(frames), are_joined=bool(options.period))
    names = [f"DataFrame {i}" for i in range(len(frames))] if frames[1:] else ["the DataFrame"]
    each = [tables.from_frame(x, name, columns) for x, name in zip(frames, names, strict=True)]
    if not columns.time and all(map(tables.is_timed, frames)):
        columns = dataclasses.replace(columns, time=(tables.INDEX,))
    return episodes.from_tables(each, columns, options)
