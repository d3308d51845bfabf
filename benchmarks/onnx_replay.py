"""Replays recorded steps through ONNX Runtime on one thread: onnx_replay.py MODEL STEPS.npz"""

import json
import os
import sys
import time

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, steps = onnxruntime.InferenceSession(sys.argv[1], options), dict(np.load(sys.argv[2]))
errors, seconds = [], []
for t, expected in enumerate(steps.pop("action")):
    inputs = {name: column[t : t + 1] for name, column in steps.items()}
    start = time.perf_counter()
    (action,) = session.run(["action"], inputs)
    seconds.append(time.perf_counter() - start)
    errors.append(float(np.abs(action[0] - expected).max()))
assert "tensorflow" not in sys.modules
figures = {"median_error": np.median(errors), "largest_error": max(errors)}
figures["steps_that_differ"] = sum(error > 1e-3 for error in errors)
print(json.dumps(figures | {"ms": 1000 * np.median(seconds)}))
