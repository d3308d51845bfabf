"""Composes a config from the defaults, presets, the user's files and overrides."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from tfwm.config.keys import Settings, flatten, merge, text_keys, to_config, to_settings
from tfwm.config.schema import Config
from tfwm.config.stored import read_run_config, stored_settings
from tfwm.config.yaml_files import plain, read_mapping
from tfwm.core.errors import UsageError, choose

_PLANNER_FUNCTIONS = ("constraint", "objective")
_IMPLICIT = ("defaults", "recipe", "pixels", *_PLANNER_FUNCTIONS)


def load_config(
    presets: Sequence[str] = (), overrides: Mapping[str, Any] | None = None, *, pixels: bool = False
) -> Config:
    """The config for `presets` (names and YAML paths), in which `overrides` win over all.

    Args:
        pixels: Whether the observation has an image, which our own recipe adapts to.
    """
    settings = defaults()
    if not any(map(_is_method, built_in(presets))):
        merge(settings, flatten(_sections()["recipe"]))
    merge(settings, requested(presets, overrides or {}, pixels=pixels))
    return to_config(settings)


def defaults() -> Settings:
    return flatten(_sections()["defaults"])


def requested(
    presets: Sequence[str],
    overrides: Mapping[str, Any],
    *,
    pixels: bool = False,
    only_typed: bool = False,
) -> Settings:
    """Only what `presets` and `overrides` set; with `only_own`, only what the user wrote."""
    names = [resolve_preset(name) for name in presets]
    ours = built_in(names)
    methods = [name for name in ours if _is_method(name)]
    _check_combination(ours, methods)
    chosen = [] if methods else ["recipe"]
    if pixels:
        chosen.append("pixels")
    chosen += sorted(ours, key=_precedence)
    settings: Settings = {}
    winners: dict[str, int] = {}  # For each key, the place of the preset that set it.
    for count, name in enumerate(chosen, start=1):
        for title, section in _sections().items():
            parts = title.split("+")
            # Nobody asks for the recipe itself, so a resumed run keeps its own method.
            if title != "recipe" and name in parts and set(parts) <= set(chosen[:count]):
                merge(settings, values := flatten(section))
                winners |= dict.fromkeys(values, names.index(name) if name in names else -1)
    settings = {} if only_typed else settings
    for place, name in enumerate(names):
        if is_file(name):
            typed_settings = _read_file(name)
            merge(
                settings,
                {
                    key: typed_settings[key]
                    for key in typed_settings
                    if winners.get(key, -1) < place
                },
            )
    merge(settings, flatten(overrides))
    return settings if only_typed else suited_search(settings) | settings


def suited_search(settings: Mapping[str, Any]) -> Settings:
    """The planner's settings that suit whichever of a constraint and an objective are set."""
    suited: Settings = {}
    for name in _PLANNER_FUNCTIONS:
        suited |= flatten(_sections()[name]) if settings.get(f"mppi.{name}") else {}
    return suited


def departures(presets: Sequence[str], overrides: Mapping[str, Any]) -> list[str]:
    """The keys that the user's own files and `overrides` move away from the presets' values."""
    usual = to_settings(load_config(built_in(presets)))
    typed = [name for name in presets if not is_stored_config(name)]
    typed_settings = requested(typed, overrides, only_typed=True)
    return [key for key, value in typed_settings.items() if plain(value) != plain(usual[key])]


def built_in(presets: Sequence[str]) -> list[str]:
    """Those that are not files, in their own spelling."""
    return [resolve_preset(name) for name in presets if not is_file(name)]


def is_stored_config(name: str) -> bool:
    """Whether a preset is the config.yaml of a run."""
    return is_file(name) and "format_version" in read_mapping(Path(name).expanduser())


def preset_names() -> list[str]:
    parts = (part for title in _sections() for part in title.split("+"))
    return [name for name in dict.fromkeys(parts) if name not in _IMPLICIT]


def resolve_preset(name: str) -> str:
    return str(name) if is_file(str(name)) else choose(name, preset_names(), "preset")


def is_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) or Path(name).name != name


def defaults_path() -> Path:
    """`configs.yaml`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "configs.yaml"
    return installed if installed.exists() else package.parent / "configs.yaml"


@functools.cache
def _sections() -> dict[str, Any]:
    return YAML(typ="safe").load(defaults_path())


def _read_file(name: str) -> Settings:
    path = Path(name).expanduser()
    if (run := read_run_config(path)) is None:
        return flatten(read_mapping(path, text_keys()), name)
    run.values.pop("logdir", None)
    return stored_settings(run.values, name)  # Its presets are already applied.


def _is_method(name: str) -> bool:
    return "method" in _sections().get(name, {})


def _precedence(name: str) -> tuple[bool, ...]:
    """Domains and behaviours go first, then the method, then what modifies it: sizes and costs."""
    return name == "debug", name == "laptop", name not in _sections(), _is_method(name)


def _check_combination(names: list[str], methods: list[str]) -> None:
    if len(set(methods)) > 1:
        raise UsageError(f"The presets {' and '.join(methods)} are both methods. Choose one.")
    method = methods[0] if methods else "recipe"
    for name in names:
        if name not in _sections() and f"{method}+{name}" not in _sections():
            pairs = [title.split("+") for title in _sections() if title.count("+") == 1]
            owners = [first for first, second in pairs if second == name]
            sizes = [second for first, second in pairs if first == method and "size" in second]
            raise UsageError(
                f"{'The default recipe' if method == 'recipe' else method} has no preset {name}, "
                f"which belongs to {', '.join(owners)}. "
                + (
                    f"Choose from: {', '.join(sizes)}."
                    if sizes
                    else "Name one of those, or drop it."
                )
            )
