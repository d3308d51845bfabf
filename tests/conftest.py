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


def pytest_addoption(parser):
    parser.addoption("--plain-tensorflow", action="store_true", help="see tests/quick_graphs.py")


def pytest_configure(config):
    if not config.getoption("--plain-tensorflow"):  # XLA still rewrites; only LLVM does less.
        os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a great many lasting objects, which the garbage collector need never visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def quicker_tracing(request):
    """Exports, and commands that run in a new process, still meet TensorFlow's rewrites."""
    if "tensorflow" in sys.modules and not request.config.getoption("--plain-tensorflow"):
        from tests import quick_graphs

        quick_graphs.skip_bookkeeping()
        quick_graphs.skip_rewrites(request.path.parent.name != "export")
