"""A log's time column as numbers."""

import functools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import compute

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.readers.logs.numbers import to_numbers
from tfwm.datasets.readers.logs.options import Options, argument
from tfwm.datasets.readers.logs.steps import GAP, usual_step
from tfwm.datasets.readers.logs.tables import TEXT, LogTable, as_text
from tfwm.datasets.table import SECONDS

HOUR, DAY = 3_600, 86_400
PROBED, SLAB_ROWS = 50, 2**17
CLOCK = (
    r"(?i)^(?P<before>.*?)(?P<hours>\d+):(?P<minutes>[0-5]?\d)"
    r"(?::(?P<seconds>[0-6]?\d(?:\.\d+)?))?(?: ?(?P<half>[ap])\.?m\b\.?)?(?P<after>(?:[^\d:.].*)?)$"
)
DIGITS_ONLY = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
FORMAT = argument("time_format", "%d/%m/%Y %H:%M")
FIX = f"Write all times in one way, or delete the row. For an unusual way, give {FORMAT}."


def read_times(
    table: LogTable, names: Sequence[str], decimal: str, options: Options
) -> tuple[Array, str]:
    """[N] float64 and their unit, as a `Period` has it. Several columns are joined."""
    cells = table.cells[names[0]]
    for other in names[1:]:  # A workbook's dates come with a time of day.
        cells = as_text(cells).str.removesuffix(" 00:00:00") + " " + as_text(table.cells[other])
    cells, unit = cells.rename(" ".join(names)), SECONDS
    if cells.dtype.kind in "Mm":
        times = _seconds(cells)
    elif options.time_format:
        try:
            times = _dates(as_text(cells), options.time_format)
        except ValueError as error:
            raise UsageError(f"time_format is {options.time_format!r}: {error}.") from None
    elif np.isfinite(to_numbers(cells.head(PROBED), decimal)).mean() >= 0.5:
        numbers = to_numbers(cells, decimal)
        dates = _as_dates(numbers)
        times, unit = (numbers, " ".join(names)) if dates is None else (dates, SECONDS)
    else:
        text = as_text(cells)
        if text.head(PROBED).str.contains(r":\d\d,\d").any():
            text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
        spelled = functools.partial(_dates_and_clocks, source=table.source)
        parsers: list[Callable[[pd.Series], Array]] = [_iso_dates, _durations, spelled]
        parse = max(parsers, key=lambda parse: np.isfinite(parse(text.head(PROBED))).sum())
        # Failing is slow, so a column that does not start with times is read no further.
        is_time = np.isfinite(times := parse(text.head(PROBED))).mean() >= 0.5
        times = parse(text) if is_time else times
    table.refuse(cells, ~np.isfinite(times), "is not a time", FIX)
    return times, unit


def _as_dates(numbers: Array) -> Array | None:
    """A number such as 20240131130005 is a date."""
    for digits, format in DIGITS_ONLY.items():
        years = numbers / 10 ** (digits - 4)
        if ((years > 1950) & (years < 2100) & (numbers % 1 == 0)).all():
            dates = _dates(as_text(pd.Series(numbers.astype(np.int64))), format)
            return dates if np.isfinite(dates).all() else None
    return None


def _iso_dates(text: pd.Series) -> Array:
    return _dates(text.where(text.str.match(r"\d{4}"), ""), "ISO8601")


def _durations(text: pd.Series) -> Array:
    """Such as pandas's `0 days 00:00:01` and MATLAB's `1.5 sec`."""
    has_unit = text.str.match(r"-?[\d.]+ ?(?:d|h|min|ms|s)")
    return _seconds(pd.to_timedelta(text.where(has_unit, ""), errors="coerce"))


def _dates_and_clocks(text: pd.Series, source: object) -> Array:
    """pandas reads any spelling, but slowly, so each day is read once, without its time."""
    is_minutes = text.head(PROBED).str.fullmatch(r"\d+:\d\d\.\d+").all()  # Excel's mm:ss.0
    whole = "0:" + text if is_minutes else text
    pieces = [_take_clocks(whole.iloc[i : i + SLAB_ROWS]) for i in range(0, len(text), SLAB_ROWS)]
    clock = np.concatenate([seconds for seconds, _ in pieces])
    places, days = pd.factorize(pd.concat([rest for _, rest in pieces]))
    is_clock = np.asarray(days == "00:00", bool)
    if is_clock[places].mean() > 0.5:
        unwrapped = np.unwrap(clock, period=HOUR if is_minutes else DAY)
        return np.where(is_clock[places], unwrapped, np.nan)
    days = pd.Series(days).where(days.str.contains(r"\d.*\d") & ~is_clock, "")
    days = days.str.replace(r"00:00 [A-Z]{1,4}T\b", "00:00", regex=True)  # Zones such as CET.
    orders: tuple[dict[str, bool], ...] = ({}, {"dayfirst": True}, {"yearfirst": True})
    readings = np.unique([_dates(days, "mixed", **order) for order in orders], axis=0)
    return _steadiest([day[places] + clock for day in readings], f"'{text.name}' in {source}")


def _take_clocks(text: pd.Series) -> tuple[Array, pd.Series]:
    """The seconds since midnight, and the text with 00:00 in their place."""
    found = compute.extract_regex(pyarrow.array(text), CLOCK)
    before, *digits, half, after = (
        pd.Series(TEXT.__from_arrow__(part), text.index) for part in found.flatten()
    )
    hours, minutes, seconds = (to_numbers("0" + part.fillna(""), ".") for part in digits)
    half = half.fillna("").str.lower()
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "p").to_numpy(bool))
    return hours * HOUR + minutes * 60 + seconds, (before + "00:00" + after).fillna(text)


def _steadiest(readings: list[Array], where: str) -> Array:
    """Only the steps matter, and with day and month swapped every midnight is a gap."""
    steps = [np.abs(np.diff(times)) for times in readings]
    gaps = [step > GAP * usual_step(step) for step in steps]
    faults = [(np.isnan(step).sum(), gap.sum()) for step, gap in zip(steps, gaps, strict=True)]
    best = [i for i, fault in enumerate(faults) if fault == min(faults)]
    if any((gaps[i] != gaps[best[0]]).any() for i in best):
        raise UsageError(
            f"{where} could have the day or the month first. Say which, with {FORMAT}."
        )
    return readings[min(best, key=lambda i: steps[i].sum())]


def _dates(text: pd.Series, format: str, **order: bool) -> Array:
    with warnings.catch_warnings(action="ignore"):  # That another order of day and month fits.
        dates = pd.to_datetime(text, format=format, utc=True, errors="coerce", cache=False, **order)
    return _seconds(dates)


def _seconds(times: pd.Series) -> Array:
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True, cache=False) - pd.Timestamp(0, tz="UTC").as_unit(
            "s"
        )
    return np.asarray(times.dt.total_seconds().to_numpy(float, na_value=np.nan))
