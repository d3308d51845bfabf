"""Users' arguments as JSON or YAML data, and back with the types that those formats would lose.

A value that has no equal in them becomes a mapping of one tag, such as `{"$tuple": [1, 2]}`.
"""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any


def encode(value: Any, on_loss: Callable[[Any], None] = lambda lost: None) -> Any:
    """Anything but numbers, text, containers, arrays and paths goes to `on_loss`, and is text."""
    inner = functools.partial(encode, on_loss=on_loss)
    if hasattr(type(value), "tolist"):  # NumPy's values, without waiting for its import.
        items = inner(value.tolist())
        return {"$array": [items, str(value.dtype)]} if getattr(value, "ndim", 0) else items
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {str(key): inner(item) for key, item in value.items()}
        return {"$dict": [[inner(key), inner(item)] for key, item in value.items()]}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            items = list(map(inner, value))
            return items if kind is list else {f"${kind.__name__}": items}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    for scalar in (bool, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    if not isinstance(value, str | None):
        on_loss(value)
    return None if value is None else str(value)


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, Mapping):
        return data
    match [(key, decode(item)) for key, item in data.items()]:
        case [("$dict", pairs)]:
            return dict(pairs)
        case [("$tuple", items)]:
            return tuple(items)
        case [("$set", items)]:
            return set(items)
        case [("$path", text)]:
            return Path(text)
        case [("$array", [items, dtype])]:
            import numpy as np

            return np.array(items, dtype)
        case pairs:
            return dict(pairs)
