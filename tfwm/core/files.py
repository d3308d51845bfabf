"""Atomic writes, reads that notice damage, and the version that everything stored carries."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import Rows

FORMAT_VERSION = 2


def check_version(version: int, path: Path) -> None:
    """Refuses a file that a later tfwm wrote."""
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this tfwm reads up to version "
            f"{FORMAT_VERSION}. Upgrade tfwm to open it."
        )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failure to write `path`, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. Earlier files are intact; "
            "free some space or fix the permissions, then run the same command again."
        ) from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


_END_RECORD, _MEMBER_COUNT = 22, slice(10, 12)  # Bytes, in a zip file without a comment.


class DamagedArchiveError(ValueError):
    """The message is the symptom alone, for the caller to say which file it is."""


def read_archive(path: Path) -> Rows:
    """Every array that `np.savez` wrote. A file that cannot be opened raises `OSError`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Whole members, because a checksum is compared only at a member's last byte.
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        io.BytesIO(archive.read(name)), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
            file.seek(-_END_RECORD, io.SEEK_END)
            promised = int.from_bytes(file.read()[_MEMBER_COUNT], "little")
        except MemoryError:
            raise
        except Exception as error:  # A flipped bit can read as encryption, a codec or an offset.
            raise DamagedArchiveError(str(error) or type(error).__name__) from error
    # The zip directory has no checksum, and a wrong length in it hides the members that follow.
    if promised != min(len(arrays), 0xFFFF):
        raise DamagedArchiveError(f"it lists {len(arrays)} of its {promised} arrays")
    return arrays
