"""Keeps the programs that XLA compiles for a CPU, so that a second start is quicker.

XLA stops at a cached file that is damaged, and at one that it cannot write. So it only sees a
folder in memory. That starts with the stored files whose checksums hold, and `publish` stores the
new ones if it can.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import tensorflow as tf

from tfwm.core.errors import RunError
from tfwm.core.files import atomic_write

_FLAGS = "TF_XLA_FLAGS"
_IN_MEMORY = "ram://tfwm-programs"
_KEPT_BYTES = 2**27


@contextlib.contextmanager
def caching_programs() -> Iterator[None]:
    """XLA uses the cache if TensorFlow runs its first operation inside, when it reads its flags.

    They are then taken back, since a child process would take them for the user's.
    """
    with contextlib.ExitStack() as stack:
        if _open():
            os.environ[_FLAGS] = (
                f"--tf_xla_persistent_cache_directory={_IN_MEMORY} "
                "--tf_xla_persistent_cache_device_types=CPU"
            )
            stack.callback(os.environ.pop, _FLAGS, None)
        yield


def publish() -> None:
    """Stores what has been compiled so far. A notebook's process may never end in good order."""
    if not (folder := _open()):
        return
    with contextlib.suppress(OSError, RunError):
        for path in tf.io.gfile.glob(f"{_IN_MEMORY}/*.pb"):
            with tf.io.gfile.GFile(path, "rb") as program:
                content = program.read()
            if not (target := folder / f"{zlib.crc32(content):08x}-{Path(path).name}").exists():
                with atomic_write(target) as file:
                    file.write(content)
        total = 0
        for stored in sorted(folder.parent.glob("*/*"), key=os.path.getmtime, reverse=True):
            if (total := total + stored.stat().st_size) > _KEPT_BYTES:
                stored.unlink()


@functools.cache
def _open() -> Path | None:
    """Reads the stored programs and returns their folder, or None if the user gives XLA flags."""
    if _FLAGS in os.environ:
        return None
    folder = platformdirs.user_cache_path("tfwm", appauthor=False) / _machine()
    tf.io.gfile.makedirs(_IN_MEMORY)
    with contextlib.suppress(OSError):  # Another process may be tidying up.
        for stored in folder.glob("[!.]*"):
            content, (checksum, _, name) = stored.read_bytes(), stored.name.partition("-")
            if checksum == f"{zlib.crc32(content):08x}":
                with tf.io.gfile.GFile(f"{_IN_MEMORY}/{name}", "wb") as program:
                    program.write(content)
            else:
                stored.unlink()
    atexit.register(publish)
    return folder


def _machine() -> str:
    """XLA recognises a program by its graph alone, so each kind of CPU and compiler gets a name."""
    cpu: object = platform.uname()  # Where the CPU's features are not listed, each host is a kind.
    with contextlib.suppress(OSError):
        flags = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.M)
        cpu = flags[:1], len(os.sched_getaffinity(0))
    kind = cpu, tf.__version__, os.environ.get("XLA_FLAGS")
    return hashlib.sha256(repr(kind).encode()).hexdigest()[:16]
