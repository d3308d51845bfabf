"""Takes the named columns out of a text file or a workbook.

Arrow splits the rows, since it refuses one of another width. pandas would pad it.
"""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute, csv

from tfwm.core.errors import UsageError, import_extra
from tfwm.datasets.diagnosis import identify, is_text, refuse_other_format, require_content
from tfwm.datasets.fields import reading
from tfwm.datasets.readers.logs.layout import (
    BLANK_LINE,
    DATE_AND_TIME,
    Layout,
    find_layout,
    uneven_row,
)
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.options import Options, argument
from tfwm.datasets.readers.logs.tables import (
    TAIL_ROWS,
    TEXT,
    TOTAL,
    LogTable,
    refuse_summaries,
    summary_row,
)

HEADER_LINES = 200  # How far down the header may be.
BLOCK_CHARACTERS = 2**22
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_csv(path: Path, columns: Columns, options: Options) -> LogTable:
    head = require_content(path)
    if not is_text(head) and (what := identify(head)):
        raise UsageError(f"{path} is not a CSV file: it is {what}. Save the log as CSV.")
    with path.open(encoding=options.encoding or _encoding(path), errors="backslashreplace") as file:
        return _read_table(file, path, columns, options)


def read_workbook(path: Path, columns: Columns, options: Options) -> LogTable:
    """The sheet that has the named columns, read as the text that it would be saved as."""
    import_extra("openpyxl", "datasets", f"Reading {path}")
    refuse_other_format(path, b"PK", "an Excel workbook")
    with reading(path), pd.ExcelFile(path, engine="openpyxl") as book:
        settings = {"header": None, "dtype": object, "na_filter": False}
        names = [name for name in book.sheet_names if options.sheet in (None, name)]
        heads = {name: pd.read_excel(book, name, nrows=HEADER_LINES, **settings) for name in names}
        counts = {
            name: columns.count_in(head.map(str).to_numpy().ravel().tolist())
            for name, head in heads.items()
            if head.size
        }
        names = [name for name, count in counts.items() if count == max(counts.values())]
        if len(names) != 1:
            raise UsageError(
                f"Say which sheet of {path} holds the log, with {argument('sheet', 'NAME')}. "
                f"Its sheets are {', '.join(map(repr, book.sheet_names))}."
            )
        cells = pd.read_excel(book, names[0], **settings).map(_spelled)
    text = io.StringIO(cells.to_csv(sep="\t", header=False, index=False), newline=None)
    options = dataclasses.replace(options, separator="\t")
    return _read_table(text, f"{path} (sheet '{names[0]}')", columns, options)


def _spelled(cell: Any) -> str:
    """With an exponent, 1.006 cannot be taken for 1006."""
    if isinstance(cell, float):
        return "" if np.isnan(cell) else np.format_float_scientific(cell, trim="0")
    return str(cell)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(2**16) + file.readline(2**20)  # So as not to cut a character in two.
    head += bytes(len(head) % 2)
    matches = charset_normalizer.from_bytes(head, cp_isolation=ENCODINGS, threshold=np.inf)
    if not matches:
        raise UsageError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Name its encoding, as in "
            f"{argument('encoding', 'shift_jis')}."
        )
    # Nearly any bytes are valid Windows-1252, but hardly any are UTF-8 by chance.
    return max(matches, key=lambda match: match.multi_byte_usage).encoding


def _read_table(file: TextIO, source: object, columns: Columns, options: Options) -> LogTable:
    """Every cell as text, without the spaces round it. Empty rows are left out."""
    skipped = ["\n" for _ in itertools.islice(file, options.skip_rows or 0)]
    lines = skipped + [line.lstrip("\ufeff") for line in itertools.islice(file, HEADER_LINES)]
    layout = find_layout(lines, columns, options, source)
    places = columns.locate(layout.header, source)
    # The first column labels the rows. A sheet's table need not start in column A.
    start = next(i for i, cell in enumerate(layout.first.cells) if cell or i in places.values())
    parts, tail, row, text = [], pd.DataFrame(), layout.first.number, ""
    for text in _blocks("".join(lines[layout.first.line :]), file, layout):
        block = _split(text, layout, row, source)
        named = _strings(block.select([*places.values(), start]), row)
        row += len(block)
        kept = np.flatnonzero(_is_filled(block, named.iloc[:, 0]))
        parts.append(named if len(kept) == len(named) else named.iloc[kept])
        last = [column.to_pylist() for column in block.take(kept[-TAIL_ROWS:]).columns]
        tail = pd.concat([tail, pd.DataFrame(np.array(last, object).T, dtype=object)])
    cells = pd.concat(parts) if parts else pd.DataFrame(columns=range(len(places) + 1))
    labels, cells = cells.pop(len(places)), cells.set_axis(list(places), axis=1)
    table = LogTable(source, cells, layout.separator, tail.tail(TAIL_ROWS))
    if start not in [places[name] for name in table.having(columns.quantities)]:
        refuse_summaries(source, labels, columns)
    last = table.tail.iloc[-1]  # A total's label may be in any column.
    for word in last[(table.tail == last).sum() == 1]:
        if re.fullmatch(TOTAL, word.strip(), re.IGNORECASE):
            raise summary_row(source, cells.index[-1], word)
    for name, place in places.items():
        if place == len(layout.header) - 1 and not text.endswith("\n"):
            _refuse_cut_number(table, cells[name].tail(TAIL_ROWS))
    return table


