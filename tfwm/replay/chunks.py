"""The stored episode format: consecutive steps of a replay in one compressed .npz file.

`steps-START-STOP.npz` holds every column as [STOP - START, streams, ...], with `format_version`
and `spaces` (JSON text) beside them.
"""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np

from tfwm.core.archives import read_archive
from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write
from tfwm.core.migrations import FORMAT_VERSION, upgrade_spaces
from tfwm.core.rows import Rows
from tfwm.core.spaces import Spaces

NAME = re.compile(r"steps-(\d+)-(\d+)\.npz")


class DamagedChunkError(UsageError):
    """A chunk cannot be read, or does not hold what it says."""


@dataclasses.dataclass(frozen=True, order=True)
class Chunk:
    """The file with a replay's steps from `start` to before `stop`."""

    directory: Path
    start: int
    stop: int

    @property
    def path(self) -> Path:
        return self.directory / f"steps-{self.start:012d}-{self.stop:012d}.npz"

    def write(self, spaces: Spaces, rows: Rows) -> None:
        header = {
            "format_version": np.array(FORMAT_VERSION),
            "spaces": np.array(json.dumps(spaces.to_json())),
        }
        with atomic_write(self.path) as file:
            np.savez_compressed(file, allow_pickle=False, **header, **rows)

    def read(self) -> tuple[Spaces, Rows]:
        """The spaces, and their columns as [T, streams, ...]."""
        try:
            stored = read_archive(self.path)
            described, version = json.loads(str(stored["spaces"])), int(stored["format_version"])
            spaces = Spaces.from_json(upgrade_spaces(described, version, self.path))
            rows = {key: stored[key] for key in spaces.recorded_columns}
        except UsageError:
            raise
        except (OSError, KeyError, ValueError) as error:
            raise DamagedChunkError(f"{self.path} is damaged ({error}).") from error
        leading = (self.stop - self.start, *rows["is_first"].shape[1:2])
        for key, (shape, _) in spaces.columns.items():
            if rows[key].shape != leading + shape:
                raise DamagedChunkError(
                    f"{self.path} is damaged ('{key}' has shape {list(rows[key].shape)}, "
                    f"not {list(leading + shape)})."
                )
        return spaces, rows


def list_chunks(directory: Path) -> list[Chunk]:
    """The chunks directly in a folder, oldest first."""
    names = (NAME.fullmatch(path.name) for path in directory.glob("steps-*.npz"))
    return sorted(Chunk(directory, int(name[1]), int(name[2])) for name in names if name)
