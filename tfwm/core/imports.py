"""Finds the user's code from `path.py:name` or `module:name`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError, suggest

CODE_KEYS = (
    *("task", "reward", "method", "behavior", "expl_behavior", "callbacks"),
    *("network.encoder", "world_model.dynamics", "mppi.guide", "mppi.objective", "mppi.constraint"),
)

_given: dict[str, Callable[..., Any]] = {}  # What this process was handed as an object.


def name_code(code: Callable[..., Any]) -> str:
    """The name that a config stores for a class or function, which finds it again if any can."""
    module, name = code.__module__, getattr(code, "__qualname__", f"<{type(code).__name__}>")
    file = getattr(sys.modules.get(module), "__file__", None)
    is_script = module == "__main__" or module.startswith("_tfwm_user_")
    # Importing a script that has no main guard would train all over again.
    if is_script and file and (module != "__main__" or b"__name__" in Path(file).read_bytes()):
        module = str(Path(file).resolve())
    reference = f"{module}:{name}"
    while "<" in name and _given.get(reference, code) is not code:  # One lambda among several.
        reference += "'"
    _given[reference] = code
    return reference


def is_given(reference: str) -> bool:
    return reference in _given


def value_of(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def import_callable(reference: str, what: str) -> Callable[..., Any]:
    """The class or function that `reference` names. `what` says its role, for errors."""
    if reference in _given:
        return _given[reference]
    source, _, name = reference.rpartition(":")
    if source == "__main__" or "<" in name:
        if found := getattr(sys.modules.get(source), name, None):
            return found
        raise UsageError(
            f"The {what} '{reference}' cannot be imported. Pass it to tfwm.load under its key, or "
            "define it at the top level of a file."
        )
    if not source or not name:
        raise UsageError(f"The {what} '{reference}' must look like path.py:name or module:name.")
    try:
        if source.endswith(".py"):
            module = _import_file(Path(source).expanduser().resolve())
        else:
            module = importlib.import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise UsageError(f"Could not load the {what} '{reference}': {error}") from error
    callables = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in callables:
        raise UsageError(f"{source} has no class or function '{name}'. {suggest(name, callables)}")
    return callables[name]


def named_code(config: Config) -> list[tuple[str, str]]:
    """Each value of `config` that makes it import something, with its key."""
    values = {key: value_of(config, key) for key in CODE_KEYS}
    return [
        (key, name)
        for key, value in values.items()
        for name in ([value] if isinstance(value, str) else value)
        if ":" in name
    ]


def source_files(reference: str) -> list[Path]:
    """The files that importing `reference` would run, its own last. None of them is run."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        path = Path(source).expanduser().absolute()
        return [path] if path.is_file() else []
    # As a task, `gym_module:ID` is a registered ID; as anything else, the module's whole name.
    names = dict.fromkeys([source, source.removeprefix("gym_")])
    return [file for name in names for file in _module_files(name)]


def _module_files(module: str) -> list[Path]:
    top, *inner = module.split(".")
    try:
        specs = [importlib.util.find_spec(top)]
    except (ImportError, ValueError):  # An empty name, or a script's `__main__`.
        return []
    for name in inner:
        places = specs[-1] and specs[-1].submodule_search_locations
        specs.append(importlib.machinery.PathFinder.find_spec(name, list(places or ())))
        if specs[-1] and not specs[-1].origin:  # A namespace would look itself up again.
            specs[-1].submodule_search_locations = [str(Path(p, name)) for p in places or ()]
    origins = (Path(spec.origin).absolute() for spec in specs if spec and spec.origin)
    return [origin for origin in origins if origin.is_file()]


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # A private name keeps a file called `gym.py` or `random.py` from replacing the real module.
    name = f"_tfwm_user_{zlib.crc32(bytes(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    spec.loader.exec_module(module)
    return module
