"""The one step convention, shared by environments, replay, datasets and files.

Row t describes an arrival, in the environment's own units:

    obs, or obs_KEY   the observation; see `Leaf.stored_dtype`
    action            float32 [A], the action that LED TO this observation; see `Spaces`
    reward            float32, delivered together with this observation
    is_first          the observation came from a reset; action and reward are zero
    is_last           the episode ends here, for whatever reason
    is_terminal       it ends because the task ended, so there is no future value
    is_padding        recorded data stopped without its final observation, and the task had not
                      ended: action and reward are real, the observation repeats the one before

An environment's rows may also have the signals of `Spaces`:

    action_mask       which values of each choice are allowed NEXT
    cost              float32, info["cost"], delivered like the reward

An episode of N actions fills N + 1 rows.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = dict[str, Array]
"""Columns by name, with any leading axes: none for one row, [T] for an episode, [B, T] a batch."""

FLAGS = ("is_first", "is_last", "is_terminal", "is_padding")
STORED = "stored/"  # Begins the name of each column that a learner keeps with the rows of a batch.


def stack_rows(rows: list[Rows]) -> Rows:
    """Joins rows along a new first axis."""
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def concatenate_rows(parts: list[Rows]) -> Rows:
    """Joins rows along their first axis."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def index_rows(rows: Rows, index: Any) -> Rows:
    """Applies one NumPy index to every column."""
    return {key: column[index] for key, column in rows.items()}