def _blocks(start: str, file: TextIO, layout: Layout) -> Iterator[str]:
    """`start` and the rest of the file, in pieces that end outside of quotes."""
    separator, pieces, quotes = layout.separator, [], 0
    ahead = start + file.read(BLOCK_CHARACTERS) + file.readline()
    while ahead:
        text = BLANK_LINE.sub("\n", "\n" + ahead)[1:]
        if separator == " ":
            text = "\n".join(map(" ".join, map(str.split, text.split("\n"))))
        if layout.joins_dates:
            text = DATE_AND_TIME.sub(r'"\g<0>"', text)
        if count := text.count('"'):  # Arrow knows a quote only at the very start of a cell.
            text = re.sub(rf'{re.escape(separator)} +"', lambda _: f'{separator}"', text)
        pieces.append(text)
        quotes += count
        ahead = file.read(BLOCK_CHARACTERS) + file.readline()
        if quotes % 2 == 0 or not ahead:
            yield "".join(pieces) or "\n"
            pieces = []


def _split(text: str, layout: Layout, first_row: int, source: object) -> pyarrow.Table:
    """A column of text for each place in the header."""
    names, data = [str(place) for place in range(len(layout.header))], text.encode()
    uneven: list[Any] = []

    def note(row: Any) -> str:
        uneven.append(row)
        return "error"

    try:
        block = csv.read_csv(
            pyarrow.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        )
    except pyarrow.ArrowInvalid:
        if not uneven:
            raise
        row = first_row + uneven[0].number - 1
        if "\n" in uneven[0].text.strip():
            raise _open_quote(source, row) from None
        raise uneven_row(
            source, row, uneven[0].actual_columns, len(names), layout.separator
        ) from None
    if len(block) < text.count("\n") + (not text.endswith("\n")):
        for column in block.columns:
            separators = compute.count_substring(column, layout.separator).to_numpy()
            has_rows = compute.match_substring(column, "\n").to_numpy() & (
                separators >= len(names) - 1
            )
            if has_rows.any():
                raise _open_quote(source, first_row + int(has_rows.argmax()))
    named = max((place + 1 for place, name in enumerate(layout.header) if name), default=len(names))
    if named < len(names) and (spills := _is_written(block[named])).any():
        raise uneven_row(
            source, first_row + int(spills.argmax()), named + 1, named, layout.separator
        )
    return block


def _open_quote(source: object, row: int) -> UsageError:
    return UsageError(
        f"{source}, row {row}: a quotation mark opens a cell that takes in the following rows. "
        "Close it, or remove it if it means ditto or inches."
    )


def _strings(block: pyarrow.Table, first_row: int) -> pd.DataFrame:
    trimmed = [TEXT.__from_arrow__(compute.utf8_trim_whitespace(x)) for x in block.columns]
    return pd.DataFrame(dict(enumerate(trimmed)), pd.RangeIndex(first_row, first_row + len(block)))


def _is_written(column: pyarrow.ChunkedArray) -> Any:
    return compute.binary_length(compute.utf8_trim_whitespace(column)).to_numpy() > 0


def _is_filled(block: pyarrow.Table, cells: pd.Series) -> Any:
    """[N] bool, whether a row has anything in it. `cells` is any one of its columns."""
    is_filled = (cells != "").to_numpy(bool, copy=True)
    if len(rows := np.flatnonzero(~is_filled)):
        is_filled[rows] = np.any([_is_written(x) for x in block.take(rows).columns], axis=0)
    return is_filled


def _refuse_cut_number(table: LogTable, cells: pd.Series) -> None:
    """A logger that is stopped in mid-line leaves a last number with too few decimals."""
    *above, last = [len(cell.replace(",", ".").partition(".")[2]) for cell in cells]
    is_cut = (np.arange(len(cells)) == len(above)) & (last < min(above) == max(above))
    fix = "Delete the row, or end it with a line break if it is whole."
    table.refuse(cells, is_cut, "looks cut off by the end of the file", fix)
