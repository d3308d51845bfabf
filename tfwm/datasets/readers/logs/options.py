"""What a user may say about a log, where the file alone does not settle it."""

import codecs
import dataclasses
from collections.abc import Mapping
from typing import Any

from tfwm.core.errors import UsageError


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

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Options":
        """Flags give every value as text."""
        given = {}
        for key, (convert, expected) in _KINDS.items():
            if (value := arguments.get(key)) is not None:
                try:
                    given[key] = convert(value)
                except (LookupError, TypeError, ValueError):
                    raise UsageError(f"{key} is {value!r}. Give {expected}.") from None
        return cls(**given)

    def to_arguments(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value is not None}
        return given if self.missing is None else given | {"missing": list(self.missing)}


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


_KINDS: dict[str, tuple[Any, str]] = {
    "separator": (_separator, r"one character, such as ';', '\t' or ' '"),
    "decimal": (lambda value: {".": ".", ",": ","}[value], "'.' or ','"),
    "header": (lambda value: {"true": True, "false": False}[str(value).lower()], "true or false"),
    "skip_rows": (_count, "the number of lines above the table"),
    "encoding": (lambda value: codecs.lookup(value).name, "a name such as 'cp1251'"),
    "sheet": (str, "the sheet's name"),
    "time_format": (str.strip, "a format such as '%d/%m/%Y %H:%M'"),
    "missing": (_codes, "a list"),
}
OPTIONS = tuple(_KINDS)


def argument(key: str, value: object) -> str:
    """How a message offers an option, to users of Python and of the command line alike."""
    return f"{key}={value!r} (or --dataset_args.{key})"
