"""Aggregate scores with stratified bootstrap intervals (Agarwal et al., 2021).

Scores come in strata: for each task, an array [..., seeds]. Seeds are resampled within each.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import special

from tfwm.core.rows import Array

Strata: TypeAlias = Sequence[Array]
Statistic: TypeAlias = Callable[[Strata], Array]
Interval: TypeAlias = tuple[float, float]

CONFIDENCE = 0.95
RESAMPLES = 20_000
FEWEST_SEEDS = 5  # With four, even the whole range misses the true centre one time in eight.


def mean(strata: Strata) -> Array:
    """Every task weighs the same."""
    return np.mean([scores.mean(-1) for scores in strata], 0)


def interquartile_mean(strata: Strata) -> Array:
    """The mean of all runs but the lowest and the highest quarter."""
    ranked = np.sort(np.concatenate(strata, -1), -1)
    cut = ranked.shape[-1] // 4
    return ranked[..., cut : ranked.shape[-1] - cut].mean(-1)


STATISTICS: dict[str, Statistic] = {"mean": mean, "iqm": interquartile_mean}


def interval(strata: Strata, statistic: Statistic, resamples: int = RESAMPLES) -> Interval | None:
    """Covers the true value with about `CONFIDENCE`. None if some task has only one seed."""
    if min(map(len, strata)) < 2:
        return None
    rng = np.random.default_rng(0)
    # Sorted, so that the order in which runs are named makes no difference.
    values = statistic([rng.choice(np.sort(x), (resamples, len(x))) for x in strata])
    tail = expanded_tail(strata)
    low, high = np.quantile(values, [tail, 1 - tail])
    return float(low), float(high)


def difference_interval(first: Strata, second: Strata) -> Interval | None:
    """For the mean of `first` less that of `second`."""
    count = len(first)
    return interval([*first, *second], lambda both: mean(both[:count]) - mean(both[count:]))


def expanded_tail(strata: Strata) -> float:
    """The share of resamples to leave out at each end (Hesterberg, 2015).

    Plain percentiles cover about 90% with ten seeds: resampling understates the variance, and
    ignores that it is estimated. This corrects both, with Welch's degrees of freedom.
    """
    sizes = np.array([len(scores) for scores in strata])
    variances = np.array([scores.var(ddof=1) for scores in strata]) / sizes
    if not variances.any():
        return (1 - CONFIDENCE) / 2
    shares = variances / variances.sum()
    freedom = 1 / np.sum(shares**2 / (sizes - 1))
    narrowing = np.sqrt(np.sum(shares * (sizes - 1) / sizes))
    return float(special.ndtr(special.stdtrit(freedom, (1 - CONFIDENCE) / 2) / narrowing))


def has_enough_seeds(strata: Strata) -> bool:
    """Over several tasks, fewer seeds of each will do."""
    sizes = [len(scores) for scores in strata]
    return min(sizes) >= FEWEST_SEEDS or (min(sizes) >= 3 and len(sizes) >= 5)
