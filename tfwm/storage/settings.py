"""A run's config.yaml, and how settings are compared with it. No TensorFlow."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfwm.config.imports import CODE_KEYS
from tfwm.config.keys import Settings, merge, nest, to_settings
from tfwm.config.loading import built_in, defaults
from tfwm.config.schema import Config
from tfwm.config.stored import read_run_config, storable, stored_settings
from tfwm.config.yaml_files import dump, plain
from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write
from tfwm.core.migrations import FORMAT_VERSION
from tfwm.storage.provenance import Code

LOGGING = ("logdir", "eval_every", "eval_eps", "save_every", "video", "callbacks", "callback_args")
MAY_CHANGE = (
    *("steps", "updates", "online", "replay_capacity"),  # Budgets.
    *LOGGING,
    *("envs", "train_at", "precision", "jit", "strategy"),  # Execution.
)
_LISTED = 4


class StoredSettings(NamedTuple):
    """As a `RunConfig`, with checked settings."""

    settings: Settings
    presets: list[str]
    chosen: list[str]
    retired: list[str]


def write_settings(
    directory: Path, config: Config, presets: Sequence[str], chosen: Iterable[str] = ()
) -> None:
    learned = sorted(key for key in chosen if key not in MAY_CHANGE)
    content = {"format_version": FORMAT_VERSION, "configs": built_in(presets), "chosen": learned}
    with atomic_write(directory / "config.yaml") as file:
        file.write(dump(content | nest(storable(config))).encode())


def read_settings(directory: Path) -> StoredSettings | None:
    """None where there is no run."""
    path = directory / "config.yaml"
    if not path.exists():
        return None
    if (stored := read_run_config(path)) is None:
        raise UsageError(f"{path} was not written by tfwm. Choose another logdir.")
    settings = defaults()
    merge(settings, stored_settings(stored.values, str(path)))
    return StoredSettings(settings, stored.presets, stored.chosen, stored.retired)


def learning_changes(before: Settings, after: Settings, code: Code | None = None) -> list[str]:
    """The keys of `after` under which something else is learned than under `before`.

    Args:
        code: A run's record of its files, by which two spellings of one file are equal.
    """
    return [
        key
        for key, value in after.items()
        if key not in MAY_CHANGE
        and _comparable(key, value, code or {}) != _comparable(key, before[key], code or {})
    ]


def require_same_learning(directory: Path, before: Settings, config: Config, code: Code) -> None:
    after = to_settings(config)
    if keys := learning_changes(before, after, code):
        changes = (f"{k} is {plain(before[k])} there and {plain(after[k])} here" for k in keys)
        raise UsageError(
            f"{directory} holds a run that learns differently: {listing(changes)}. "
            "Restore its values to resume it, or choose another logdir."
        )


def listing(items: Iterable[str]) -> str:
    texts = list(items)
    more = f", and {len(texts) - _LISTED} more keys" if len(texts) > _LISTED else ""
    return "; ".join(texts[:_LISTED]) + more


def _comparable(key: str, value: Any, code: Code) -> Any:
    if key in CODE_KEYS:
        names = [value] if isinstance(value, str) else value
        return [f"{code[x][0]}:{x.rpartition(':')[2]}" if x in code else x for x in names]
    # Through JSON, whose keys are all text, as were those that 0.1.0 stored.
    return json.loads(json.dumps(plain(value)), parse_constant=str)
