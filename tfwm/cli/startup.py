"""Loads TensorFlow for a command, once its input has passed every check that does not need it."""

import importlib
import os
import sys


def load_tensorflow() -> None:
    """Hides the banners that it writes during import, which no log level turns off."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        importlib.import_module("tensorflow")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)
