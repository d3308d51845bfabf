"""Loads TensorFlow for a command, once its input has passed every check that does not need it."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import os
import re
import sys
import tempfile
from pathlib import Path

_KEPT_PROGRAMS = 100  # Each is a few MB.
_ROOM = 2**26  # Bytes that must be free.


def load_tensorflow() -> None:
    """Hides the banners that it writes during import, which no log level turns off."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "TF_XLA_FLAGS" not in os.environ and "tensorflow" not in sys.modules:
        with contextlib.suppress(OSError):  # Without the cache, a start is only slower.
            os.environ["TF_XLA_FLAGS"] = (
                f'--tf_xla_persistent_cache_directory="{_program_cache()}" '
                "--tf_xla_persistent_cache_device_types=CPU"
            )
    sys.stderr.flush()
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        importlib.import_module("tensorflow")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)


def _program_cache() -> Path:
    """A writable folder for XLA's compiled programs, with the oldest ones removed.

    XLA recognises a program by its graph alone, so each kind of CPU and compiler gets a folder.
    """
    cpu = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    compiler = importlib.metadata.version("tensorflow"), os.environ.get("XLA_FLAGS")
    kind = hashlib.sha256(repr((cpu, len(os.sched_getaffinity(0)), compiler)).encode()).hexdigest()
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfwm")
    (root / kind[:16]).mkdir(parents=True, exist_ok=True)
    for program in sorted(root.glob("*/*"), key=os.path.getmtime)[:-_KEPT_PROGRAMS]:
        program.unlink()
    with tempfile.TemporaryFile(dir=root / kind[:16]) as probe:  # XLA fails if it cannot write.
        os.posix_fallocate(probe.fileno(), 0, _ROOM)
    return root / kind[:16]
