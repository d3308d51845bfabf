"""Aggregate scores with stratified bootstrap intervals (Agarwal et al., 2021).

Scores come in strata: for each task, an array [..., seeds]. Seeds are resampled within each.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import special, stats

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
    return stats.trim_mean(np.concatenate(strata, -1), 0.25, axis=-1)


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


def difference_interval(first: Strata, second: Strata, comparisons: int = 1) -> Interval | None:
    """Welch's, for the mean of `first` less that of `second`.

    With Bonferroni's correction, all of that many `comparisons` hold together with `CONFIDENCE`.
    Resampling a few seeds cannot reach so far into the tails.
    """
    if min(map(len, [*first, *second])) < 2:
        return None
    variance, freedom, _ = _welch([*first, *second])
    quantile = stats.t.isf((1 - CONFIDENCE) / 2 / comparisons, freedom)
    gap, margin = mean(first) - mean(second), quantile * np.sqrt(variance) / len(first)
    return float(gap - margin), float(gap + margin)


def expanded_tail(strata: Strata) -> float:
    """The share of resamples to leave out at each end (Hesterberg, 2015).

    Plain percentiles cover about 90% with ten seeds: resampling understates the variance, and
    ignores that it is estimated. This corrects both, with Welch's degrees of freedom.
    """
    _, freedom, narrowing = _welch(strata)
    return float(special.ndtr(special.stdtrit(freedom, (1 - CONFIDENCE) / 2) / narrowing))


def has_enough_seeds(strata: Strata) -> bool:
    """Over several tasks, fewer seeds of each will do."""
    sizes = [len(scores) for scores in strata]
    return min(sizes) >= FEWEST_SEEDS or (min(sizes) >= 3 and len(sizes) >= 5)


def _welch(strata: Strata) -> tuple[float, float, float]:
    """The summed variance of the means, its degrees of freedom, and how resampling narrows it."""
    sizes = np.array([len(scores) for scores in strata])
    variances = np.array([scores.var(ddof=1) for scores in strata]) / sizes
    shares = variances / variances.sum() if variances.any() else np.ones(len(sizes)) / len(sizes)
    freedom = 1 / np.sum(shares**2 / (sizes - 1))
    return variances.sum(), freedom, np.sqrt(np.sum(shares * (sizes - 1) / sizes))
