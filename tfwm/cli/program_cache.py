"""Keeps the programs that XLA compiles for a CPU, so that a second start is quicker.

XLA stops at a cached file that is damaged. So each process gives it a folder of its own, with links
to the files whose checksums hold, and adds the new ones to the shared folder when it ends.
"""

import atexit
import contextlib
import hashlib
import importlib.metadata
import os
import re
import shutil
import tempfile
import zlib
from pathlib import Path

from tfwm.core.errors import RunError
from tfwm.core.files import atomic_write

_KEPT_PROGRAMS = 100  # Each is a few MB.
_ROOM = 2**26  # Bytes that must be free, since XLA also stops if it cannot write.


def open_cache() -> Path:
    """The folder for XLA. Raises `OSError` if there can be none."""
    shared, own = _shared_folder(), Path(tempfile.mkdtemp(prefix="tfwm-programs-"))
    atexit.register(_publish, own, shared)
    if shutil.disk_usage(own).free < _ROOM:
        raise OSError(f"{own} is nearly full")
    for program in shared.glob("[!.]*"):
        checksum, _, name = program.name.partition("-")
        with contextlib.suppress(OSError):  # Another process may be tidying up too.
            if checksum == _checksum(program.read_bytes()):
                (own / name).symlink_to(program.absolute())
            else:
                program.unlink()
    return own


def _publish(own: Path, shared: Path) -> None:
    with contextlib.suppress(OSError, RunError):
        for program in own.glob("*.pb"):
            if not program.is_symlink():
                content = program.read_bytes()
                with atomic_write(shared / f"{_checksum(content)}-{program.name}") as file:
                    file.write(content)
        for program in sorted(shared.parent.glob("*/*"), key=os.path.getmtime)[:-_KEPT_PROGRAMS]:
            program.unlink()
    shutil.rmtree(own, ignore_errors=True)


def _shared_folder() -> Path:
    """XLA recognises a program by its graph alone, so each kind of CPU and compiler gets one."""
    cpu = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    compiler = importlib.metadata.version("tensorflow"), os.environ.get("XLA_FLAGS")
    kind = hashlib.sha256(repr((cpu, len(os.sched_getaffinity(0)), compiler)).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfwm", kind[:16])


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
