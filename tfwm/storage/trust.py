"""Code that a stored config names runs only if this account has trained with it. No TensorFlow.

Each piece of such code has a note, named by a digest of its files, its name and its arguments.
A line in the note lists the digests of the user's modules that it imported in one training.
"""

import contextlib
import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from tfwm.config import imports
from tfwm.config.imports import digest, named_code
from tfwm.config.keys import to_settings
from tfwm.config.loading import is_stored_config, load_config
from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.literals import encode


def objection(config: Config, source: object, exempt: Collection[str]) -> str:
    """Lists what `config` would run and this account has not trained with. Empty if nothing.

    Args:
        source: Where the config came from, for the message.
        exempt: Keys that the user has just set, or whose code will not be run.
    """
    lines = ""
    for key, reference in named_code(config):
        if key not in exempt and not _is_trusted(config, key, reference):
            arguments = _arguments(config, key)
            lines += f"\n  {key}: {reference}" + (f" with {arguments}" if arguments else "")
    return lines and (
        f"{source} names code that this account has not trained with as it is now:{lines}\n"
        "If you trust it, add --trust (trust=True in Python), or name it yourself."
    )


def require_trusted_files(config: Config, presets: Sequence[str], typed: Collection[str]) -> None:
    """Refuses such code where `config` takes it from a run's config.yaml among `presets`."""
    for name in filter(is_stored_config, presets):
        stored = load_config([name])
        used = {key for key, _ in set(named_code(config)) & set(named_code(stored))}
        if untrusted := objection(stored, name, {*imports.CODE_KEYS} - used | {*typed}):
            raise UsageError(untrusted)


def remember(config: Config) -> None:
    """Notes the code that the user trains with."""
    for key, reference in named_code(config):
        modules = {name: digest(*files) for name, files in imports.imported_by(reference).items()}
        note = _note(config, key, reference)
        if modules not in _read(note):
            with contextlib.suppress(OSError):  # Then it only needs --trust.
                note.parent.mkdir(parents=True, exist_ok=True)
                with note.open("a") as file:
                    file.write(f"{json.dumps(modules)}\n")


def _is_trusted(config: Config, key: str, reference: str) -> bool:
    if imports.is_given(reference):
        if not _arguments(config, key):
            return True
    elif not imports.can_import(reference):
        return True
    folder = imports.import_folder(reference)
    return any(
        all(digest(*imports.module_files(name, folder)) == known for name, known in modules.items())
        for modules in _read(_note(config, key, reference))
    )


def _arguments(config: Config, key: str) -> dict[str, Any]:
    is_list = key in ("callbacks", "world_model.heads")
    return to_settings(config).get(f"{key[:-1] if is_list else key}_args", {})


def _note(config: Config, key: str, reference: str) -> Path:
    """In the account's state folder, where no run that is unpacked can have put one."""
    source, _, name = reference.rpartition(":")
    module = "" if source.endswith(".py") else source
    content = digest(*imports.source_files(reference))
    identity = json.dumps(
        [key, module, name, content, encode(_arguments(config, key))], sort_keys=True
    )
    folder = platformdirs.user_state_path("tfwm", appauthor=False) / "trusted"
    return folder / hashlib.sha256(identity.encode()).hexdigest()


def _read(note: Path) -> list[dict[str, str]]:
    try:
        return [json.loads(line) for line in note.read_text().splitlines()]
    except (OSError, ValueError):
        return []
