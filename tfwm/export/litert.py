"""Exports a LiteRT file with built-in operators only, for one row at a time."""

import contextlib
import io
import re
from pathlib import Path

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.core.errors import UsageError, import_extra
from tfwm.export.destination import require_free_files, scratch_folder, write_together
from tfwm.export.graph import Part, live, save_signatures, served
from tfwm.export.lowering import lowering
from tfwm.export.verification import verify


def export_litert(assembly: Assembly, path: Path, task: int, part: Part) -> None:
    """Writes the model at `path`, and its description beside it with `.json` added."""
    runtime = import_extra("ai_edge_litert.interpreter", "litert", "Checking a LiteRT export")
    description = require_free_files([path], (b"TFL3", b"previous_action", b"is_first"))
    graph = served(assembly, task, part)
    with scratch_folder() as scratch, contextlib.redirect_stdout(io.StringIO()):
        with lowering("Erf", "Erfc", "Erfinv"):
            save_signatures(graph, scratch, rows=1)
        try:
            content = tf.lite.TFLiteConverter.from_saved_model(str(scratch)).convert()
        except Exception as error:  # The converter's own error type is not public.
            missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
            if not missing:
                raise
            raise UsageError(
                f"This {part} ({assembly.config.method}, {assembly.config.behavior}) needs "
                f"operators that LiteRT lacks: {', '.join(missing)}. Export a SavedModel, or "
                "write your own parts and functions without them."
            ) from None
    runner = runtime.Interpreter(model_content=content).get_signature_runner
    verify(live(assembly, task, part), lambda name, x: runner(name)(**x), rows=1)
    write_together({path: content, description: graph.description.encode()})
