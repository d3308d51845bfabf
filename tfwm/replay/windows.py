"""Training windows, drawn in the same way from the replay and from datasets.

A stream is the rows of one environment, or of a whole dataset, end to end. Windows run across
episode boundaries and wrap round from a stream's newest row to its oldest. So every row is
equally likely at every place in a window, and nothing is padded, however short the episodes are.
"""

from collections.abc import Callable

import numpy as np

from tfwm.core.rows import Array, Rows, index_rows


def sample_windows(
    columns: Rows,
    locate: Callable[[Array, Array], Array],
    shape: tuple[int, int],
    count: int,
    length: int,
    rng: np.random.Generator,
    starts: Array | None = None,
) -> Rows:
    """Draws windows whose starts are uniform over all rows, or else are `starts`.

    Args:
        columns: The stored rows, [N, ...] each.
        locate: Maps steps [count, length], counted from the oldest, and streams [count, 1] to
            places in `columns`.
        shape: The number of steps in a stream, and the number of streams.
        starts: [count], counted from the oldest row in order of arrival.

    Returns:
        Copies of every column, [count, length, ...].
    """
    steps, streams = shape
    starts = rng.integers(steps * streams, size=count) if starts is None else starts
    start, stream = np.divmod(starts[:, None], streams)
    step = (start + np.arange(length)) % steps
    windows = index_rows(columns, locate(step, stream))
    # The oldest row does not follow from the newest.
    windows["is_first"][:, 1:] |= step[:, 1:] == 0
    return windows
