"""Finds the user's code from `path.py:name` or `module:name`."""

import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tfwm.core.errors import UsageError, suggest


def import_callable(reference: str, what: str) -> Callable[..., Any]:
    """The class or function that `reference` names. `what` says its role, for errors."""
    source, _, name = reference.rpartition(":")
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
