"""A log's time column, and the places where it shows that one row does not follow another."""

import dataclasses
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tfwm.core.rows import Array
from tfwm.data.readers.logs.numbers import to_numbers
from tfwm.data.readers.logs.tables import LogTable

GAP = 1.5  # In usual steps, so that jitter is not a gap and one lost row is.
DAY = 86_400
CLOCK = r"\d+:\d\d:\d\d(?:\.\d+)?"
FIX = "Write all times in one way, as numbers or as in 2024-01-31 13:00:05, or delete the row."


def read_times(table: LogTable, names: Sequence[str]) -> Array:
    """[N] float64: numbers as they are, and dates in seconds. Several columns are joined."""
    name, cells = " ".join(names), table.cells[names[0]]
    for other in names[1:]:
        cells = cells.astype(str) + " " + table.cells[other].astype(str)
    if pd.api.types.is_datetime64_any_dtype(cells) or pd.api.types.is_timedelta64_dtype(cells):
        times = _seconds(cells)
    elif (times := to_numbers(cells)).isna().mean() > 0.5:
        times = _from_text(cells.astype(str).fillna(""))
    joined = dataclasses.replace(table, cells=cells.to_frame(name))
    joined.refuse(name, ~np.isfinite(times), "a time", FIX)
    return times.to_numpy()


def usual_step(steps: Array) -> float:
    """The median of the forward steps, or NaN if there is none."""
    forward = steps[steps > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else np.nan


def gaps(steps: Array) -> Array:
    """Which of the steps between rows are too long, or lead backwards."""
    return (steps > GAP * usual_step(steps)) | (steps < 0)


def _from_text(text: pd.Series) -> pd.Series:
    text = text.str.replace(r"(:\d\d),", r"\1.", regex=True)
    if (is_clock := text.str.fullmatch(CLOCK)).mean() > 0.5:
        seconds = _seconds(pd.to_timedelta(text.where(is_clock), errors="coerce"))
        midnights = (seconds.diff() < -DAY / 2).cumsum()
        return seconds + DAY * midnights
    text = text.str.replace(r"^(\d\d?[/.]\d\d?[/.])(\d\d)\b", r"\g<1>20\2", regex=True)
    with warnings.catch_warnings(action="ignore"):  # That the other order of day and month fits.
        # pandas knows a 12-hour clock only by a time that a 24-hour one would show too.
        sample = re.sub(r"(?i)\d+(:\d\d.*)[AP]M", r"11\1AM", text.iloc[len(text) // 2])
        formats = [guess_datetime_format(sample, dayfirst=first) for first in (False, True)]
    readings = [
        _seconds(pd.to_datetime(text, format=format, utc=True, errors="coerce"))
        for format in dict.fromkeys(filter(None, ["ISO8601", *formats]))
    ]
    # Only the steps matter, and with day and month swapped every midnight is a gap.
    return min(readings, key=lambda times: (times.isna().sum(), gaps(np.diff(times)).sum()))


def _seconds(times: pd.Series) -> pd.Series:
    if times.isna().all():
        return pd.Series(np.nan, times.index)
    return (times - times.min()).dt.total_seconds()
