import gc
import os
import sys
import tempfile

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
CACHE = tempfile.TemporaryDirectory()  # Nothing is written to the home folder.
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = CACHE.name

import tfwm  # noqa: E402, F401  Before TensorFlow, as in a user's program.


@pytest.fixture(scope="session", autouse=True)
def quicker_tracing():
    """The tests' graphs are tiny and short-lived, so building them is most of their time.

    Commands that run in a new process still use Grappler.
    """
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
