"""Finds the user's code from `path.py:name` or `module:name`.

The user's folders never join `sys.path`, where any file in them would stand in for an optional
module that some library tries to import. Only the user's own code can import from them.
"""

import functools
import hashlib
import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tfwm.config.schema import Config
from tfwm.core.errors import UsageError, suggest

CODE_KEYS = (
    *("task", "reward", "method", "behavior", "expl_behavior", "callbacks"),
    *("network.encoder", "world_model.dynamics", "mppi.guide", "mppi.objective", "mppi.constraint"),
    *("world_model.decoder", "world_model.heads", "selector"),
)

user_modules: dict[str, str] = {}
"""Each module that the user's code has asked for and is not installed, with that code's folder."""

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
            path = Path(source).expanduser().resolve()
            module = _import_file(path, digest(path))
        else:
            module = import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise UsageError(f"Could not load the {what} '{reference}': {error}") from error
    callables = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in callables:
        raise UsageError(f"{source} has no class or function '{name}'. {suggest(name, callables)}")
    return callables[name]


def import_module(name: str) -> ModuleType:
    """An installed module, or else one in the working directory."""
    _FINDER.install()
    return importlib.import_module(name)


def named_code(config: Config) -> list[tuple[str, str]]:
    """Each value of `config` that makes it import something, with its key."""
    values = {key: value_of(config, key) for key in CODE_KEYS}
    return [
        (key, name)
        for key, value in values.items()
        for name in ([value] if isinstance(value, str) else value)
        if ":" in name
    ]


def can_import(reference: str) -> bool:
    """False if it leads nowhere from here, so that nothing of it could run."""
    source, _, name = reference.rpartition(":")
    if source == "__main__" or "<" in name:
        return hasattr(sys.modules.get(source), name)
    if source.endswith(".py"):
        return Path(source).expanduser().is_file()
    tops = (module.partition(".")[0] for module in _module_names(source))
    return any(top in sys.modules or _find_top(top, Path.cwd()) for top in tops)


def source_files(reference: str) -> list[Path]:
    """The files that importing `reference` would run first, its own last. None of them is run."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        path = Path(source).expanduser().absolute()
        return [path] if path.is_file() else []
    return [file for name in _module_names(source) for file in module_files(name, Path.cwd())]


def import_folder(reference: str) -> Path:
    """Where the code that `reference` names looks first for modules that are not installed."""
    source = reference.rpartition(":")[0]
    return Path(source).expanduser().resolve().parent if source.endswith(".py") else Path.cwd()


def imported_by(reference: str) -> dict[str, list[Path]]:
    """The `module_files` of what the user's code has so far imported from its `import_folder`."""
    folder = import_folder(reference)
    names = [name for name, asker in user_modules.items() if asker == str(folder)]
    return {name: module_files(name, folder) for name in names}


def module_files(module: str, folder: Path) -> list[Path]:
    """Those of its packages and then its own, as the user's code in `folder` would import them."""
    top, *inner = module.split(".")
    if top == "__main__":  # It has run already.
        return []
    specs = [getattr(sys.modules.get(top), "__spec__", None) or _find_top(top, folder)]
    for name in inner:
        places = specs[-1] and specs[-1].submodule_search_locations
        specs.append(PathFinder.find_spec(name, list(places or ())))
        if specs[-1] and not specs[-1].origin:  # A namespace would look itself up again.
            specs[-1].submodule_search_locations = [str(Path(p, name)) for p in places or ()]
    origins = (Path(x.origin).absolute() for x in specs if x and x.origin and x.has_location)
    return [origin for origin in origins if origin.is_file()]


def digest(*files: Path) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def _module_names(source: str) -> list[str]:
    """As a task, `gym_module:ID` is a registered ID; as anything else, the module's whole name."""
    return list(dict.fromkeys([source, source.removeprefix("gym_")]))


@functools.cache
def _import_file(path: Path, version: str) -> ModuleType:
    """An edited file has another `version`, and so is imported again."""
    # A private name keeps a file called `gym.py` or `random.py` from replacing the real module.
    name = f"_tfwm_user_{zlib.crc32(bytes(path))}"
    loader = _UserLoader(name, str(path), path.parent)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _FINDER.install()
    loader.exec_module(module)
    return module


def _find_top(name: str, folder: Path) -> ModuleSpec | None:
    return _find_installed(name, folder) or PathFinder.find_spec(name, _places(folder))


def _find_installed(name: str, folder: Path) -> ModuleSpec | None:
    """What Python finds by itself, unless that is the user's module anyway."""
    finders = [x for x in sys.meta_path if x is not _FINDER and hasattr(x, "find_spec")]
    specs = (finder.find_spec(name, None) for finder in finders)
    usual, users = next(filter(None, specs), None), PathFinder.find_spec(name, _places(folder))
    return None if usual and users and users.origin and usual.origin == users.origin else usual


def _places(folder: Path) -> list[str]:
    return [str(folder), str(Path.cwd())]


class _UserLoader(SourceFileLoader):
    """Runs the source that was digested, never the bytecode that lies beside it."""

    def __init__(self, name: str, path: str, folder: Path) -> None:
        super().__init__(name, path)
        self.folder = folder

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _UserFinder:
    """Finds the modules that the user names, or that the user's code imports."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if path is None:
            folder = self._asking_folder()
            if not folder or _find_installed(name, folder):
                return None
        elif package := user_modules.get(name.partition(".")[0]):
            folder = Path(package)
        else:
            return None
        user_modules[name] = str(folder)
        spec = PathFinder.find_spec(name, path or _places(folder))
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UserLoader(name, spec.loader.path, folder)
        return spec

    def _asking_folder(self) -> Path | None:
        """None if it is a library that imports."""
        folder = None
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            module, loader = str(frame.f_globals.get("__name__")), frame.f_globals.get("__loader__")
            if isinstance(loader, _UserLoader):
                return loader.folder
            if module == __name__:
                return Path.cwd()
            # Gymnasium imports the entry points that the user's code has registered.
            if module == "gymnasium.envs.registration":
                folder = Path.cwd()
            elif not module.startswith("importlib"):
                break
        return folder


_FINDER = _UserFinder()
