"""Settings as checkpoints and a run's config.yaml store them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfwm.config.keys import Settings, flatten, sections, text_keys, to_settings
from tfwm.config.schema import Config
from tfwm.config.yaml_files import plain, read_mapping
from tfwm.core.literals import decode, encode
from tfwm.core.migrations import upgrade_run_config

log = logging.getLogger("tfwm")


class RunConfig(NamedTuple):
    """A run's config.yaml in today's format.

    Attributes:
        values: By dotted key, unchecked; see `stored_settings`.
        chosen: The keys that its user set.
        retired: The training rules that it had and today's code has not, in words.
    """

    values: dict[str, Any]
    presets: list[str]
    chosen: list[str]
    retired: list[str]


def storable(config: Config) -> Settings:
    """Every key, as data that JSON and YAML can hold."""

    def store(key: str, value: Any) -> Any:
        def warn(lost: Any) -> None:
            log.warning("%s holds a %s, which is stored as its text.", key, type(lost).__name__)

        return list(value) if isinstance(value, tuple) else encode(value, warn)

    return {key: store(key, value) for key, value in to_settings(config).items()}


def stored_settings(values: Mapping[str, Any], source: str) -> Settings:
    """The checked inverse of `storable`."""
    return {key: decode(value) for key, value in flatten(values, source).items()}


def read_run_config(path: Path) -> RunConfig | None:
    """None for a YAML file that no run wrote."""
    content = plain(read_mapping(path, text_keys()))
    if "format_version" not in content:
        return None
    for section in sections() & content.keys():
        if isinstance(content[section], dict):
            content |= {f"{section}.{key}": x for key, x in content.pop(section).items()}
    values, retired = upgrade_run_config(content, path)
    del values["format_version"]
    presets, chosen = values.pop("configs", []), values.pop("chosen", [])
    return RunConfig(values, presets, chosen, retired)
