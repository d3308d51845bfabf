"""Opens HDF5 files, which can name other files to read in their place, without letting them."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from tfwm.core.errors import UsageError
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.fields import reading


@contextlib.contextmanager
def open_self_contained(path: Path) -> Iterator[h5py.File]:
    with _open(path) as file:
        with reading(path):
            _refuse_other_files(file, path)
        yield file


def is_hdf5(path: Path) -> bool:
    """Also true where the signature follows a block of the writer's own, as MATLAB's does."""
    return bool(h5py.is_hdf5(path))


def root_names(path: Path) -> list[str]:
    """The names at the top of a file. No link is followed to list them."""
    with _open(path) as file, reading(path):
        return list(file)


def require_filters(member: Any, what: str) -> None:
    """Refuses an array of numbers that needs a compression filter which is not installed."""
    if not isinstance(member, h5py.Dataset) or h5py.check_string_dtype(member.dtype):
        return
    layout = member.id.get_create_plist()
    for position in range(layout.get_nfilters()):
        code, _, _, name = layout.get_filter(position)
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")  # Importing it registers its filters.
        if h5py.h5z.filter_avail(code):
            continue
        chunks = map(member.id.get_chunk_info, range(member.id.get_num_chunks()))
        if any(not chunk.filter_mask >> position & 1 for chunk in chunks):  # A set bit skips it.
            raise UsageError(
                f"{what} is compressed with a codec that is not installed, the HDF5 filter "
                f"{code} ({name.decode(errors='replace').partition(';')[0] or 'unnamed'}). "
                "Run: pip install hdf5plugin. Or save the file again with gzip."
            )


def _open(path: Path) -> h5py.File:
    with reading(path):
        require_content(path)
        return h5py.File(path, "r")


def _refuse_other_files(file: h5py.File, path: Path) -> None:
    def refusal(name: bytes, what: str) -> UsageError:
        return UsageError(
            f"'{name.decode(errors='replace')}' in {path} {what}, so reading it could read any "
            "file on this machine. If you trust it, copy its arrays into one self-contained file."
        )

    links: dict[bytes, int] = {}
    file.id.links.visit(lambda name, link: links.update({name: link.type}), info=True)
    # A soft link stays inside the file once no link of another type is there to lead it out.
    for name, kind in links.items():
        if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            raise refusal(name, "is an external link")
    for name, kind in links.items():
        if kind != h5py.h5l.TYPE_HARD:
            continue
        if isinstance(member := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
            layout = member.get_create_plist()
            if layout.get_external_count():
                raise refusal(name, "has external storage")
            if layout.get_layout() == h5py.h5d.VIRTUAL and not _views_own_arrays(layout, file):
                raise refusal(name, "is a virtual dataset with external or virtual sources")


def _views_own_arrays(layout: Any, file: h5py.File) -> bool:
    """Whether a virtual dataset draws only on plain arrays in the same file."""
    return all(
        layout.get_virtual_filename(index) == "."
        and not file[layout.get_virtual_dsetname(index)].is_virtual
        for index in range(layout.get_virtual_count())
    )
