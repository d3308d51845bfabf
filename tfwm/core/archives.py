"""Reads .npz files so that damage anywhere in them is noticed."""

import io
import zipfile
from pathlib import Path

import numpy as np

from tfwm.core.rows import Rows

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
