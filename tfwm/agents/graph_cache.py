"""Keeps traced graphs on disk, so that a second start with the same settings traces nothing.

TensorFlow's public loaders rebuild every operation in Python, which costs about as much as tracing.
So a graph's functions go straight to the runtime, through three private methods of its context.
"""

import contextlib
import functools
import hashlib
import json
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.python.eager import context

from tfwm.core.archives import read_archive
from tfwm.core.config.keys import to_settings
from tfwm.core.config.schema import Config
from tfwm.core.errors import RunError
from tfwm.core.files import atomic_write
from tfwm.core.imports import named_code
from tfwm.core.program_cache import graph_folder
from tfwm.core.rows import Rows
from tfwm.core.tasks import Task
from tfwm.nn.scope import Scope

OUTSIDE_GRAPHS = (
    *("task", "task_args", "reward", "dataset", "dataset_args", "init_from", "logdir"),
    *("steps", "prefill", "pretrain", "train_at", "control_hz", "overlap", "envs"),
    *("replay_capacity", "dataset_share", "holdout", "top_up", "strategy"),
    *("eval_every", "eval_eps", "save_every", "video", "callbacks", "callback_args"),
)
"""The config keys that no graph depends on. Any other makes another entry."""

_TRACED = ("contracts", "ops", "nn", "models", "behaviors", "offline", "agents")
_PACKAGE = Path(__file__).parents[1]
# Read now: in a long session, the files may come to differ from the code that runs.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py"))))).hexdigest()


