"""What a dataset holds: whole episodes as rows, and how they are to be understood."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.frames import FrameColumn
from tfwm.replay.windows import sample_windows

SECONDS = "seconds"
SAME_RATE = 1.2  # The greatest ratio between the periods of logs that are pooled.


class Period(NamedTuple):
    """How long a step lasts: in `SECONDS`, or in the unit of the log's column of that name."""

    length: float = 1.0
    unit: str = "steps"

    def readable(self) -> "Period":
        """In a unit that suits a few dozen steps."""
        for unit, seconds in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
            if self.unit == SECONDS and self.length >= seconds / 5:
                return Period(self.length / seconds, unit)
        return self


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns in the convention of `tfwm.core.rows`. They are shared, so never write to them.

    A column of large camera frames is a `FrameColumn`, which holds none of them.

    Attributes:
        unfinished: For each stored row, whether only part of its episode was recorded.
        order: The stored rows that belong to the dataset, in sequence; None for all, as stored.
            It lets parts and rearrangements of a dataset share its images.
        normalized_actions: Whether the actions have yet to be put in a task's units: they are in
            [-1, 1], or are choices counted from 0.
        infos: Columns that the format does not call observations, such as labels and a simulator's
            state. They are observed only by a task or an agent that has them.
    """

    format: str
    spaces: Spaces
    columns: dict[str, Any]
    has_rewards: bool
    unfinished: Array
    order: Array | None = None
    normalized_actions: bool = False
    infos: dict[Leaf, Array] = dataclasses.field(default_factory=dict)
    period: Period | None = None

    def __len__(self) -> int:
        return len(self.columns["is_first"] if self.order is None else self.order)

    def locate(self, rows: Array) -> Array:
        """Where the dataset's rows are in `columns`."""
        return rows if self.order is None else self.order[rows]

    def sample(
        self, count: int, length: int, rng: np.random.Generator, starts: Array | None = None
    ) -> Rows:
        """Windows [count, length, ...] of its rows as one stream; see `sample_windows`."""
        shape = len(self), 1
        return sample_windows(
            self.columns, lambda step, _: self.locate(step), shape, count, length, rng, starts
        )

    def column(self, key: str) -> Array:
        """One column in sequence. It may be a copy, so this is not for images."""
        return self.columns[key] if self.order is None else self.columns[key][self.order]

    @property
    def is_unfinished(self) -> Array:
        """`unfinished` in sequence."""
        return self.unfinished if self.order is None else self.unfinished[self.order]

    @property
    def fields(self) -> dict[Leaf, Any]:
        """Every column that could be observed."""
        observed = {leaf: self.columns[key] for key, leaf in self.spaces.observations.items()}
        return self.infos | observed

    @property
    def cameras(self) -> dict[str, FrameColumn]:
        return {key: x for key, x in self.columns.items() if isinstance(x, FrameColumn)}

    def subset(self, keep: Array) -> "Table":
        """The rows where `keep` is true."""
        return dataclasses.replace(self, order=self.locate(np.flatnonzero(keep)))

    def observing(self, fields: dict[Leaf, Array]) -> "Table":
        """The table with these further observations."""
        spaces = dataclasses.replace(self.spaces, observation=(*self.spaces.observation, *fields))
        columns = {leaf.key("obs"): column for leaf, column in fields.items()}
        return dataclasses.replace(self.with_columns(**columns), spaces=spaces)

    def with_columns(self, **columns: Any) -> "Table":
        return dataclasses.replace(self, columns={**self.columns, **columns})
