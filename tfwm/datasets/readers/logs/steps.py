"""The steps between a log's times: its period, and where one row does not follow another."""

import logging

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array

GAP = 1.501  # In usual steps, so that jitter is not a gap and one lost row is.
MOST_GAPS = 1 / 3  # As a share of the rows. With more, the log has no steady rate.
FEWEST_CARRIES, NEAR = 5, 20
RATE_STEPS = 50  # How many usual steps a rate is measured over.

log = logging.getLogger("tfwm")


def usual_step(steps: Array) -> float:
    """The median of the forward steps, or NaN if there is none."""
    forward = steps[steps > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else np.nan


def find_gaps(steps: Array, rows: Array, where: str) -> tuple[Array, float]:
    """Which steps are too long, too short or backwards [N] bool, and the mean of the others.

    Args:
        steps: [N], the time that leads up to each row, and NaN where an episode starts anyway.
        rows: [N], their numbers.
        where: The column, for messages.
    """
    if np.isnan(usual := usual_step(steps)):
        raise UsageError(f"{where} never advances. Name the column that holds the time.")
    ticks = steps / usual
    is_gap = (ticks > GAP) | (ticks < 0.499)
    # Stamps that advance by their last digit, a minute or 1000 ms may be rounded ones.
    if np.isclose(usual, [1000, 60, 1, 0.1, 0.01, 0.001, 1e-4, 1e-5], rtol=0.01, atol=0).any():
        is_gap &= (ticks != 0) & ~_carries(ticks)
    if is_gap.sum() > max(MOST_GAPS * len(steps), 3):
        raise UsageError(
            f"{where} jumps, repeats or goes back at {is_gap.sum():,} of {len(steps) + 1:,} rows, "
            f"first at row {rows[is_gap][0]}. Sort the log by time, and give a period to "
            "resample it to. If it holds several machines, name the column that tells them apart "
            "as episode."
        )
    is_step = ~is_gap & ~np.isnan(steps)
    period = _one_period(steps[is_step], usual, rows[is_step], where)
    if is_gap.any():
        log.warning(
            "%s has %d gap(s) among its steps of %g, first at row %d. Each starts an episode.",
            *(where, is_gap.sum(), usual, rows[is_gap][0]),
        )
    if (repeats := is_step & (steps == 0)).any():
        log.warning(
            "%s advances by under half its usual %g at %d row(s), first at row %d. Its stamps are "
            "taken to be rounded, and its rows to be %.3g apart.",
            *(where, usual, repeats.sum(), rows[repeats][0], period),
        )
    return is_gap, period


def _carries(ticks: Array) -> Array:
    """[N] bool, the steps of two ticks that come from rounding and not from a lost row."""
    is_carry = np.zeros(len(ticks), bool)
    doubles, repeats = np.flatnonzero(np.abs(ticks - 2) < 0.02), np.flatnonzero(ticks == 0)
    if 0 < len(repeats) <= 2 * len(doubles):
        # With jitter, a stamp that is rounded up is soon made up for by one that repeats.
        after = np.searchsorted(doubles, repeats).clip(max=len(doubles) - 1)
        for repeat, place in zip(repeats, after, strict=True):
            near = [x for x in doubles[max(place - 1, 0) : place + 1] if abs(x - repeat) <= NEAR]
            is_carry[[x for x in near if not is_carry[x]][:1]] = True
        doubles = doubles[~is_carry[doubles]]
    if len(doubles) >= FEWEST_CARRIES:
        # A period of 1.06 carries every 17th step, where lost rows come at random.
        spacings = np.diff(doubles)
        usual = np.median(spacings)
        is_regular = np.abs(spacings - usual) <= max(1, usual / 3)
        if is_regular.mean() >= 0.9 and spacings.std() < 0.4 * usual:
            is_crowded = spacings[1:] + spacings[:-1] < 1.4 * spacings.mean()
            is_carry[doubles] = ~np.pad(is_crowded, 1)
    return is_carry


def _one_period(steps: Array, usual: float, rows: Array, where: str) -> float:
    period = float(steps.mean())
    size = int(RATE_STEPS * max(1, usual / period))
    means = steps[: len(steps) // size * size].reshape(-1, size).mean(axis=1)
    if len(means) and means.max() > 1.4 * means.min():
        early, late = sorted([means.argmin(), means.argmax()])
        raise UsageError(
            f"{where} has steps of {means[early]:.3g} near row {rows[early * size]}, but of "
            f"{means[late]:.3g} near row {rows[late * size]}. Give a period to resample it to."
        )
    return period
