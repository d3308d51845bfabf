import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
CACHE = tempfile.TemporaryDirectory()  # Compiled programs stay out of the home folder.
os.environ["XDG_CACHE_HOME"] = CACHE.name

import tfwm  # noqa: E402, F401  Before TensorFlow, as in a user's program.
