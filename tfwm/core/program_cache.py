"""Keeps the programs that XLA compiles for a CPU, so that a second start is quicker.

XLA stops at a cached file that is damaged. So each process gives it a folder of its own, with links
to the files whose checksums hold, and adds the new ones to the shared folder when it ends.
"""

import atexit
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from tfwm.core.errors import RunError
from tfwm.core.files import atomic_write

_FLAGS = "TF_XLA_FLAGS"
_KEPT_FILES = 200  # Each is up to a few MB.
_ROOM = 2**26  # Bytes that must be free, since XLA also stops if it cannot write.


@contextlib.contextmanager
def caching_programs() -> Iterator[None]:
    """XLA uses the cache if TensorFlow runs its first operation inside, when it reads its flags.

    They are then taken back, since a child process must not inherit this one's folder.
    """
    if not (folders := _folders()):
        yield
        return
    os.environ[_FLAGS] = (
        f'--tf_xla_persistent_cache_directory="{folders[0]}" '
        "--tf_xla_persistent_cache_device_types=CPU"
    )
    try:
        yield
    finally:
        os.environ.pop(_FLAGS, None)


def graph_folder() -> Path | None:
    """For traced graphs, which are kept beside the programs and deleted with them."""
    return folders[1].parent / "graphs" if (folders := _folders()) else None


def publish() -> None:
    """Shares what has been compiled so far. A notebook's process may never end in good order."""
    if folders := _folders():
        _publish(*folders)


@functools.cache
def _folders() -> tuple[Path, Path] | None:
    """This process's own and the shared one. Without them, a start is only slower."""
    with contextlib.suppress(OSError, RuntimeError, importlib.metadata.PackageNotFoundError):
        return None if _FLAGS in os.environ else _open()
    return None


def _open() -> tuple[Path, Path]:
    shared, own = _shared_folder(), Path(tempfile.mkdtemp(prefix="tfwm-programs-"))
    atexit.register(_close, own, shared, os.getpid())
    if shutil.disk_usage(own).free < _ROOM:
        raise OSError(f"{own} is nearly full")
    for program in shared.glob("[!.]*"):
        checksum, _, name = program.name.partition("-")
        with contextlib.suppress(OSError):  # Another process may be tidying up too.
            if checksum == _checksum(program.read_bytes()):
                (own / name).symlink_to(program.absolute())
            else:
                program.unlink()
    return own, shared


def _publish(own: Path, shared: Path) -> None:
    with contextlib.suppress(OSError, RunError):
        for program in own.glob("*.pb"):
            if not program.is_symlink():
                content = program.read_bytes()
                if not (target := shared / f"{_checksum(content)}-{program.name}").exists():
                    with atomic_write(target) as file:
                        file.write(content)
        for program in sorted(shared.parent.glob("*/*"), key=os.path.getmtime)[:-_KEPT_FILES]:
            program.unlink()


def _close(own: Path, shared: Path, owner: int) -> None:
    if os.getpid() == owner:  # And not a fork of it.
        _publish(own, shared)
        shutil.rmtree(own, ignore_errors=True)


def _shared_folder() -> Path:
    """XLA recognises a program by its graph alone, so each kind of CPU and compiler gets one."""
    cpu = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    compiler = importlib.metadata.version("tensorflow"), os.environ.get("XLA_FLAGS")
    kind = hashlib.sha256(repr((cpu, len(os.sched_getaffinity(0)), compiler)).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfwm", kind[:16])


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