class StoredGraph:
    """Stands in for a concrete function that returns one tensor, or a flat tuple of them.

    Attributes:
        notes: What tracing found out, as JSON.
    """

    def __init__(self, entry: Rows, scope: Scope) -> None:
        header = json.loads(str(entry["header"]))
        self.notes, self._name, self._outputs = header["notes"], header["name"], header["outputs"]
        self.captured_inputs = [
            scope.registry[name].handle if name else tf.constant(entry[f"constant/{index}"])
            for index, name in enumerate(header["captures"])
        ]
        for function in FunctionDefLibrary.FromString(entry["library"].tobytes()).function:
            if not context.context().has_function(function.signature.name):
                context.context().add_function_def(function)

    def set_external_captures(self, captures: list[tf.Tensor]) -> None:
        self.captured_inputs = captures

    def _call_flat(self, inputs: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
        name, count = self._name.encode(), self._outputs
        outputs = context.context().call_function(name, [*inputs, *captures], count)
        return outputs[0] if count == 1 else outputs


class GraphCache:
    """The stored graphs of one agent."""

    def __init__(self, folder: Path, config: Config, tasks: Sequence[Task], scope: Scope) -> None:
        self._folder, self._scope = folder, scope
        settings = {k: v for k, v in to_settings(config).items() if k not in OUTSIDE_GRAPHS}
        libraries = [sys.modules[x].__version__ for x in ("tensorflow", "numpy")]
        libraries += [getattr(sys.modules.get("tensorflow_probability"), "__version__", "")]
        machine = [tf.config.list_logical_devices(), scope.execution]
        spaces = [task.spaces.to_json() for task in tasks]
        self._identity = repr([_SOURCE, libraries, machine, settings, spaces])

    @classmethod
    def open(cls, config: Config, tasks: Sequence[Task], scope: Scope) -> "GraphCache | None":
        """None without XLA, with replicas, or with a user's code, whose changes we cannot see."""
        folder, execution = graph_folder(), scope.execution
        has_own_code = scope.parts or {key for key, _ in named_code(config)} - {*OUTSIDE_GRAPHS}
        if not (folder and execution.jit) or execution.strategy or has_own_code:
            return None
        return cls(folder, config, tasks, scope)

    def get(self, label: Any, trace: Callable[[], Any], notes: Callable[[], Any] = list) -> Any:
        """The concrete function that `trace` gives, or a `StoredGraph` of it.

        Args:
            label: Its `repr` tells this graph from the agent's others.
            notes: Called after `trace`, for what must be known without tracing.
        """
        key = hashlib.sha256(f"{self._identity}{label!r}".encode()).hexdigest()
        path = self._folder / f"{key[:32]}.npz"
        with contextlib.suppress(OSError, ValueError, KeyError):
            entry, now = read_archive(path), _loaded_code()
            then = json.loads(str(entry["code"]))
            if all(then[name] == now[name] for name in then.keys() & now.keys()):
                with contextlib.suppress(OSError):
                    path.touch()  # The oldest are deleted.
                return StoredGraph(entry, self._scope)
        traced = trace()
        if not (entry := self._describe(traced, notes())):
            return traced
        with contextlib.suppress(RunError), atomic_write(path) as file:
            np.savez(file, allow_pickle=False, code=json.dumps(_loaded_code()), **entry)
        # XLA knows a program by its function's name too, so the first start uses the same one.
        return StoredGraph(entry, self._scope)

    def wrap(self, label: Any, function: Any) -> Any:
        """A `tf.function` with an input signature, of which only the concrete form is called."""
        get = functools.partial(self.get, label, function.get_concrete_function)
        return types.SimpleNamespace(get_concrete_function=functools.cache(get))

    def _describe(self, traced: Any, notes: Any) -> Rows:
        """Empty if it has captured something that cannot be stored."""
        names = {id(variable.handle): name for name, variable in self._scope.registry.items()}
        captures, constants = [names.get(id(x)) for x in traced.captured_inputs], {}
        for index, (name, tensor) in enumerate(zip(captures, traced.captured_inputs, strict=True)):
            if not name and tensor.dtype not in (tf.float32, tf.int32, tf.int64, tf.bool):
                return {}
            if not name:
                constants[f"constant/{index}"] = np.asarray(tensor)
        library = traced.graph.as_graph_def().library
        library.function.append(traced.function_def)
        _make_names_unique(library)
        name = library.function[-1].signature.name
        header = {
            "name": name,
            "outputs": len(traced.outputs),
            "captures": captures,
            "notes": notes,
        }
        content = np.frombuffer(library.SerializeToString(), np.uint8)
        return {"header": np.array(json.dumps(header)), "library": content, **constants}


def _make_names_unique(library: FunctionDefLibrary) -> None:
    """Names are numbered by each process from the start, so a digest of the content is added."""
    parts = sorted(x.SerializeToString(deterministic=True) for x in library.function)
    digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
    names = {x.signature.name: f"{x.signature.name}_{digest}" for x in library.function}
    for function in library.function:
        function.signature.name = names[function.signature.name]
        for node in function.node_def:
            node.op = names.get(node.op, node.op)
            for called in _functions_in(node.attr.values()):
                called.name = names.get(called.name, called.name)


def _functions_in(attributes: Iterable[Any]) -> Iterator[Any]:
    for value in attributes:
        if value.HasField("func"):
            yield value.func
        yield from value.list.func


def _loaded_code() -> dict[str, str]:
    """A digest of each loaded module, which changes if a function or constant is patched."""

    def outline(owner: Any) -> Iterator[Any]:
        for name, value in vars(owner).items():
            if isinstance(value, type) and value.__module__ == getattr(owner, "__name__", ""):
                yield from outline(value)
            elif isinstance(own := getattr(value, "fget", value), types.FunctionType):
                yield name, Path(own.__code__.co_filename).name, own.__code__.co_code
            elif isinstance(value, int | float | tuple) and not name.startswith("__"):
                yield name, json.dumps(value, default=lambda other: None, skipkeys=True)

    return {
        name: hashlib.sha256(repr(list(outline(module))).encode()).hexdigest()
        for name, module in list(sys.modules.items())
        if name.startswith("tfwm.") and name.split(".")[1] in _TRACED
    }
