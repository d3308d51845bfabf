"""Settings as a flat mapping from dotted keys to checked values, and back to a `Config`."""

import dataclasses
import functools
import logging
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tfwm.config.imports import CODE_KEYS, name_code, value_of
from tfwm.config.schema import Config
from tfwm.config.values import Arguments, Names, coerce
from tfwm.config.yaml_files import plain
from tfwm.core.errors import UsageError, suggest
from tfwm.core.migrations import advice_on_key

Settings: TypeAlias = dict[str, Any]

log = logging.getLogger("tfwm")


@functools.cache
def key_types() -> dict[str, Any]:
    """The type of every key."""
    types: dict[str, Any] = {}
    for name, hint in typing.get_type_hints(Config, include_extras=True).items():
        if dataclasses.is_dataclass(hint):
            section = typing.get_type_hints(hint, include_extras=True)
            types |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            types[name] = hint
    return types


@functools.cache
def sections() -> set[str]:
    return {key.partition(".")[0] for key in key_types() if "." in key}


@functools.cache
def text_keys() -> list[str]:
    """The keys that hold names and paths."""
    return [key for key, hint in key_types().items() if hint in (str, Names)]


def flatten(mapping: Mapping[Any, Any], source: str = "", prefix: str = "") -> Settings:
    """Checks nested or dotted settings. `source` is the file that they came from, if any."""
    settings: Settings = {}
    for name, value in mapping.items():
        key = prefix + str(name).replace("-", "_")
        is_section = key in sections()
        if is_section and (value is None or isinstance(value, Mapping)):
            found = flatten(value or {}, source, f"{key}.")
        else:
            try:
                found = _setting(key, plain(value) if source else value, is_section)
            except UsageError as error:
                raise UsageError(f"{_place(source, mapping, name)}{error}") from None
        for twice, first, second in _clashes(settings, found):
            problem = f"{twice} is set twice, to {first} and to {second}."
            if source:
                raise UsageError(f"{_place(source, mapping, name)}{problem} Remove one.")
            log.warning("%s The second is used.", problem)
        merge(settings, found)
    return settings


def merge(settings: Settings, later: Settings) -> None:
    """Overrides `settings` in place. Mappings of arguments are merged, not replaced."""
    for key, value in later.items():
        settings[key] = {**settings.get(key, {}), **value} if isinstance(value, dict) else value


def nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def to_config(settings: Settings) -> Config:
    hints = typing.get_type_hints(Config)
    return Config(
        **{
            name: hints[name](**value) if dataclasses.is_dataclass(hints[name]) else value
            for name, value in nest(settings).items()
        }
    )


def to_settings(config: Config) -> Settings:
    return {key: value_of(config, key) for key in key_types()}


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy of `config` with checked `changes`."""
    settings = to_settings(config)
    merge(settings, flatten(changes))
    return to_config(settings)


def _setting(key: str, value: Any, is_section: bool) -> Settings:
    types = key_types()
    if key in CODE_KEYS and isinstance(value, list | tuple):
        value = [name_code(item) if callable(item) else item for item in value]
    elif key in CODE_KEYS and callable(value):
        value = name_code(value)
    if key in types:
        return {key: coerce(key, value, types[key])}
    for known, hint in types.items():
        if hint == Arguments and key.startswith(f"{known}."):
            return {known: {key.removeprefix(f"{known}."): value}}
    if is_section:
        inside = [known for known in types if known.startswith(f"{key}.")]
        raise UsageError(f"{key} is a section. Set one of its keys: {', '.join(inside)}.")
    sectioned = [known for known in types if known.endswith(f".{key}")]
    hint = (
        f"Did you mean {' or '.join(map(repr, sectioned))}?" if sectioned else suggest(key, types)
    )
    raise UsageError(f"Unknown key '{key}'. {advice_on_key(key) or hint}")


def _clashes(settings: Settings, later: Settings) -> Iterator[tuple[str, Any, Any]]:
    for key in later.keys() & settings.keys():
        first, second = settings[key], later[key]
        if key_types().get(key) == Arguments:
            names = first.keys() & second.keys()
            pairs = [(f"{key}.{name}", first[name], second[name]) for name in names]
        else:
            pairs = [(key, first, second)]
        yield from (pair for pair in pairs if plain(pair[1]) != plain(pair[2]))


def _place(source: str, mapping: Any, name: Any) -> str:
    if not source:
        return ""
    lines = getattr(getattr(mapping, "lc", None), "data", None) or {}  # Kept by ruamel.yaml.
    return f"{source}, line {lines[name][0] + 1}: " if name in lines else f"{source}: "
