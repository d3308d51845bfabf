"""A log's cells as numbers, however its language writes them."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.readers.logs.options import Options, argument
from tfwm.datasets.readers.logs.tables import LogTable, as_text

ON, OFF = ("true", "on", "yes"), ("false", "off", "no")
SIGN, EXPONENT = r"[-+\x{2212}]?", r"(?:[eE][-+]?\d+)?"
PLAIN = rf"{SIGN}(?:\d+\.?\d*|\.\d+){EXPONENT}"
MARKED = rf"{SIGN}(?:\d{{1,3}}(?:[.,]\d{{3}})+|\d*)[.,]\d+{EXPONENT}"
THOUSANDS = rf"{SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}"
SAMPLED = 1000
EMPTY = ("", "nan", "na")
# What loggers and historians write for a sensor that gave no reading.
NINES = [10**digits - 10**-decimals for digits in range(3, 8) for decimals in range(4)]
CODES = [*NINES, *(-x for x in NINES), -99, -99.9, -99.99, -999.25, -32768, -32767, 32767, 65535]
OVERLOAD = 1e20  # Instruments and NetCDF write 9.9e37 and the like.
FIX = (
    "Put a plain number there, or delete the row, as also rows of units or notes. If it marks a "
    f"lost reading, list it in {argument('missing', ['', 'NaN'])} to leave such rows out."
)


def decimal_mark(table: LogTable, names: Sequence[str]) -> str:
    """The one mark that the numbers have, unless it could as well separate thousands."""
    texts = [as_text(table.cells[name]) for name in names if _is_text(table.cells[name])]
    marked = {mark: [x for text in texts if len(x := _with_mark(text, mark))] for mark in ",."}
    mark, other = ",." if marked[","] else ".,"
    if not marked[mark] or (not marked[other] and any(map(_has_decimals, marked[mark]))):
        return mark
    for cells in marked[other]:  # In 1,234.5 the last mark is the decimal one.
        if len(both := cells[cells.str.contains(mark, regex=False)]):
            return max(".,", key=both.iloc[0].rindex)
    if not marked[other]:
        rest = as_text(pd.Series(table.tail.to_numpy().ravel())).str.strip()
        if _has_decimals(_with_mark(rest, mark)):
            return mark
        # Semicolons between the cells are the sign of a language that writes decimal commas.
        is_usual = mark == "." or table.separator == ";"
        whole = rf"{SIGN}\d{{1,3}}" if table.separator == ";" else rf"{SIGN}\d{{3}}"
        is_mixed = any(
            as_text(table.cells[x.name]).str.fullmatch(whole).any() for x in marked[mark]
        )
        if is_usual and not is_mixed and not _has_decimals(_with_mark(rest, other)):
            return mark
    cells = marked[mark][0]
    beside = "".join(f" (row {x.index[0]} has '{x.iloc[0]}')" for x in marked[other][:1])
    raise UsageError(
        f"{table.source}, row {cells.index[0]}, column '{cells.name}': the '{mark}' in "
        f"'{cells.iloc[0]}' could mark decimals or thousands{beside}. Say which is the decimal "
        f"mark, with {argument('decimal', '.')} or decimal=','."
    )


def to_numbers(cells: pd.Series, decimal: str) -> Array:
    """[N] float64, with NaN for what is not a number."""
    if cells.dtype.kind in "biuf":
        return np.asarray(cells.to_numpy(float, na_value=np.nan))
    text = as_text(cells)
    with contextlib.suppress(pyarrow.ArrowInvalid):  # Most columns need no more than this.
        return np.asarray(pyarrow.array(_with_points(text, decimal)).cast(pyarrow.float64()))
    text = _with_points(_ungrouped(text.str.strip().str.lower(), decimal), decimal)
    plain = text.where(text.str.fullmatch(PLAIN), "nan").str.replace("\N{MINUS SIGN}", "-")
    numbers = np.asarray(pyarrow.array(plain.str.lstrip("+")).cast(pyarrow.float64()))
    if np.isin(numbers[~np.isnan(numbers)], [0, 1]).all():  # Among other numbers, "off" is not 0.
        return np.select([text.isin(ON), text.isin(OFF)], [1.0, 0.0], numbers)
    return numbers


def read_quantity(table: LogTable, name: str, decimal: str, options: Options) -> Array:
    """[N] float32, or [N, D] from a column of lists. It is NaN where it is lost or not sampled."""
    cells, shape = table.cells[name], ()
    if (
        cells.dtype.kind == "O"
        and not _is_text(cells)
        and (is_list := cells.map(np.ndim) == 1).any()
    ):
        shape = np.shape(cells[is_list].iloc[0])
        uneven = cells.map(lambda cell: np.shape(cell) != shape)
        table.refuse(cells, uneven, f"is not a list of {shape[0]} numbers", FIX)
        cells = pd.Series(np.concatenate(cells.tolist()), cells.index.repeat(shape[0]), name=name)
    values = to_numbers(cells, decimal)
    is_missing = np.zeros(len(values), bool)
    if options.missing:
        codes = to_numbers(pd.Series(options.missing), ".")
        is_missing = _is_among(values, codes) | as_text(cells).isin(options.missing).to_numpy(bool)
    if options.period and np.isnan(values).any():  # Columns of other rates leave cells empty.
        is_missing |= as_text(cells).str.lower().isin(EMPTY).to_numpy(bool)
    fits = np.abs(values) <= np.finfo(np.float32).max
    table.refuse(cells, ~(fits | is_missing), "is not a finite number", FIX)
    if options.missing is None:
        _refuse_codes(table, cells, values)
    return np.where(is_missing, np.nan, values).astype(np.float32).reshape(len(table.cells), *shape)


def _refuse_codes(table: LogTable, cells: pd.Series, values: Array) -> None:
    """A code is far from every reading. A level that an input often takes is not one."""
    is_code = _is_among(values, CODES) | (np.abs(values) >= OVERLOAD)
    readings = values[~is_code]
    for code in np.unique(values[is_code])[: len(CODES)]:
        is_alone = not (np.abs(readings - code) < abs(code) / 2).any()
        if is_alone and (code < 0 or (values == code).mean() < 0.25):
            listed = argument("missing", [float(str(np.float32(code)))])
            fix = f"Give {listed} to leave such rows out, or missing=[] if it is a true value."
            table.refuse(cells, values == code, "looks like the code for a lost reading", fix)


def _is_among(values: Array, codes: Sequence[float] | Array) -> Array:
    with np.errstate(over="ignore"):  # A file may have stored them as float32.
        return np.isin(values.astype(np.float32), np.asarray(codes, np.float32))


def _with_points(text: pd.Series, decimal: str) -> pd.Series:
    """Beside decimal commas a point is doubled, so that it is no number."""
    if decimal == ".":
        return text
    return text.str.replace(".", "..", regex=False).str.replace(",", ".", regex=False)


def _ungrouped(text: pd.Series, decimal: str) -> pd.Series:
    """Without separators between thousands."""
    marks = "[" + ".,".replace(decimal, "") + " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    is_grouped = text.str.fullmatch(rf"{SIGN}[1-9]\d{{0,2}}(?:{marks}\d{{3}})+(?:[{decimal}]\d*)?")
    return text.mask(is_grouped, text.str.replace(marks, "", regex=True))


def _is_text(cells: pd.Series) -> bool:
    return bool(pd.api.types.infer_dtype(cells) == "string")


def _with_mark(text: pd.Series, mark: str) -> pd.Series:
    """The first of the numbers that contain `mark`."""
    found = text.iloc[np.flatnonzero(text.str.contains(mark, regex=False))[:SAMPLED]]
    return found[found.str.fullmatch(MARKED)]


def _has_decimals(numbers: pd.Series) -> bool:
    return not numbers.str.fullmatch(THOUSANDS).all()
