"""What `features.json` says of each step, and how a record's values become those arrays."""

import dataclasses
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.fields import Field, reading
from tfwm.datasets.frames import LazyFrames
from tfwm.datasets.readers.image_files import decode_image
from tfwm.datasets.readers.rlds.records import Record

NUMERIC = ("bool", "int", "uint", "float")


@dataclasses.dataclass(frozen=True)
class Feature:
    """One array of a step. `encoding` is `image`, or a tensor's: `none`, `bytes` or `zlib`."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    encoding: str
    description: str = ""

    @property
    def key(self) -> str:
        return "/".join(("steps", *self.path))

    @property
    def is_numeric(self) -> bool:
        """Whether it is numbers of one shape. An image's own bytes give its shape."""
        is_fixed = self.encoding == "image" or all(size > 0 for size in self.shape)
        return is_fixed and self.dtype.startswith(NUMERIC)

    def field(self, record: Record, example: dict[str, Any]) -> Field:
        if not len(values := example.get(self.key, ())):
            raise UsageError(f"The {record} has no '{self.key}', which features.json declares.")
        with reading(what := f"'{self.key}' in {record}"):
            is_image = self.encoding == "image"
            array = self._frames(record, values, what) if is_image else self._tensor(values)
        return Field(record, self.key, array)

    def _tensor(self, values: Any) -> Array:
        if self.encoding == "none":
            flat = np.array(values).astype(self.dtype)
        else:
            parts = map(zlib.decompress, values) if self.encoding == "zlib" else values
            flat = np.frombuffer(b"".join(parts), self.dtype)
        return flat.reshape(len(flat) // math.prod(self.shape), *self.shape)

    def _frames(self, record: Record, values: Any, what: str) -> LazyFrames:
        def image(encoded: bytes) -> Array:
            pixels = np.atleast_3d(decode_image(encoded, what))
            # Floats are stored as their four bytes, in a PNG's four channels.
            return pixels.view("<f4") if self.dtype == "float32" else pixels

        def decode(numbers: Array, _: int | None) -> Iterator[Array]:
            encoded = record.read()[self.key]
            return (image(encoded[number]) for number in numbers.tolist())

        first = image(values[0])
        return LazyFrames(what, (len(values), *first.shape), first.dtype, decode)


def read_features(folder: Path) -> list[Feature]:
    with reading(path := folder / "features.json"):
        require_content(path)
        top = json.loads(path.read_bytes())
        steps = top.get("featuresDict", {}).get("features", {}).get("steps", {})
        if "sequence" not in steps:
            raise UsageError(
                f"{path} declares no sequence 'steps', so {folder} is not RLDS as today's "
                "TensorFlow Datasets writes it. Export it again with that."
            )
        return sorted(_walk(steps["sequence"]["feature"], ()), key=lambda feature: feature.path)


def _walk(node: dict[str, Any], path: tuple[str, ...]) -> Iterator[Feature]:
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _walk(child, (*path, name))
    elif declared := node.get("tensor") or node.get("image"):
        shape = tuple(map(int, declared.get("shape", {}).get("dimensions", ())))
        encoding = "image" if "image" in node else declared.get("encoding", "none").lower()
        yield Feature(path, shape, declared["dtype"], encoding, node.get("description", ""))
    else:
        yield Feature(path, (), "int64" if "classLabel" in node else "other", "none")
