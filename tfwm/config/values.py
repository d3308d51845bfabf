"""The types of config values, and how what people write becomes one."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from tfwm.core.errors import UsageError, choose


@dataclasses.dataclass(frozen=True)
class Range:
    wording: str
    low: float
    high: float = math.inf


Natural = Annotated[int, Range("0 or more", 0)]
Count = Annotated[int, Range("1 or more", 1)]
# What takes memory or graph nodes has a limit, far above any use and far below a slip like 1e9.
Width = Annotated[int, Range("from 1 to 100,000", 1, 1e5)]
Depth = Annotated[int, Range("from 1 to 100", 1, 100)]
Layers = Annotated[int, Range("from 0 to 100", 0, 100)]
Length = Annotated[int, Range("from 1 to 10,000", 1, 1e4)]
Samples = Annotated[int, Range("1 or more, and at most 1,000,000", 1, 1e6)]
Episodes = Annotated[int, Range("0 or more, and at most 1,000,000", 0, 1e6)]
Scale = Annotated[float, Range("0 or more", 0)]
Positive = Annotated[float, Range("above 0", math.ulp(0))]
Fraction = Annotated[float, Range("from 0 to 1", 0, 1)]
Auto = Literal["auto"]
Names = tuple[str, ...]
Numbers = tuple[Annotated[float, Range("a number", -math.inf)], ...]
Arguments = dict[str, Any]

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def coerce(key: str, value: Any, hint: Any) -> Any:
    """Converts a value from YAML, a flag or Python to the type `hint`, or refuses it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # Always one word, such as auto, or a value.
        (word,) = typing.get_args(arguments[0])
        is_word = str(value).lower() == word or (word == "none" and value == math.inf)
        return word if is_word else coerce(key, value, arguments[1])
    if origin is Literal:
        return choose(str(value), arguments, f"value of {key}")
    if origin is Annotated:
        number, bounds = _number(key, value, arguments[0]), arguments[1]
        if not bounds.low <= number <= bounds.high:
            raise UsageError(f"{key} is {value}; it must be {bounds.wording}.")
        return number
    if origin is tuple:
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, list | tuple) else [] if value in (None, "") else [value]
        return tuple(coerce(key, item, arguments[0]) for item in items)
    if origin is dict:
        if value is not None and not isinstance(value, Mapping):
            raise UsageError(f"{key} is {value!r}; give a mapping, as in {{name: value}}.")
        return {str(name): item for name, item in (value or {}).items()}
    if hint is bool:
        if str(value).lower() not in _TRUTH:
            raise UsageError(f"{key} is {value!r}; it must be true or false.")
        return _TRUTH[str(value).lower()]
    if isinstance(value, list | tuple | Mapping):
        raise UsageError(f"{key} is {value!r}; it takes a single value.")
    return "" if value is None else str(value)


def _number(key: str, value: Any, kind: type) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        example = "a whole number, like 16 or 1e5" if kind is int else "a number, like 0.5 or 1e-3"
        raise UsageError(f"{key} is {value!r}; it must be {example}.")
    return int(number) if kind is int else number
