"""What a config stored by an earlier release means today."""

from collections.abc import Mapping
from typing import Any

from tfwm.core.config.keys import Settings, flatten
from tfwm.core.literals import decode

ADDED: Settings = {
    "observation.frame_stacks": False,
}
"""Each key that 0.1.0 lacks, with the value under which an older run behaves as it did."""

RETUNED: dict[str, tuple[Any, ...]] = {}
"""Each key whose defaults or presets have changed since 0.1.0, with the values that they gave it.

That release did not record which keys a user chose, so these are what tells them apart.
"""


def stored_settings(content: Mapping[str, Any], source: str) -> Settings:
    """The settings in a checkpoint or a run's config.yaml. They never take today's defaults."""
    settings = ADDED | flatten(content, source)
    return {key: decode(value) for key, value in settings.items()}
