"""Reads `no`, `off`, `yes` and `on` as booleans where a constructor expects one.

YAML leaves those words as text, and any text is true.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from tfwm.envs.arguments import parameters_of

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CONTAINER_OF_BOOLEANS = re.compile(r"(list|tuple|sequence|dict|mapping)\[\s*bool", re.IGNORECASE)


def read_booleans(
    constructor: Callable[..., Any],
    arguments: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The `arguments` for `constructor`. `defaults` are those that a registry adds to its own."""
    parameters, read = parameters_of(constructor), dict(arguments)
    for name, value in arguments.items():
        parameter = parameters.get(name)
        types = _value_types(parameter.annotation) if parameter else ""
        if re.search(r"\b(str|Literal)\b", types):
            continue
        examples = [parameter and parameter.default, (defaults or {}).get(name)]
        if re.search(r"\bbool_?\b", types):
            examples.append(True)
        if _CONTAINER_OF_BOOLEANS.search(types):
            examples.append(dict.fromkeys(value, True) if isinstance(value, dict) else [True])
        for example in examples:
            read[name] = _like(example, read[name])
    return read


def _value_types(annotation: Any) -> str:
    """An annotation as text, which it may be already, without the type of a mapping's keys."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(dict|Dict|Mapping)\[\w+,", r"\1[", text)


def _like(example: Any, value: Any) -> Any:
    """`value` with its words as booleans wherever `example` has one."""
    if isinstance(value, str) and isinstance(example, bool):
        return _WORDS.get(value.lower(), value)
    if type(value) is dict and isinstance(example, Mapping):
        return {key: _like(example.get(key), item) for key, item in value.items()}
    if type(value) in (list, tuple) and _holds_booleans(example):
        return type(value)(_like(True, item) for item in value)
    return value


def _holds_booleans(example: Any) -> bool:
    return isinstance(example, list | tuple) and set(map(type, example)) == {bool}
