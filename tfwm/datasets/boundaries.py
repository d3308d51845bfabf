"""Where episodes end and why, from what each format records of it."""

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.fields import Field


def last_rows(is_end: Array) -> Array:
    """The last row of each episode. Rows after the last flag are an unfinished episode."""
    return np.append(np.flatnonzero(is_end[:-1]), len(is_end) - 1)[: len(is_end)]


def ends_set(flag: Field | None) -> bool:
    """Whether an episode has this flag, and has it set in its last row."""
    return flag is not None and bool(flag.flags()[-1:].any())


def lengths_between(last: Array) -> Array:
    return np.diff(last, prepend=-1)


def checked_lengths(lengths: Array, field: Field, rows: Field) -> Array:
    """Episode lengths derived from `field`, once they are known to divide `rows` among them."""
    if (lengths < 1).any() or (lengths != np.rint(lengths)).any():
        raise UsageError(f"{field} gives an episode a length that is not a whole number above 0.")
    rows.require_rows(sum(map(int, lengths)), f"'{field.name}'")
    return lengths.astype(np.int64)


def time_limit(lengths: Array) -> int | None:
    """The greatest length, if several episodes stop at exactly that."""
    longest = int(lengths.max(initial=0))
    return longest if (lengths == longest).sum() > 1 else None


def cut_short(lengths: Array, ended: Array) -> Array:
    """Which episodes are neither known to have ended nor as long as the time limit."""
    return ~ended & (lengths != time_limit(lengths))


def guess_terminated(lengths: Array) -> Array:
    """For formats with one kind of ending: all but those at the time limit are terminations.

    A lone episode tells nothing. It counts as a timeout, the guess that does less harm.
    """
    return lengths != (lengths[0] if len(lengths) == 1 else time_limit(lengths))
