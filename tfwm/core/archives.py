"""Reads .npz files so that damage anywhere in them is noticed, which `np.load` does not."""

import io
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from tfwm.core.rows import Rows

_END_RECORD, _MEMBER_COUNT = 22, slice(10, 12)  # Bytes, in a zip file without a comment.


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """A zip directory has no checksum, and a wrong length in it hides the members that follow."""
    archive = zipfile.ZipFile(file)
    file.seek(-_END_RECORD - len(archive.comment), io.SEEK_END)
    listed, promised = len(archive.infolist()), int.from_bytes(file.read()[_MEMBER_COUNT], "little")
    if listed < promised < 0xFFFF:
        raise zipfile.BadZipFile(f"it lists {listed} of its {promised} arrays")
    return archive


def read_archive(path: Path) -> Rows:
    """Every array that `np.savez` wrote. Damage raises a `ValueError` with the symptom alone."""
    with path.open("rb") as file:
        try:
            archive = open_zip(file)
            # Whole members, because a checksum is compared only at a member's last byte.
            return {
                member.filename.removesuffix(".npy"): np.lib.format.read_array(
                    io.BytesIO(archive.read(member)), allow_pickle=False
                )
                for member in archive.infolist()
            }
        except MemoryError:
            raise
        except Exception as error:  # A flipped bit can read as encryption, a codec or an offset.
            raise ValueError(str(error) or type(error).__name__) from error
