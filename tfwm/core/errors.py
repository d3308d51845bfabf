"""Errors that name their cause, and the checks that many parts raise them from."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

import psutil


class UsageError(ValueError):
    """The user's input is wrong. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Work that had started cannot go on: a dead worker, a full disk, diverged weights."""


def squash(name: str) -> str:
    """The spelling under which `Plan2Explore`, `plan2explore` and `plan_2_explore` are equal."""
    return name.lower().replace("_", "").replace("-", "")


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid spelling nearest to `name`, or lists them if none is near."""
    spellings = {squash(option): option for option in valid}
    nearest = difflib.get_close_matches(squash(name), spellings, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean '{spellings[nearest[0]]}'?"
    options = sorted(spellings.values())
    return f"Choose from: {', '.join(options[:24])}{', ...' if len(options) > 24 else '.'}"


def choose(name: str, valid: Iterable[str], what: str) -> str:
    """The valid spelling of `name`, ignoring case, dashes and underscores."""
    options = list(valid)
    for option in options:
        if squash(option) == squash(name):
            return option
    raise UsageError(f"Unknown {what} '{name}'. {suggest(name, options)}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In the tfwm checkout, run: pip install ".[{extra}]"'
        ) from error


def require_memory(needed: float, what: str, fix: str) -> None:
    """`needed` is a lower bound in bytes, so nothing that could have worked is refused."""
    total = psutil.virtual_memory().total
    if needed > total:
        raise UsageError(
            f"{what} would take at least {needed / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB. {fix}"
        )
