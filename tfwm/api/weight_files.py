"""Weights alone, in an HDF5 file as Keras's callbacks expect."""

from pathlib import Path

import h5py

from tfwm.core.errors import UsageError
from tfwm.core.files import FORMAT_VERSION, atomic_write, check_version
from tfwm.core.rows import Array


def write_weights(path: Path, weights: dict[str, Array]) -> None:
    with atomic_write(path) as target, h5py.File(target, "w") as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for name, value in weights.items():
            file[name.replace("/", ".")] = value  # Flat, since a name may also begin other names.


def read_weights(path: Path) -> dict[str, Array]:
    try:
        with h5py.File(path, "r") as file:
            check_version(int(file.attrs["format_version"]), path)
            return {name.replace(".", "/"): value[()] for name, value in file.items()}
    except (OSError, KeyError) as error:
        raise UsageError(f"{path} is not a file from save_weights ({error}).") from None
