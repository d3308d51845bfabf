"""Run by the tests in a process of its own: replays recorded steps through SavedModels."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

errors = {}
for folder in map(Path, sys.argv[1:]):
    model, steps = tf.saved_model.load(folder / "model"), np.load(folder / "steps.npz")
    size = json.loads((folder / "model/assets.extra/tfwm.json").read_text())["state_size"]
    for rows in (1, 3):
        state, error = tf.zeros([rows, size]), 0.0
        for t in range(20):
            inputs = {k: steps[k][t, :rows] for k in steps if k.startswith(("obs", "is_first"))}
            outputs = model.signatures["serving_default"](state=state, **inputs)
            state, expected = outputs["state"], steps[f"action{rows}"][t]
            error = max(error, float(np.abs(outputs["action"] - expected).max()))
        errors[f"{folder.name} x{rows}"] = error
assert not {"tfwm", "tensorflow_probability"} & sys.modules.keys()
print(json.dumps(errors))
