"""Logs as CSV or Parquet: a row for each step, in columns that the user names.

Only `names` may be imported before pandas is known to be installed.
"""

from collections.abc import Iterator
from pathlib import Path

from tfwm.core.errors import import_extra
from tfwm.data.episodes import Episodes
from tfwm.data.readers.logs.names import Columns

SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
FORMATS = ("csv", "parquet")


def find_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!._]*") if file.suffix.lower() in SUFFIXES)


def format_of(path: Path) -> str:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")
    return "parquet" if is_parquet else "csv"


def read(files: list[Path], columns: Columns) -> Iterator[Episodes]:
    import_extra("pandas", "datasets", f"Reading {files[0]}")
    from tfwm.data.readers.logs import episodes, tables

    for path in files:
        read_table = tables.read_parquet if format_of(path) == "parquet" else tables.read_csv
        yield episodes.from_table(read_table(path, columns), columns)
