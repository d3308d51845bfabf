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
from tfwm.export.check import verify
from tfwm.export.destination import require_free_file
from tfwm.export.graph import float32_policy, metadata, save_signatures


def export_litert(assembly: Assembly, path: Path, task: int) -> None:
    """Writes the model at `path`, and its description beside it with `.json` added."""
    runtime = import_extra("ai_edge_litert.interpreter", "litert", "Checking a LiteRT export")
    description = require_free_file(path)
    policy = float32_policy(assembly, task)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        save_signatures(policy, Path(scratch), rows=1)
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
    runner = runtime.Interpreter(model_content=content).get_signature_runner
    verify(assembly.policy("evaluate", task), lambda name, inputs: runner(name)(**inputs), rows=1)
    with atomic_write(path) as model, atomic_write(description) as text:
        model.write(content)
        model.flush()  # A full disk then shows before either file is replaced.
        text.write(json.dumps(metadata(assembly, task, policy), indent=2).encode())
