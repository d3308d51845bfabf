"""What a dataset holds: whole episodes as rows, and how they are to be understood."""

import dataclasses
from typing import Any

import numpy as np

from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf, Spaces
from tfwm.data.footage import FrameColumn


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns in the convention of `tfwm.core.rows`. They are shared, so never write to them.

    A column of large camera frames is a `FrameColumn`, which holds none of them.

    Attributes:
        order: The stored rows that belong to the dataset, in sequence; None for all, as stored.
            It lets parts and rearrangements of a dataset share its images.
        normalized_actions: Whether the actions have yet to be put in a task's units: they are in
            [-1, 1], or are choices counted from 0.
        extras: The keys of observations that the format does not call observations. They give way
            wherever they would keep the dataset from fitting a task or another dataset.
        spares: Columns that are observed only by a task or an agent that names them.
    """

    format: str
    spaces: Spaces
    columns: dict[str, Any]
    has_rewards: bool
    order: Array | None = None
    normalized_actions: bool = False
    extras: frozenset[str] = frozenset()
    spares: dict[Leaf, Array] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns["is_first"] if self.order is None else self.order)

    def locate(self, rows: Array) -> Array:
        """Where the dataset's rows are in `columns`."""
        return rows if self.order is None else self.order[rows]

    def column(self, key: str) -> Array:
        """One column in sequence. It may be a copy, so this is not for images."""
        return self.columns[key] if self.order is None else self.columns[key][self.order]

    @property
    def cameras(self) -> dict[str, FrameColumn]:
        return {key: x for key, x in self.columns.items() if isinstance(x, FrameColumn)}

    def subset(self, keep: Array) -> "Table":
        """The rows where `keep` is true."""
        return dataclasses.replace(self, order=self.locate(np.flatnonzero(keep)))

    def with_columns(self, **columns: Any) -> "Table":
        return dataclasses.replace(self, columns={**self.columns, **columns})
