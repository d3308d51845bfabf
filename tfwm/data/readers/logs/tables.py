"""Takes the named columns out of a CSV or Parquet file."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import pandas as pd

from tfwm.core.errors import UsageError
from tfwm.data.diagnosis import identify, require_content
from tfwm.data.readers.logs.names import Columns
from tfwm.data.readers.parquet import open_parquet

SEPARATORS = ",;\t|"
HEADER_ROWS = 200  # How far down the header may be.
CHUNK_CELLS = 2**20
SUMMARY = re.compile(r"(grand )?totals?|sum|mean|average", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class LogTable:
    """`cells` has the user's names, and is indexed by the row numbers that a spreadsheet shows."""

    path: Path
    cells: pd.DataFrame
    separator: str = ""

    def __post_init__(self) -> None:
        if len(self.cells) < 2:
            raise UsageError(
                f"{self.path} has {len(self.cells)} row(s) of data. A log needs at least two."
            )

    def refuse(self, name: str, wrong: pd.Series, expected: str, fix: str) -> None:
        """Names the first of a column's cells that is `wrong`, if any is."""
        if not wrong.any():
            return
        row = wrong.idxmax()
        cell = self.cells[name][row]
        found = f"{str(cell)[:60]!r} is not {expected}"
        if pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == ""):
            found = "the value is missing"
        more = f", the first of {wrong.sum():,} such cells" if wrong.sum() > 1 else ""
        raise UsageError(f"{self.path}, row {row}, column '{name}': {found}{more}. {fix}")


class Header(NamedTuple):
    row: int
    separator: str
    names: list[str]


def read_parquet(path: Path, columns: Columns) -> LogTable:
    import pyarrow

    with open_parquet(path) as file:
        header = list(file.types)
        if not columns.names and {"episode_index", "task_index"} <= set(header):
            raise UsageError(f"{path} is one table of a LeRobot dataset. Name the whole folder.")
        stored = {name: header[place] for name, place in columns.locate(header, path).items()}
        schema = pyarrow.schema([(name, file.types[name]) for name in stored.values()])
        batches = [batch.cast(schema) for batch in file.batches(schema.names)]
    cells = pyarrow.Table.from_batches(batches, schema).rename_columns(list(stored)).to_pandas()
    return LogTable(path, cells.set_axis(cells.index + 1))


def read_csv(path: Path, columns: Columns) -> LogTable:
    """Every cell as text, without the spaces round it. Empty rows are left out."""
    if (what := identify(require_content(path))) and not what.startswith("text"):
        raise UsageError(f"{path} is not a CSV file: it is {what}. Save the log as CSV.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            header = _find_header(file, columns)
            places = columns.locate(header.names, path)
            chunks = [chunk[[*places.values(), -1]] for chunk in _chunks(file, header, path)]
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (csv.Error, pd.errors.ParserError) as error:
        reason = str(error).rpartition("error: ")[2].strip()
        raise UsageError(
            f"Could not split {path} into columns ({reason}). Give each row as many cells as the "
            "header, and close every quote."
        ) from None
    cells = pd.concat(chunks) if chunks else pd.DataFrame(columns=[*places.values(), -1])
    labels = cells.pop(-1)
    if len(cells) > 1 and SUMMARY.fullmatch(labels.iloc[-1]) and labels.iloc[-1] != labels.iloc[-2]:
        raise UsageError(
            f"{path}, row {labels.index[-1]}: '{labels.iloc[-1]}' sums up the log. Delete the row."
        )
    cells = cells.set_axis(list(places), axis=1).apply(lambda column: column.str.strip())
    return LogTable(path, cells, header.separator)


def _find_header(file: TextIO, columns: Columns) -> Header:
    """The row and separator that give the most of the user's names, or else the most cells."""
    lines = list(itertools.islice(file, HEADER_ROWS))
    candidates = [
        Header(row, separator, cells)
        for separator in SEPARATORS
        for row, cells in enumerate(
            csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        )
    ]

    def merit(header: Header) -> tuple[int, int]:
        words = sum(any(map(str.isalpha, name)) for name in header.names)
        return columns.count_in(header.names), words

    return max(candidates, key=merit, default=Header(1, ",", []))


def _chunks(file: TextIO, header: Header, path: Path) -> Iterator[pd.DataFrame]:
    """The rows below the header, by place. Column -1 is the first again, for a row's label."""
    file.seek(0)
    width = len(header.names)
    reader = pd.read_csv(
        file,
        sep=header.separator,
        skiprows=header.row - 1,
        header=None,
        names=range(width + 1),  # Many loggers end each row with a separator.
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        chunksize=CHUNK_CELLS // width + 1,
    )
    named = max(place for place, name in enumerate(header.names) if name.strip()) + 1
    for chunk in reader:
        chunk = chunk.set_axis(chunk.index + header.row).drop(header.row, errors="ignore")
        if (spills := chunk[named].str.strip() != "").any():
            raise UsageError(
                f"{path}, row {spills.idxmax()} has more cells than the header has names. If its "
                "numbers have decimal commas, save it with semicolons between the cells."
            )
        chunk[-1] = chunk[0].str.strip()
        blank = chunk[chunk[-1] == ""]
        for place in range(1, named):
            blank = blank[blank[place].str.strip() == ""]
        yield chunk.drop(blank.index)
