"""Refuses what cannot fit in this machine, before the system kills the process for it."""

import psutil

from tfwm.core.errors import UsageError


def require_memory(needed: float, what: str, fix: str) -> None:
    """`needed` is a lower bound in bytes, so nothing that could have worked is refused."""
    total = psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"{what} would take at least {needed / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB. {fix}"
        )
