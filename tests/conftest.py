import gc
import os
import signal
import sys
import tempfile

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
CACHE = tempfile.TemporaryDirectory()  # Nothing is written to the home folder.
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = CACHE.name

import tfwm  # noqa: E402, F401  Before TensorFlow, as in a user's program.


@pytest.fixture(scope="module", autouse=True)
def quicker_tracing(request):
    """The tests' graphs are tiny and short-lived, so building them is most of their time.

    Exports, and commands that run in a new process, still meet Grappler's rewrites.
    """
    if tensorflow := sys.modules.get("tensorflow"):
        skips = request.path.parent.name != "export"
        tensorflow.config.optimizer.set_experimental_options({"disable_meta_optimizer": skips})
    gc.set_threshold(50_000, 10, 10)
