"""Weights alone, in an HDF5 file as Keras's callbacks expect."""

import zlib
from pathlib import Path

import h5py
import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.files import FORMAT_VERSION, atomic_write, check_version
from tfwm.core.rows import Array
from tfwm.data.diagnosis import refuse_other_format
from tfwm.data.fields import reading
from tfwm.data.hdf5 import open_self_contained


def write_weights(path: Path, weights: dict[str, Array]) -> None:
    # Flat, since a name may also begin other names.
    arrays = {name.replace("/", "."): np.asarray(value) for name, value in weights.items()}
    # From version 1.10, HDF5 keeps checksums of its own structures, though not of the values.
    with atomic_write(path) as target, h5py.File(target, "w", libver=("v110", "v110")) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["checksum"] = _checksum(arrays)
        file.update(arrays)


def read_weights(path: Path) -> tuple[dict[str, Array], int]:
    """With the file's format version."""
    foreign = "a file from save_weights"
    if not path.is_symlink() and not path.is_file():
        raise UsageError(f"{path} is not {foreign}: there is no such file.")
    with reading(path):
        refuse_other_format(path, b"\x89HDF", foreign)
    with open_self_contained(path) as file, reading(path):
        if "format_version" not in file.attrs:
            raise UsageError(f"{path} is not {foreign}: it has no format_version.")
        check_version(version := int(file.attrs["format_version"]), path)
        arrays = {name: file[name][()] for name in file}
        # Earlier releases wrote no checksum.
        if "checksum" in file.attrs and file.attrs["checksum"] != _checksum(arrays):
            raise UsageError(
                f"{path} is damaged: its weights do not match their checksum. Copy or save it "
                "again. If you edited them on purpose, delete the file's 'checksum' attribute."
            )
    return {name.replace(".", "/"): value for name, value in arrays.items()}, version


def _checksum(arrays: dict[str, Array]) -> int:
    checksum = 0
    for name, value in sorted(arrays.items()):
        checksum = zlib.crc32(value.tobytes(), zlib.crc32(name.encode(), checksum))
    return checksum
