import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tfwm  # noqa: F401  Before TensorFlow, as in a user's program.
