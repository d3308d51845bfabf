"""Where the table starts in a text file. The user's names show which row is the header."""

import contextlib
import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from tfwm.core.errors import UsageError
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.options import Options, argument

SEPARATORS = "\t;|, "  # A space stands for any run of spaces and tabs.
NUMBER = re.compile(r"[-+]?(\d+([.,]\d+|\.)?|[.,]\d+)([eE][-+]?\d+)?")
NUMBER_OR_DATE = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d")  # How they start.
# With the line break before it. Comments count too; without its space, # may start a cell: #N/A.
BLANK_LINE = re.compile(r"\n(?:# .*|[ \t,;|]+(?=\n|\Z))")
DATE_AND_TIME = re.compile(r"(?<!\S)\d+[-/.]\w+[-/.]\d+ +\d+:\d\d\S*")


class Row(NamedTuple):
    """`number` counts rows from 1, and `line` the lines above it: a cell may have line breaks."""

    number: int
    line: int
    cells: list[str]


class Layout(NamedTuple):
    """`header` has a name, which may be empty, for each cell of the `first` row of data.

    With `joins_dates`, the space between a date and its time does not separate cells.
    """

    separator: str
    header: list[str]
    first: Row
    joins_dates: bool = False


def find_layout(lines: list[str], columns: Columns, options: Options, source: object) -> Layout:
    """From a file's first lines."""
    separator = options.separator or _separator(lines)
    if not _rows(lines, separator):
        raise UsageError(f"{source} has no table in its first {len(lines):,} line(s).")
    if columns.are_numbers or options.header is False:
        return _by_position(lines, separator, columns, options, source)

    def merit(candidate: tuple[str, Row, Row]) -> tuple[int, bool, bool]:
        mark, row, last = candidate
        return columns.count_in(row.cells), mark != " ", len(row.cells) == len(last.cells)

    readings = {mark: _rows(lines, mark) for mark in options.separator or SEPARATORS}
    candidates = [(mark, row, rows[-1]) for mark, rows in readings.items() for row in rows]
    mark, header, _ = max(candidates, key=merit)
    if not columns.count_in(header.cells):  # Only to list the columns that there are.
        return _by_position(lines, separator, columns, options, source)
    above = [row for row in readings[mark] if row < header and len(row.cells) == len(header.cells)]
    if len(data := [row for row in above if all(map(NUMBER_OR_DATE.match, row.cells))]) > 1:
        raise UsageError(
            f"{source}, row {data[0].number}: there is data above the header in row "
            f"{header.number}. Move the header, or give {argument('skip_rows', header.line)}."
        )
    below = [row for row in readings[mark] if row > header and _is_filled(lines[row.line])]
    if not below:
        return Layout(mark, header.cells, Row(len(lines) + 1, len(lines), header.cells))
    if len(below[0].cells) == 1 and separator != mark:  # As in savetxt(header="a,b").
        below = [row for row in _rows(lines, separator) if row.line >= below[0].line]
        mark = separator
    return _fitted(lines, mark, header, below[0], source)


def _by_position(
    lines: list[str], separator: str, columns: Columns, options: Options, source: object
) -> Layout:
    """The data starts at the first row that has a number."""
    every = _rows(lines, separator)
    rows = [row for row in every if not lines[row.line].startswith(("#", "%"))] or every
    if options.header:
        first = next((row for row in rows if row > every[0]), every[0])
        return _fitted(lines, separator, every[0], first, source)
    if options.header is None:
        rows = [row for row in rows if any(map(NUMBER_OR_DATE.match, row.cells))] or rows[-1:]
        first, second = (rows * 2)[:2]
        pairs = zip(first.cells, second.cells, strict=False)
        has_word = any(NUMBER_OR_DATE.match(b) and not NUMBER_OR_DATE.match(a) for a, b in pairs)
        if has_word and columns.count_in(first.cells) == len(columns.names):
            return _fitted(lines, separator, first, second, source)
        counts = [[str(start + i) for i in range(len(first.cells))] for start in (0, 1)]
        is_title = len(first.cells) < len(second.cells)
        if columns.are_numbers and (has_word or is_title or first.cells in counts):
            raise UsageError(
                f"{source}, row {first.number} could be a header or data. Give "
                f"{argument('header', True)} or header=False, and skip_rows for any titles."
            )
    first = rows[0]
    is_listing = options.header is None and not columns.are_numbers
    above = [row.cells for row in every if row < first and is_listing]
    return Layout(separator, max(above, key=len, default=[""] * len(first.cells)), first)


def _fitted(lines: list[str], separator: str, header: Row, first: Row, source: object) -> Layout:
    """Lines the names up with the cells."""
    names, width, line = list(header.cells), len(first.cells), lines[first.line]
    dates = len(DATE_AND_TIME.findall(line)) if separator == " " else 0
    if names[0] in ("#", "%") and len(names) > width - dates:
        del names[0]
    if joins_dates := dates > 0 and len(names) < width:
        width -= dates
    row_name = r'"[^"]*" ' if separator == " " else r'"\d+"[^"]'
    if first.cells[-1] and len(names) == width - 1 and re.match(row_name, line):
        names.insert(0, "")  # R names the rows, and writes nothing above those names.
    named = max((place + 1 for place, name in enumerate(names) if name), default=0)
    if width < named:
        raise uneven_row(source, first.number, width, named, separator)
    return Layout(separator, (names + [""] * width)[:width], first, joins_dates)


def uneven_row(source: object, row: int, found: int, expected: int, separator: str) -> UsageError:
    fix = "Give each row a cell for every column, even an empty one, or delete the row."
    if separator == " ":
        fix = "Spaces separate the cells, so put names and cells that contain them in quotes."
    elif found > expected:
        fix = (
            "Put cells that contain the separator in quotes. If the numbers have decimal commas, "
            "save the log with semicolons between the cells."
        )
    return UsageError(
        f"{source}, row {row} has {'more' if found > expected else 'fewer'} cells ({found}) than "
        f"the table has columns ({expected}). {fix}"
    )


def _separator(lines: Sequence[str]) -> str:
    """The first one that most rows have outside of quotes. Commas may be decimal ones."""
    filled = [re.sub(r'"[^"]*"', "0", line) for line in lines if _is_filled(line)]
    rows = filled[len(filled) // 2 :]
    if all(len(cells := row.split()) > 1 and all(map(NUMBER.fullmatch, cells)) for row in rows):
        marks = "\t"
    else:
        marks = SEPARATORS
    return next((x for x in marks if sum(x in row for row in rows) > len(rows) / 2), " ")


def _is_filled(line: str) -> bool:
    return line != "\n" and not BLANK_LINE.match("\n" + line)


def _rows(lines: Sequence[str], separator: str) -> list[Row]:
    if separator == " ":
        lines = [" ".join(line.split()) + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    with contextlib.suppress(csv.Error):  # With the wrong separator, a cell may be too long.
        for number, cells in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(Row(number, line, cells))
            line = reader.line_num
    return rows
