"""What a user may say about a log, where the file alone does not settle it."""

import codecs
import dataclasses
import datetime
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array

MOST_EPISODES = 10**6


@dataclasses.dataclass(frozen=True)
class Options:
    """None leaves it to the file. docs/logs.md describes each."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    encoding: str | None = None
    sheet: str | None = None
    time_format: str | None = None
    missing: tuple[str, ...] | None = None
    period: float | None = None
    episodes: tuple[str, ...] | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Flags give every value as text."""
        given = {}
        for key, (convert, expected) in _KINDS.items():
            if (value := arguments.get(key)) is not None:
                try:
                    given[key] = convert(value)
                except (LookupError, TypeError, ValueError):
                    raise UsageError(f"{key} is {value!r:.80}. Give {expected}.") from None
        return cls(**given)

    def to_arguments(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value is not None}
        return {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}

    def chosen_among(self, count: int) -> Array:
        """[count] bool, the `episodes` to keep where they are numbers."""
        chosen = np.zeros(count, bool)
        for number in self.episodes or ():
            if not (number.removeprefix("-").isdecimal() and -count <= int(number) < count):
                raise UsageError(
                    f"episodes has '{number}', but the data's episodes are numbered from 0 to "
                    f"{count - 1}. To choose those of a log by label, name its column as episode."
                )
            chosen[int(number)] = True
        return chosen


def _separator(value: str) -> str:
    if value == r"\t":
        return "\t"
    if ord(value) > 127 or value in '"\r\n\0':
        raise ValueError(value)
    return value


def _count(value: int | str) -> int:
    return range(10**6).index(int(str(value)))


def _codes(value: Any) -> tuple[str, ...]:
    return tuple(map(str, value if isinstance(value, list | tuple) else [value]))


def _period(value: Any) -> float:
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = value / np.timedelta64(1, "s")
    if not 0 < float(str(value)) < math.inf:
        raise ValueError(value)
    return float(value)


def _episodes(value: Any) -> tuple[str, ...]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(itertools.islice(value, MOST_EPISODES + 1)) if is_several else [value]
    if not 0 < len(items) <= MOST_EPISODES:
        raise ValueError(value)
    return tuple(str(item).strip() for item in items)


_KINDS: dict[str, tuple[Any, str]] = {
    "separator": (_separator, r"one character, such as ';', '\t' or ' '"),
    "decimal": (lambda value: {".": ".", ",": ","}[value], "'.' or ','"),
    "header": (lambda value: {"true": True, "false": False}[str(value).lower()], "true or false"),
    "skip_rows": (_count, "the number of lines above the table"),
    "encoding": (lambda value: codecs.lookup(value).name, "a name such as 'cp1251'"),
    "sheet": (str, "the sheet's name"),
    "time_format": (str.strip, "a format such as '%d/%m/%Y %H:%M'"),
    "missing": (_codes, "a list"),
    "period": (_period, "the seconds from one step to the next, as a number above 0"),
    "episodes": (_episodes, "a list of the labels or numbers of the episodes to keep"),
}
OPTIONS = tuple(_KINDS)


def argument(key: str, value: object) -> str:
    """How a message offers an option, to users of Python and of the command line alike."""
    return f"{key}={value!r} (or --dataset_args.{key})"
