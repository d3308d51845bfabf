import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
CACHE = tempfile.TemporaryDirectory()  # Nothing is written to the home folder.
os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = CACHE.name

import tfwm  # noqa: E402, F401  Before TensorFlow, as in a user's program.
