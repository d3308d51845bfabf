"""The named columns of a log, and how to take them out of a DataFrame or a Parquet file."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from tfwm.core.errors import UsageError
from tfwm.datasets.readers.logs.names import Columns
from tfwm.datasets.readers.logs.options import Options
from tfwm.datasets.readers.parquet import open_parquet

TEXT = pd.StringDtype("pyarrow")
INDEX = "the index"
TAIL_ROWS, FOOT_ROWS = 50, 10
NUMBER_OR_DATE = r"[-+\x{2212}]?[.,]?[0-9]"  # How they start.
TOTAL = r"(?:(?:.* )?(?:sub)?totals?|sum|mean|average):?"
STATISTIC = rf"(?:{TOTAL}|avg|median|min|minimum|max|maximum|std|count):?"


@dataclasses.dataclass(frozen=True)
class LogTable:
    """A log's cells, as text or in the types that they were stored in.

    Attributes:
        cells: The named columns, indexed by the row numbers that a spreadsheet shows.
        separator: What stood between the cells of a text file.
        tail: The last rows of every column of a text file.
    """

    source: object
    cells: pd.DataFrame
    separator: str = ""
    tail: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)

    def __post_init__(self) -> None:
        if len(self.cells) < 2:
            raise UsageError(
                f"{self.source} has {len(self.cells)} row(s) of data. A log needs at least two."
            )

    def having(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.cells]

    def refuse(self, cells: pd.Series, wrong: Any, problem: str, fix: str) -> None:
        """Names the first of a column's cells that is `wrong` [N], if any is."""
        if not wrong.any():
            return
        place = np.argmax(wrong)
        cell = cells.iloc[place]
        found = f"{str(cell)[:60]!r} {problem}"
        if pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == ""):
            found = "the value is missing"
        more = f", the first of {wrong.sum():,} such cells" if wrong.sum() > 1 else ""
        where = f"{self.source}, row {cells.index[place]}, column '{cells.name}'"
        raise UsageError(f"{where}: {found}{more}. {fix}")


def as_text(cells: pd.Series) -> pd.Series:
    return cells.astype(TEXT).fillna("")


def refuse_summaries(source: object, labels: pd.Series, columns: Columns) -> None:
    """Refuses rows such as totals, which show by their `labels`, the cells of the first column."""
    is_summary = labels.str.fullmatch(STATISTIC, case=False).to_numpy(bool, copy=True)
    last = labels.tail(TAIL_ROWS)
    is_step = last.str.match(rf"(?i)(?:{NUMBER_OR_DATE}|(?:nan?|null)$)").to_numpy(bool)
    foot = int((~is_step).sum())
    if foot >= len(last) / 2:  # In a column of words, one that recurs may be a mode of the plant.
        is_summary[is_summary] = ~labels[is_summary].duplicated(keep=False)
    elif not columns.time and foot <= FOOT_ROWS and is_step[: len(last) - foot].all():
        is_summary[len(labels) - foot :] = True  # These are labels, in whatever language.
    for row, label in labels[is_summary].items():
        raise summary_row(source, row, label)


def summary_row(source: object, row: int, label: str) -> UsageError:
    what = f"'{label[:60]}'" if label else "a row without its first cell"
    return UsageError(
        f"{source}, row {row}: {what} sums up the log or is a note, and is not a step. "
        "Delete the row."
    )


def is_timed(frame: Any) -> bool:
    kinds = pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex
    return isinstance(getattr(frame, "index", None), kinds)


def from_frame(frame: Any, source: str, columns: Columns) -> LogTable:
    """The index counts as further columns. Rows are numbered as by `iloc`."""
    if not isinstance(frame, pd.DataFrame):
        raise UsageError("The DataFrame is not pandas's. Convert it, as with to_pandas().")
    index = frame.index.to_frame(index=False)
    index.columns = ["index" if name is None else name for name in frame.index.names]
    others = index.loc[:, [name not in list(frame.columns) for name in index.columns]]
    whole = pd.concat([frame.reset_index(drop=True), others], axis=1)
    places = columns.locate([str(name) for name in whole.columns], source)
    cells = whole.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    if is_timed(frame):
        is_period = isinstance(frame.index, pd.PeriodIndex)
        cells = cells.assign(**{INDEX: frame.index.to_timestamp() if is_period else frame.index})
    table = LogTable(source, cells)
    for labels in (index.iloc[:, 0], whole.iloc[:, 0]):
        if pd.api.types.infer_dtype(labels) in ("string", "mixed", "mixed-integer"):
            refuse_summaries(source, as_text(labels), columns)
    return table


def read_parquet(path: Path, columns: Columns, options: Options) -> LogTable:
    with open_parquet(path) as file:
        header = list(file.types)
        if not columns.names and {"episode_index", "task_index"} <= set(header):
            raise UsageError(f"{path} is one table of a LeRobot dataset. Name the whole folder.")
        stored = {name: header[place] for name, place in columns.locate(header, path).items()}
        schema = pyarrow.schema([(name, file.types[name]) for name in stored.values()])
        batches = [batch.cast(schema) for batch in file.batches(schema.names)]
    cells = pyarrow.Table.from_batches(batches, schema).rename_columns(list(stored)).to_pandas()
    return LogTable(path, cells.set_axis(cells.index + 1))
