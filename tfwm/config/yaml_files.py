"""Reads and writes YAML."""

import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scalarbool import ScalarBoolean

from tfwm.core.errors import UsageError

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 20_000  # Counted with aliases expanded.


def read_mapping(path: Path, text_keys: Collection[str] = ()) -> dict[Any, Any]:
    """The mapping in a YAML file, which remembers the line of each key. See `parse`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Could not read the config file {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config file.")
    content = parse(text, str(path), text_keys)
    if content is not None and not isinstance(content, dict):
        raise UsageError(f"{path} must hold a mapping of keys to values, such as 'seed: 1'.")
    return content or {}


def parse(text: bytes | str, source: str, text_keys: Collection[str] = ()) -> Any:
    """Dates stay as they were typed, and so does whatever the dotted `text_keys` hold."""
    reader = YAML()
    reader.max_depth = MAX_DEPTH
    try:
        if (root := reader.compose(text)) is None:
            return None
        _keep_text(root, text_keys, source)
        return reader.constructor.construct_document(root)
    except UsageError:
        raise
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        raise UsageError(f"{place}: {problem}. Fix the YAML there, and save it as UTF-8.") from None


def _keep_text(root: Node, text_keys: Collection[str], source: str) -> None:
    """Retags scalars, or YAML would read the folder 2026_12_29 as the number 20261229."""
    pending = [("", root)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        key, node = pending.pop()
        if isinstance(node, MappingNode):
            pending += [(f"{key}.{name.value}".lstrip("."), item) for name, item in node.value]
        elif isinstance(node, SequenceNode):
            pending += [(key, item) for item in node.value]
        elif isinstance(node, ScalarNode):
            kind = str(node.tag).rpartition(":")[2]
            if kind == "timestamp" or (kind != "null" and key.replace("-", "_") in text_keys):
                node.tag = "tag:yaml.org,2002:str"
    raise UsageError(f"{source} holds over {MAX_VALUES:,} values, the limit for a config file.")


def plain(value: Any) -> Any:
    """`value` as the built-in types of YAML; anything else becomes its text."""
    if hasattr(type(value), "tolist"):  # NumPy's values, without waiting for its import.
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(k) if _is_list(k) else plain(k): plain(item) for k, item in value.items()}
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
