"""A run's config.yaml, and which of its keys may change when it resumes. No TensorFlow."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfwm.agents.pairing import check_behaviors
from tfwm.core.config.keys import Settings, merge, nest, to_config, to_settings
from tfwm.core.config.legacy import stored_settings
from tfwm.core.config.loading import defaults, is_file, requested, resolve_preset
from tfwm.core.config.schema import Config
from tfwm.core.config.yaml_files import dump, plain, read_mapping
from tfwm.core.errors import UsageError
from tfwm.core.files import FORMAT_VERSION, atomic_write, check_version
from tfwm.run.checkpoints import list_checkpoints

MAY_CHANGE = (
    *("steps", "updates", "online", "replay_capacity"),  # Budgets.
    *("logdir", "eval_every", "eval_eps", "save_every", "video"),  # Logging.
    *("envs", "precision", "jit", "strategy"),  # Execution.
)


def default_logdir(config: Config, presets: Sequence[str]) -> Path:
    """Named after the task (or else the dataset), the presets and the seed."""
    subjects = config.task or [Path(path).stem for path in config.dataset]
    names = [Path(task).name.replace(".py:", "_") if ".py:" in task else task for task in subjects]
    names += sorted(Path(name).stem if is_file(name) else resolve_preset(name) for name in presets)
    return (
        Path("logdir") / re.sub(r"[^\w.-]+", "_", "-".join([*names, f"seed{config.seed}"]))[-200:]
    )


def write_settings(directory: Path, config: Config, presets: Sequence[str]) -> None:
    content = {"format_version": FORMAT_VERSION, "configs": _built_in(presets)}
    with atomic_write(directory / "config.yaml") as file:
        file.write(dump(content | nest(to_settings(config))).encode())


def read_settings(directory: Path) -> tuple[Settings, list[str]] | None:
    """The stored settings and the presets that they came from, or None where there is no run."""
    path = directory / "config.yaml"
    if not path.exists():
        return None
    content = read_mapping(path)
    if "format_version" not in content:
        raise UsageError(f"{path} was not written by tfwm. Choose another logdir.")
    check_version(content.pop("format_version"), path)
    presets = list(content.pop("configs"))
    settings = defaults()
    merge(settings, stored_settings(content, str(path)))
    return settings, presets


def resume_config(
    directory: Path, presets: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[Config, list[str]] | None:
    """The stored config with what is now asked for, and its presets.

    None if there is no run, or one that never saved and so has nothing to lose.
    """
    if (stored := read_settings(directory)) is None or not list_checkpoints(directory):
        return None
    before, stored_presets = stored
    # The run's own presets are not read again: a later version may have retuned them.
    same = sorted(_built_in(presets)) == sorted(stored_presets)
    settings = dict(before)
    merge(settings, requested(presets, overrides, only_own=same))
    config = check_behaviors(to_config(settings))
    require_same_learning(directory, before, config)
    return config, stored_presets


def require_same_learning(directory: Path, before: Settings, config: Config) -> None:
    changes = [
        f"{key} is {plain(before[key])} there and {plain(value)} here"
        for key, value in to_settings(config).items()
        if key not in MAY_CHANGE and plain(value) != plain(before[key])
    ]
    if changes:
        more = f", and {len(changes) - 4} more keys differ" if len(changes) > 4 else ""
        raise UsageError(
            f"{directory} holds a run that learns differently: {'; '.join(changes[:4])}{more}. "
            "Restore its values to resume it, or choose another logdir."
        )


def _built_in(presets: Sequence[str]) -> list[str]:
    return [resolve_preset(name) for name in presets if not is_file(name)]
