"""Loads TensorFlow for a command, once its input has passed every check that does not need it."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator

_ECHO_AT_END = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"


def load_tensorflow() -> None:
    """Hides the banners that it writes during import, which no log level turns off."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The import makes a great many lasting objects, which each collection would visit again.
    gc.disable()
    try:
        with _stderr_only_on_failure():
            importlib.import_module("tensorflow")
        gc.freeze()
    finally:
        gc.enable()


@contextlib.contextmanager
def _stderr_only_on_failure() -> Iterator[None]:
    """Another process holds the text back, since a native error can end this one on the spot."""
    command = [sys.executable, "-I", "-S", "-c", _ECHO_AT_END]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as holder:
        assert holder.stdin
        sys.stderr.flush()
        stderr = os.dup(2)
        os.dup2(holder.stdin.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        holder.kill()
