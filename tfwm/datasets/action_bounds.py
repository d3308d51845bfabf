"""The bounds that recorded actions suggest, which a few absurd values do not stretch."""

import logging
from collections.abc import Iterator

import numpy as np

from tfwm.core.rows import Array, Rows
from tfwm.datasets.columns import slabs

MARGIN = 100.0  # How many times the usual size an action may be.
WIDE_MARGIN = 1e6  # Likewise, where there is little to say what is usual.
FEW_STEPS = 100
SAMPLE_ROWS = 20_000

log = logging.getLogger("tfwm")


def taken_actions(columns: Rows) -> Iterator[Array]:
    """The actions, [n, A] at a time, without the zeros in the rows that start episodes."""
    for slab in slabs(columns["action"].shape):
        yield columns["action"][slab][~columns["is_first"][slab]]


def extremes(columns: Rows, limit: Array | float = np.inf) -> tuple[Array, Array]:
    """The least and greatest value of each action, among those of at most `limit` in size."""
    low = np.full(columns["action"].shape[1], np.inf, np.float32)
    high = -low
    for action in taken_actions(columns):
        counts = np.abs(action) <= limit
        low = np.minimum(low, action.min(axis=0, where=counts, initial=np.inf))
        high = np.maximum(high, action.max(axis=0, where=counts, initial=-np.inf))
    return low, high


def plausible_extremes(columns: Rows, source: object) -> tuple[Array, Array]:
    """The extremes without sentinels and glitches, which are named in a warning."""
    low, high = extremes(columns)
    size = np.maximum(-low, high)
    if size.max() <= MARGIN or (size <= (limit := _size_limit(columns))).all():
        return low, high
    index = int(np.argmax(size / limit))
    absurd = high[index] if high[index] == size[index] else low[index]
    is_first, row = columns["is_first"], int(np.argmax(columns["action"][:, index] == absurd))
    starts = np.flatnonzero(is_first[:row])
    low, high = extremes(columns, limit)
    log.warning(
        "%s has outliers among its actions, such as %g in element %d at step %d of episode %d, "
        "where the rest lie in [%g, %g]. The action bounds leave them out, and training clips "
        "them. If they are real, give the true bounds: as action_bounds for a log, or else "
        "with a task or an action_space.",
        source,
        absurd,
        index,
        row - starts[-1] - 1,
        len(starts) - 1,
        low[index],
        high[index],
    )
    return low, high


def _size_limit(columns: Rows) -> Array:
    """[A], the size above which an action is taken for a fault in the recording."""
    rows = np.flatnonzero(~columns["is_first"])
    if len(rows) > SAMPLE_ROWS:
        rows = np.sort(np.random.default_rng(0).choice(rows, SAMPLE_ROWS))
    sizes = np.abs(columns["action"][rows], dtype=np.float64)
    small, median, large = np.quantile(sizes, [0.01, 0.5, 0.99], axis=0, method="lower")
    # A valve that is nearly always shut says nothing of how far it opens.
    margin = np.where((small < large) & (len(rows) >= FEW_STEPS), MARGIN, WIDE_MARGIN)
    return np.minimum(margin * np.maximum(large, 1), WIDE_MARGIN**2 * np.maximum(median, 1))
