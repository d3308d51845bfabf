"""Exports a LiteRT file with built-in operators only, for one row at a time."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.core.errors import UsageError, import_extra
from tfwm.core.files import atomic_write
from tfwm.export.graph import float32_policy, hold_variables, metadata, serving_function, verify


def export_litert(assembly: Assembly, path: Path, task: int) -> None:
    """Writes the model at `path`, and its description beside it with `.json` added."""
    runtime = import_extra("ai_edge_litert.interpreter", "litert", "Checking a LiteRT export")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. A LiteRT export is a file, such as policy.tflite.")
    policy = float32_policy(assembly, task, jit=False)
    signatures = {
        "serving_default": serving_function(policy, previous_action=False, rows=1),
        "with_previous_action": serving_function(policy, previous_action=True, rows=1),
    }
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(hold_variables(*signatures.values()), scratch, signatures, options)
        try:
            content = tf.lite.TFLiteConverter.from_saved_model(scratch).convert()
        except Exception as error:  # The converter's own error type is not public.
            missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            if not missing:
                raise
            raise UsageError(
                f"This policy ({assembly.config.method}, {assembly.config.behavior}) needs "
                f"operators that LiteRT lacks: {', '.join(missing)}. Export a SavedModel, or "
                "for a planner, its actor with --behavior actor_critic."
            ) from None
    runner = runtime.Interpreter(model_content=content).get_signature_runner("serving_default")
    verify(policy, lambda inputs: runner(**inputs), rows=1)
    with atomic_write(path) as file:
        file.write(content)
    with atomic_write(path.with_name(f"{path.name}.json")) as file:
        file.write(json.dumps(metadata(assembly, task, policy), indent=2).encode())
