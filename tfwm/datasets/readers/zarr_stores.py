"""Zarr folders and zip files as collections of fields. It imports zarr, so import it late."""

import contextlib
import importlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numcodecs.registry
import zarr

from tfwm.core.errors import UsageError
from tfwm.datasets.diagnosis import HEAD_BYTES, refuse_stand_in, require_target
from tfwm.datasets.fields import reading
from tfwm.datasets.readers.containers import Container

METADATA = (".zarray", ".zgroup", "zarr.json")
TEXT_CODECS = {"vlen-utf8", "vlen-bytes"}
BLOSC_HEADER_BYTES = 16

log = logging.getLogger("tfwm")


@contextlib.contextmanager
def open_zarr(path: Path) -> Iterator[Container]:
    for folder in path.glob("data/*/"):
        if not any((folder / name).exists() or (folder / name).is_symlink() for name in METADATA):
            log.warning(
                "Leaving out 'data/%s' in %s, which has no .zarray or zarr.json to describe it. "
                "Copy the dataset again with its hidden files.",
                folder.name,
                path,
            )
    opener = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    with contextlib.closing(_CheckedStore(opener(path, read_only=True), path)) as store:
        try:
            # Consolidated metadata could name other paths, and codecs that are never checked.
            root = zarr.open_group(store, mode="r", use_consolidated=False)
        except zarr.errors.GroupNotFoundError as error:
            raise UsageError(
                f"{path} has no .zgroup or zarr.json at its top. Copy the dataset again with its "
                "hidden files; if it is zipped, zip the folder's contents rather than the folder."
            ) from error
        yield Container(path, root)


class _CheckedStore(zarr.storage.WrapperStore):
    """Looks at each file before zarr interprets it."""

    def __init__(self, store: Any, path: Path) -> None:
        super().__init__(store)
        self._path = path
        self._blosc_arrays: set[str] = set()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        require_target(file := self._path / key)  # Zarr would take a missing chunk for zeros.
        value = await super().get(key, prototype, byte_range)
        if value is None or byte_range or file.name == ".zattrs":
            return value
        refuse_stand_in(head := value[:HEAD_BYTES].to_bytes(), file)
        if file.name in METADATA:
            array = key.rpartition("/")[0]
            with reading(file):
                metadata, is_v2 = json.loads(value.to_bytes()), file.name != "zarr.json"
                codecs = _safe_codecs(metadata, is_v2, f"'{array}' in {self._path}")
            if codecs and codecs[-1].endswith("blosc"):
                self._blosc_arrays.add(array)
        # Blosc trusts the size in a chunk's header, so it decodes a truncated one into garbage.
        elif len(value) < max(int.from_bytes(head[12:16], "little"), BLOSC_HEADER_BYTES):
            for array in (name for name in self._blosc_arrays if key.startswith(f"{name}/")):
                raise UsageError(
                    f"'{array}' in {self._path} has a truncated chunk, {file}. Download it again."
                )
        return value


def _safe_codecs(metadata: dict[str, Any], is_v2: bool, what: str) -> list[str]:
    """An array's codecs, the outermost last, once they are known to be safe and installed."""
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
    if is_v2:
        if codec.startswith("imagecodecs_") and codec not in numcodecs.registry.codec_registry:
            with contextlib.suppress(ImportError):
                importlib.import_module("imagecodecs.numcodecs").register_codecs(verbose=False)
        return codec in numcodecs.registry.codec_registry or codec in numcodecs.registry.entries
    try:
        zarr.registry.get_codec_class(codec)
    except KeyError:
        return False
    return True
