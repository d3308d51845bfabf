"""Zarr folders and zip files as collections of fields, checked before zarr decodes anything."""

import contextlib
import importlib
import json
import logging
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tfwm.core.errors import UsageError, import_extra
from tfwm.data.diagnosis import HEAD_BYTES, refuse_stand_in, require_target
from tfwm.data.fields import reading
from tfwm.data.readers.containers import Container

METADATA = (".zarray", ".zgroup", ".zattrs", "zarr.json")
TEXT_CODECS = {"vlen-utf8", "vlen-bytes"}
BLOSC_HEADER_BYTES = 16

log = logging.getLogger("tfwm")


@contextlib.contextmanager
def open_zarr(path: Path, wanted: tuple[str, ...]) -> Iterator[Container]:
    """Only the groups and arrays named in `wanted` are checked, so read no others."""
    zarr = import_extra("zarr", "datasets", f"Reading {path}")
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            files, opener = _folder_files(path), zarr.storage.LocalStore
        else:
            files = _zip_files(stack.enter_context(zipfile.ZipFile(path)))
            opener = zarr.storage.ZipStore
        _check(path, files, wanted)
        store = stack.enter_context(contextlib.closing(opener(path, read_only=True)))
        # Consolidated metadata could name other paths and codecs than the files just checked.
        yield Container(path, zarr.open_group(store, mode="r", use_consolidated=False))


def _folder_files(folder: Path) -> dict[str, tuple[Any, int]]:
    """Each file, by its name in the store, with its size."""
    files = {}
    for parent, _, names in os.walk(folder, followlinks=True):
        for file in (Path(parent, name) for name in names):
            size = file.stat().st_size if file.exists() else 0
            files[file.relative_to(folder).as_posix()] = (file, size)
    return files


def _zip_files(archive: zipfile.ZipFile) -> dict[str, tuple[Any, int]]:
    members = (member for member in archive.infolist() if not member.is_dir())
    return {m.filename: (zipfile.Path(archive, m.filename), m.file_size) for m in members}


def _check(path: Path, files: dict[str, tuple[Any, int]], wanted: tuple[str, ...]) -> None:
    if not {".zgroup", "zarr.json"} & files.keys():
        raise UsageError(
            f"{path} has no .zgroup or zarr.json at its top. Copy the dataset again with its "
            "hidden files; if it is zipped, zip the folder's contents rather than the folder."
        )
    heads = {}
    for name, (file, _) in files.items():
        if name in METADATA or f"{name}/".startswith(tuple(f"{part}/" for part in wanted)):
            require_target(path / name)
            with reading(path / name), file.open("rb") as stream:
                head = stream.read(HEAD_BYTES)
            if not name.endswith(".zattrs") or not head.startswith(b"{"):  # It is free-form.
                refuse_stand_in(head, path / name)
            heads[PurePosixPath(name)] = head[:BLOSC_HEADER_BYTES]

    codecs = {}
    for place in heads:
        if place.name in (".zarray", "zarr.json"):
            with reading(path / place):
                metadata = json.loads(files[str(place)][0].read_bytes())
                if "shape" in metadata:
                    codecs[place.parent] = _checked_codecs(metadata, f"'{place.parent}' in {path}")

    orphans = set()
    for place, header in heads.items():
        if not place.name[0].isdigit():
            continue
        if (array := next((up for up in place.parents if up in codecs), None)) is None:
            orphans.add(str(place.parent))
        # Blosc trusts the size in a chunk's header, so it decodes a truncated one into garbage.
        elif codecs[array] and codecs[array][-1].endswith("blosc"):
            promised = max(int.from_bytes(header[12:], "little"), BLOSC_HEADER_BYTES)
            if files[str(place)][1] < promised:
                raise UsageError(
                    f"'{array}' in {path} has a truncated chunk, {path / place}. Download it again."
                )
    if orphans:
        log.warning(
            "Leaving out '%s' in %s, which has chunks but no .zarray or zarr.json to describe "
            "them. Copy the dataset again with its hidden files.",
            min(orphans),
            path,
        )


def _checked_codecs(metadata: dict[str, Any], what: str) -> list[str]:
    """An array's codecs, the outermost last, once they are known to be safe and installed."""
    is_v2 = "codecs" not in metadata
    declared = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
    names = list(_codec_names(declared, "id" if is_v2 else "name"))
    holds_objects = metadata.get("dtype") == "|O" and TEXT_CODECS.isdisjoint(names)
    if holds_objects or any("pickle" in name.lower() for name in names):
        raise UsageError(
            f"{what} holds Python objects (its codecs are {', '.join(names)}), which are unsafe "
            "to load. Remove that array, or save it as plain numbers."
        )
    for name in names:
        if not _is_installed(name, is_v2):
            package = "imagecodecs" if "imagecodecs" in name else "the package that provides it"
            raise UsageError(
                f"{what} is compressed with the codec '{name}', which is not installed. "
                f"Install {package}, or save the array again with zstd."
            )
    return names


def _codec_names(declared: Any, key: str) -> Iterator[str]:
    if isinstance(declared, list):
        for part in declared:
            yield from _codec_names(part, key)
    elif isinstance(declared, dict):
        settings = declared.get("configuration") or {}  # A shard has codecs of its own.
        yield from _codec_names([settings.get("codecs"), settings.get("index_codecs")], key)
        yield declared[key]


def _is_installed(codec: str, is_v2: bool) -> bool:
    import numcodecs.registry as v2
    import zarr.registry as v3

    if is_v2 and codec.startswith("imagecodecs_") and codec not in v2.codec_registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("imagecodecs.numcodecs").register_codecs(verbose=False)
    if is_v2:
        return codec in v2.codec_registry or codec in v2.entries
    try:
        v3.get_codec_class(codec)
    except KeyError:
        return False
    return True
