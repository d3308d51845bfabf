"""A log's cells as numbers, however its language writes them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.data.readers.logs.tables import LogTable

SWITCHES = {"true": "1", "on": "1", "yes": "1", "false": "0", "off": "0", "no": "0"}
WITH_COMMA = r"[-+]?[\d.]*,[\d,.]+(?:[eE][-+]?\d+)?"
WITH_POINT = r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?"
THOUSANDS = r"[-+]?[1-9]\d{0,2}(?:,\d{3})+"
FIX = (
    "Put a plain number there, or delete the row, as also rows of units or notes. If the time "
    "column is named, the gap then ends the episode."
)


def require_one_decimal_mark(table: LogTable, names: Sequence[str]) -> None:
    """Every comma is then a decimal comma, and every point a decimal point."""
    texts = [table.cells[name] for name in names if _is_text(table.cells[name])]
    commas = [found for text in texts if len(found := _matching(text, WITH_COMMA))]
    if not commas:
        return
    points = [found for text in texts if len(found := _matching(text, WITH_POINT))]
    # Semicolons between the cells are the sign of a language that writes decimal commas.
    unclear = table.separator != ";" and all(x.str.fullmatch(THOUSANDS).all() for x in commas)
    if points or unclear:
        beside = f" (row {points[0].index[0]} has '{points[0].iloc[0]}')" if points else ""
        raise UsageError(
            f"{table.path}, row {commas[0].index[0]}, column '{commas[0].name}': the comma in "
            f"'{commas[0].iloc[0]}' could mark decimals or thousands{beside}. Save the log with "
            "decimal points and no thousands separators."
        )


def to_numbers(cells: pd.Series) -> pd.Series:
    """As float64, with NaN for what is not a number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype(str).str.lower().str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    return pd.to_numeric(text.replace(SWITCHES), errors="coerce").astype(float)


def read_quantity(table: LogTable, name: str) -> Array:
    """[N] float32, or [N, D] from a Parquet column of lists."""
    cells = table.cells[name]
    lists = cells[cells.map(np.ndim) == 1] if cells.dtype == object and not table.separator else ()
    if len(lists):
        shape = np.shape(next(iter(lists)))
        uneven = cells.map(lambda cell: np.shape(cell) != shape)
        table.refuse(name, uneven, f"a list of {shape[0]} numbers", FIX)
        flat = to_numbers(pd.Series(np.concatenate(cells.tolist())))
        values = flat.to_numpy().reshape(len(cells), *shape)
    else:
        values = to_numbers(cells).to_numpy()
    fits = (np.abs(values) <= np.finfo(np.float32).max).reshape(len(cells), -1).all(axis=1)
    table.refuse(name, pd.Series(~fits, cells.index), "a finite number", FIX)
    return values.astype(np.float32)


def _is_text(cells: pd.Series) -> bool:
    return bool(pd.api.types.infer_dtype(cells) == "string")


def _matching(text: pd.Series, pattern: str) -> pd.Series:
    return text[text.str.fullmatch(pattern, na=False)]
