"""Reads and writes YAML."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from tfwm.core.errors import UsageError

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 20_000  # Counted with aliases expanded.


def read_mapping(path: Path) -> dict[Any, Any]:
    """The mapping in a YAML file, which remembers the line of each key."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Could not read the config file {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config file.")
    content = parse(text, str(path))
    if content is not None and not isinstance(content, dict):
        raise UsageError(f"{path} must hold a mapping of keys to values, such as 'seed: 1'.")
    return content or {}


def parse(text: bytes | str, source: str) -> Any:
    reader = YAML()
    reader.max_depth = MAX_DEPTH
    try:
        content = reader.load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        raise UsageError(f"{place}: {problem}. Fix the YAML there, and save it as UTF-8.") from None
    pending = [content]
    for _ in range(MAX_VALUES):
        if not pending:
            return content
        item = pending.pop()
        pending += item.values() if isinstance(item, Mapping) else item if _is_list(item) else []
    raise UsageError(f"{source} holds over {MAX_VALUES:,} values, the limit for a config file.")


def plain(value: Any) -> Any:
    """`value` as the built-in types that JSON and YAML share; anything else becomes its text."""
    if hasattr(type(value), "tolist"):  # NumPy's values, without waiting for its import.
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if _is_list(value):
        return [plain(item) for item in value]
    if isinstance(value, bool | ScalarBoolean):
        return bool(value)
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return None if value is None else str(value)


def dump(mapping: Mapping[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(plain(mapping), text)
    return text.getvalue()


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
