"""Exports a SavedModel that needs only TensorFlow."""

import json
import tempfile
from pathlib import Path

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.core.errors import UsageError
from tfwm.core.files import writing
from tfwm.core.rows import Rows
from tfwm.export.graph import float32_policy, hold_variables, metadata, serving_function, verify

METADATA = "assets.extra/tfwm.json"


def export_saved_model(assembly: Assembly, path: Path, task: int) -> None:
    """Replaces an earlier export at `path` only once the new one has passed its check."""
    if path.exists() and not (path / METADATA).exists() and (path.is_file() or any(path.iterdir())):
        raise UsageError(f"{path} exists and is not a tfwm export. Choose a new or empty folder.")
    policy = float32_policy(assembly, task, jit=assembly.execution.jit)
    signatures = {
        "serving_default": serving_function(policy, previous_action=False),
        "with_previous_action": serving_function(policy, previous_action=True),
    }
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as scratch:
            draft = Path(scratch, "new")
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(hold_variables(*signatures.values()), draft, signatures, options)
            (draft / METADATA).parent.mkdir()
            (draft / METADATA).write_text(json.dumps(metadata(assembly, task, policy), indent=2))

            loaded = tf.saved_model.load(draft)

            def serve(inputs: Rows) -> Rows:
                outputs = loaded.signatures["serving_default"](**inputs)
                return {name: value.numpy() for name, value in outputs.items()}

            verify(policy, serve, rows=2)
            if path.exists():
                path.rename(Path(scratch, "old"))
            draft.rename(path)
