"""Config keys as flags: `--key value`, `--key=value`, dashes or underscores, dotted if nested."""

from collections.abc import Sequence
from typing import Any, get_origin

from tfwm.config.keys import key_types
from tfwm.config.values import Arguments
from tfwm.config.yaml_files import parse, plain
from tfwm.core.errors import UsageError


def parse_flags(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The presets after `--configs`, and every other flag's value by key."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("-", "_"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise UsageError(f"'{word}' belongs to no flag. Did you mean --configs {word}?")
    presets, overrides = [], {}
    for key, values in groups:
        if key == "config":
            raise UsageError("Unknown flag --config. Did you mean '--configs'?")
        if key == "configs":
            presets += values
        else:
            overrides[key] = _value(key, values)
    return presets, overrides


def _value(key: str, values: list[str]) -> Any:
    hint = key_types().get(key)
    if get_origin(hint) is tuple:
        return values
    if hint not in (None, Arguments) and len(values) > 1:
        raise UsageError(f"--{key} takes one value, but was given: {' '.join(values)}.")
    if not values:
        if hint is not None and hint is not bool and key != "jit":
            raise UsageError(f"--{key} needs a value.")
        return True
    if key.startswith("dataset_args.") and not values[0].startswith(("[", "{")):
        return values if len(values) > 1 else values[0]  # Columns' names, exactly as typed.
    mappings = tuple(f"{name}." for name, kind in key_types().items() if kind == Arguments)
    if hint == Arguments or key.startswith(mappings):
        return plain(parse(" ".join(values), f"--{key}"))  # No schema says what type these are.
    return values[0]
