"""Where an export goes. Only what an earlier export wrote is ever replaced."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import tensorflow as tf

from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write, writing

METADATA = "assets.extra/tfwm.json"
_GRAPH = "saved_model.pb"
_MODEL_FILES = (
    _GRAPH,
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-*-of-*",
)
_SCRATCH = ".export-"

log = logging.getLogger("tfwm")


def require_free_files(paths: Sequence[Path], signs: Sequence[bytes]) -> Path:
    """Checks the places of files that hold all `signs`. Returns that of their description."""
    path = paths[0]
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as policy.tflite or policy.onnx.")
    _require_folders_above(path)
    description = path.with_name(f"{path.name}.json")
    marks = dict.fromkeys(paths, signs) | {description: (b'"tfwm_version"',)}
    for file, wanted in marks.items():
        content = file.read_bytes() if file.is_file() else b""
        if file.is_dir() or (content and not all(mark in content for mark in wanted)):
            raise UsageError(f"{file} exists and is not a tfwm export. Choose another name.")
    return description


def write_together(contents: Mapping[Path, bytes]) -> None:
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path))
            file.write(content)
            file.flush()  # A full disk then shows before any file is replaced.


def require_free_folder(path: Path) -> None:
    """Checks the place of a SavedModel."""
    _require_folders_above(path)
    taken = path.is_dir() and any(not x.name.startswith(_SCRATCH) for x in path.iterdir())
    if (taken or path.is_file()) and not (path / METADATA).is_file():
        raise UsageError(f"{path} exists and is not a tfwm export. Choose a new or empty folder.")
    if pattern := _pattern_in(path):
        problem = f"TensorFlow reads '{pattern}' as a pattern, and cannot load a model from {path}."
        if _pattern_in(path.parent):
            raise UsageError(
                f"{problem} Choose a path with no [brackets] or backslash, or change into "
                f"{path.parent} and export to '{path.name}'."
            )
        log.warning("%s Rename the folder before you load it.", problem)


@contextlib.contextmanager
def scratch_folder(home: Path | None = None) -> Iterator[Path]:
    """A folder in `home`, or else in the temporary folder, whose failed writes are explained."""
    with writing(home or Path("the temporary folder")):
        try:
            with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=home) as made:
                # It stays relative, as a folder above may be a pattern.
                yield home / Path(made).name if home else Path(made)
        except tf.errors.ResourceExhaustedError as error:  # TensorFlow's name for a full disk.
            raise OSError(error.message) from error


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A folder to write a SavedModel in. If all goes well, its files then move to `path`."""
    with writing(path):
        # Inside, where it can be: `path` may be a mount point, or the only folder open to writing.
        home = path if path.is_dir() and not _pattern_in(path) else path.parent
        home.mkdir(parents=True, exist_ok=True)
        with scratch_folder(home) as scratch:
            yield scratch / "new"
            if path.is_dir():
                _replace_model_files(scratch / "new", path, scratch / "old")
            else:
                (scratch / "new").rename(path.resolve())


def _replace_model_files(new: Path, path: Path, old: Path) -> None:
    """All or none. The graph leaves first and arrives last, so nobody loads a mixture."""
    leaving = [file for pattern in _MODEL_FILES for file in path.glob(pattern)]
    if (path / METADATA).exists():
        leaving.append(path / METADATA)
    arriving = [file for file in new.rglob("*") if file.is_file()]
    arriving.sort(key=lambda file: (file != new / METADATA, file == new / _GRAPH))
    moves = [(file, old / file.relative_to(path)) for file in leaving]
    moves += [(file, path / file.relative_to(new)) for file in arriving]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


def _require_folders_above(path: Path) -> None:
    for parent in path.parents:
        if parent.is_file():
            raise UsageError(f"{parent} is a file, so it cannot hold {path}. Choose another path.")


def _pattern_in(path: Path) -> str:
    """The first name in `path` that does not match itself as a glob. `*` and `?` do."""
    return next((x for x in path.as_posix().split("/") if re.search(r"\[.+\]|\\", x)), "")
