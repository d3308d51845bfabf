"""Composes a config from the defaults, presets, the user's files and overrides."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from tfwm.core.config.keys import Settings, flatten, merge, to_config
from tfwm.core.config.schema import Config
from tfwm.core.config.yaml_files import read_mapping
from tfwm.core.errors import UsageError, choose

_IMPLICIT = ("defaults", "recipe", "pixels")


def load_config(
    presets: Sequence[str] = (), overrides: Mapping[str, Any] | None = None, *, pixels: bool = False
) -> Config:
    """The config for `presets` (names and YAML paths), in which `overrides` win over all.

    Args:
        pixels: Whether the observation has an image, which our own recipe adapts to.
    """
    settings = defaults()
    merge(settings, requested(presets, overrides or {}, pixels=pixels))
    return to_config(settings)


def defaults() -> Settings:
    return flatten(_sections()["defaults"])


def requested(
    presets: Sequence[str], overrides: Mapping[str, Any], *, pixels: bool = False
) -> Settings:
    """Only what `presets` and `overrides` set."""
    names = [resolve_preset(name) for name in presets]
    built_in = [name for name in names if not is_file(name)]
    methods = [name for name in built_in if "method" in _sections().get(name, {})]
    _check_combination(built_in, methods)
    # Sizes and costs modify a recipe, so they follow it; a file keeps its place among the rest.
    ordered = iter(sorted(built_in, key=_precedence))
    implicit = ["recipe"] * (not methods) + ["pixels"] * pixels
    settings: Settings = {}
    chosen: list[str] = []
    for name in implicit + [name if is_file(name) else next(ordered) for name in names]:
        if is_file(name):
            merge(settings, flatten(read_mapping(Path(name).expanduser()), name))
            continue
        chosen.append(name)
        for title, section in _sections().items():
            parts = title.split("+")
            if name in parts and set(parts) <= set(chosen):
                merge(settings, flatten(section))
    merge(settings, flatten(overrides))
    return settings


def preset_names() -> list[str]:
    parts = (part for title in _sections() for part in title.split("+"))
    return [name for name in dict.fromkeys(parts) if name not in _IMPLICIT]


def resolve_preset(name: str) -> str:
    return str(name) if is_file(str(name)) else choose(name, preset_names(), "preset")


def is_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or Path(name).name != name


def defaults_path() -> Path:
    """`configs.yaml`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[2]
    installed = package / "configs.yaml"
    return installed if installed.exists() else package.parent / "configs.yaml"


@functools.cache
def _sections() -> dict[str, Any]:
    return YAML(typ="safe").load(defaults_path())


def _precedence(name: str) -> tuple[bool, bool, bool]:
    return name == "debug", name == "laptop", name not in _sections()


def _check_combination(names: list[str], methods: list[str]) -> None:
    if len(set(methods)) > 1:
        raise UsageError(f"The presets {' and '.join(methods)} are both methods. Choose one.")
    method = methods[0] if methods else "recipe"
    for name in names:
        if name not in _sections() and f"{method}+{name}" not in _sections():
            pairs = [title.split("+") for title in _sections() if "+" in title]
            owners = [first for first, second in pairs if second == name]
            own = [second for first, second in pairs if first == method and "size" in second]
            raise UsageError(
                f"{'The default recipe' if method == 'recipe' else method} has no preset {name}, "
                f"which belongs to {', '.join(owners)}. "
                + (f"Choose from: {', '.join(own)}." if own else "Name one of those, or drop it.")
            )
