"""Which of the code that a stored config names may run without `--trust`. No TensorFlow.

That is the user's own files, and installed environments and behaviours. It is never a file inside
the run, nor any other installed function: a config can pass it whatever arguments it likes.
"""

import ast
import contextlib
import hashlib
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfwm.core.config.loading import is_stored_config, requested
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.imports import import_callable, is_given, named_code, source_files, value_of
from tfwm.core.literals import encode

_ENVIRONMENTS = {("gymnasium", "Env"), ("gymnasium", "VectorEnv")}
_BEHAVIORS = {("tfwm", "Behavior")}
_BASES = {
    "task": _ENVIRONMENTS,
    **dict.fromkeys(("behavior", "expl_behavior", "mppi.guide"), _BEHAVIORS),
    "method": {("tfwm", "Learner")},
    "network.encoder": {("tfwm", "Encoder")},
    "world_model.dynamics": {("tfwm", "Dynamics")},
}
_ARGUMENTS = {"task": "task_args", "callbacks": "callback_args"}  # Passed to a constructor.
_STANDARD = "belongs to Python's standard library"


def require_trusted(
    config: Config, source: object, folder: Path | None, exempt: Collection[str] = ()
) -> None:
    """Refuses what `config` would run, if a stranger could have chosen it.

    Args:
        source: Where the config came from, for the message.
        folder: Holds whatever came with it.
        exempt: Keys that the user has just set, or whose code will not be run.
    """
    lines = [
        f"\n  {key}: {reference}{_arguments(config, key)}, which {objection}"
        for key, reference, objection in _objections(config, folder, exempt)
        if not _is_remembered(config, key, reference)
    ]
    if lines:
        raise UsageError(
            f"{source} names code that would run on this machine:{''.join(lines)}\n"
            "If you trust its author, add --trust (trust=True in Python)."
        )
    if folder and _is_within(Path.cwd(), folder) and not named_code(config):
        # Or a file there would stand in for any optional module that a library tries to import.
        sys.path[:] = [entry for entry in sys.path if entry]


def require_trusted_files(config: Config, presets: Sequence[str], typed: Collection[str]) -> None:
    """The same for each run's config.yaml among `presets`."""
    for name in filter(is_stored_config, presets):
        stored, folder = requested([name], {}, only_own=True), Path(name).expanduser().parent
        overruled = [
            key for key, _ in named_code(config) if stored.get(key) != value_of(config, key)
        ]
        is_run = (folder / "checkpoints").exists()
        require_trusted(config, name, folder if is_run else None, [*typed, *overruled])


def remember(config: Config, folder: Path) -> None:
    """Notes code that the user trains with and that would be refused, so that it will not be."""
    for key, reference, objection in _objections(config, folder, ()):
        if objection != _STANDARD:
            with contextlib.suppress(OSError):  # Then it only needs --trust.
                _note(config, key, reference).parent.mkdir(parents=True, exist_ok=True)
                _note(config, key, reference).write_text(f"{key}: {reference}\n", "utf-8")


def _objections(
    config: Config, folder: Path | None, exempt: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    for key, reference in named_code(config):
        if key not in exempt and (objection := _objection(config, key, reference, folder)):
            yield key, reference, objection


def _objection(config: Config, key: str, reference: str, folder: Path | None) -> str:
    """Nothing is imported before it is known to be the user's own or installed."""
    if is_given(reference) and key not in _ARGUMENTS:
        return ""
    source, _, name = reference.rpartition(":")
    registers = key == "task" and source.startswith("gym_") and not source.endswith(".py")
    files, modules = source_files(reference), source.removeprefix("gym_" * registers).split(".")
    if folder and any(_is_within(file, folder) and not _is_installed(file) for file in files):
        return "came with it"
    if modules[0] in sys.stdlib_module_names and not source.endswith(".py"):
        return _STANDARD
    installed = any(map(_is_installed, files))
    if installed and (source.endswith(".py") or "__main__" in modules):
        return "is an installed script"
    if registers or (files and not installed and _defines(files[-1], name)):
        return ""
    try:
        target = import_callable(reference, key)
    except UsageError:
        return ""  # It cannot run either, and says so when it is needed.
    bases = inspect.getmro(target) if inspect.isclass(target) else ()
    if {(base.__module__.split(".")[0], base.__name__) for base in bases} & _BASES.get(key, set()):
        return ""
    module = inspect.getmodule(getattr(target, "func", target))  # A partial has a `func`.
    if (file := getattr(module, "__file__", None)) and not _is_installed(Path(file)):
        return ""
    if key == "task" and not config.task_args and _uses_gymnasium(module):
        return ""
    return "is installed, but is not the class of an environment or of a part for tfwm"


def _defines(file: Path, name: str) -> bool:
    try:
        statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):
        return False
    return any(isinstance(s, ast.FunctionDef | ast.ClassDef) and s.name == name for s in statements)


def _uses_gymnasium(module: Any) -> bool:
    return any(value is sys.modules.get("gymnasium", ...) for value in vars(module or ast).values())


def _is_installed(file: Path) -> bool:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(_is_within(file, root) for root in [*map(Path, roots), Path(__file__).parents[1]])


def _is_within(path: Path, folder: Path) -> bool:
    return any(place.resolve().is_relative_to(folder.resolve()) for place in (path, path.parent))


def _arguments(config: Config, key: str) -> str:
    arguments = key in _ARGUMENTS and getattr(config, _ARGUMENTS[key])
    return f" with {arguments}" if arguments else ""


def _is_remembered(config: Config, key: str, reference: str) -> bool:
    return _note(config, key, reference).exists()


def _note(config: Config, key: str, reference: str) -> Path:
    """A file in the user's own state folder, where no run that is unpacked can have put one."""
    arguments = encode(getattr(config, _ARGUMENTS[key])) if key in _ARGUMENTS else None
    identity = (key, source_files(reference), reference.rpartition(":")[2], arguments)
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "tfwm" / "trusted" / hashlib.sha256(repr(identity).encode()).hexdigest()
