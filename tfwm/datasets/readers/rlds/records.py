"""TFRecord files of `tf.train.Example`, read without TensorFlow."""

import dataclasses
import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfwm.core.errors import UsageError, import_extra
from tfwm.datasets.diagnosis import require_content
from tfwm.datasets.fields import reading

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")  # Length and its checksum; the data's.
# The messages of example.proto and feature.proto, by the fields that they have on the wire.
MESSAGES = """
name: "tfwm/example.proto" package: "tfwm"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: "Bytes" }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: "Floats" }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: "Integers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type: TYPE_MESSAGE type_name: "Feature" } }
message_type { name: "Features"
  field { name: "entries" number: 1 label: 3 type: TYPE_MESSAGE type_name: "Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: "Features" } }
"""


@dataclasses.dataclass(frozen=True)
class Record:
    """Where one example's bytes are."""

    path: Path
    index: int
    start: int
    size: int

    def __str__(self) -> str:
        return f"record {self.index} of {self.path}"

    def read(self) -> dict[str, Any]:
        """Each feature's sequence of bytes, floats or integers."""
        with reading(self), self.path.open("rb") as file:
            file.seek(self.start)
            content = file.read(self.size)
            _verify(content, FOOTER.unpack(file.read(FOOTER.size))[0], self)
            entries = _example_class().FromString(content).features.entries
        return {
            entry.key: x.bytes.value or x.floats.value or x.integers.value
            for entry in entries
            for x in [entry.feature]
        }


def list_records(path: Path) -> Iterator[Record]:
    with reading(path):
        require_content(path)
        end, start, index = path.stat().st_size, 0, 0
        with path.open("rb") as file:
            while start < end:
                file.seek(start)
                header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
                size, checksum = HEADER.unpack(header)
                record = Record(path.absolute(), index, start + HEADER.size, size)
                start, index = record.start + size + FOOTER.size, index + 1
                _verify(header[:8], checksum if start <= end else None, record)
                yield record


def _verify(content: bytes, checksum: int | None, record: Record) -> None:
    crc = import_extra("google_crc32c", "datasets", f"Reading {record.path}").value(content)
    if checksum != ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF:
        raise UsageError(f"The {record} is truncated or damaged. Download or export it again.")


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(MESSAGES, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tfwm.Example"))
