"""Exports a SavedModel that needs only TensorFlow, and no XLA."""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tfwm.agents.assembly import Assembly
from tfwm.core.rows import Rows
from tfwm.export.destination import METADATA, drafting, require_free_folder
from tfwm.export.graph import Part, live, save_signatures, served
from tfwm.export.verification import verify

_XLA_DEMAND = "_XlaMustCompile"


def export_saved_model(assembly: Assembly, path: Path, task: int, part: Part) -> None:
    """Replaces an earlier export at `path` only once the new one has passed its check."""
    require_free_folder(path)
    graph = served(assembly, task, part, for_tensorflow=True)
    with drafting(path) as draft:
        save_signatures(graph, draft)
        _drop_xla_demands(draft)
        (draft / METADATA).parent.mkdir()
        (draft / METADATA).write_text(graph.description)

        loaded = tf.saved_model.load(draft)

        def serve(signature: str, inputs: Rows) -> Rows:
            outputs = loaded.signatures[signature](**inputs)
            return {name: value.numpy() for name, value in outputs.items()}

        verify(live(assembly, task, part), serve, rows=2)


def _drop_xla_demands(folder: Path) -> None:
    """A user's own part may ask for `jit_compile`, which a server without XLA cannot grant."""
    file = folder / "saved_model.pb"
    model = SavedModel.FromString(file.read_bytes())
    graph = model.meta_graphs[0].graph_def
    functions = graph.library.function
    parts = [*graph.node, *functions, *(node for f in functions for node in f.node_def)]
    demands = [part.attr for part in parts if _XLA_DEMAND in part.attr and part.attr[_XLA_DEMAND].b]
    for attributes in demands:
        del attributes[_XLA_DEMAND]
    if demands:
        file.write_bytes(model.SerializeToString())
        (folder / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and now of another graph.
