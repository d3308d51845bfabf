"""A learner with its preprocessing, compiled: everything in an agent that TensorFlow runs."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfwm.agents.codec import build_codecs
from tfwm.agents.dreams import Dreams
from tfwm.agents.observations import Columns
from tfwm.agents.pairing import check_behaviors, check_tasks
from tfwm.agents.policy import Policy
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.core.imports import import_callable
from tfwm.core.memory import require_memory
from tfwm.core.rows import Array, Rows
from tfwm.core.tasks import Task
from tfwm.data.dataset import Dataset
from tfwm.data.replay import Replay
from tfwm.nn.contracts import Batch, Learner, Mode
from tfwm.nn.execution import Execution
from tfwm.nn.hardware import choose_execution
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import each
from tfwm.ops.noise import Noise

_LEARNERS = {
    "rssm": "tfwm.agents.model_based:ModelBased",
    "tdmpc2": "tfwm.agents.model_based:ModelBased",
    "diffusion_bc": "tfwm.offline.diffusion_bc:DiffusionBC",
    "idql": "tfwm.offline.idql:IDQL",
    "ibc": "tfwm.offline.ibc:IBC",
}


class Assembly:
    def __init__(
        self, config: Config, tasks: Sequence[Task], execution: Execution | None = None
    ) -> None:
        self.config, self.tasks = check_behaviors(config), tuple(tasks)
        check_tasks(self.config, tasks)
        has_images = tasks[0].spaces.has_images
        self.execution = execution or choose_execution(config, has_images=has_images)
        self.scope = Scope(config.seed, self.execution)
        with self.execution.placement():
            self.codecs = build_codecs(self.scope / "inputs", self.config, tasks)
            make_learner = import_callable(_LEARNERS[config.method], "method")
            self.learner: Learner = make_learner(self.scope, self.config, self.codecs[0].shapes)
        self.metric_names: list[str] = []
        self.compiled_update = self.execution.compile_replicated(self._update)
        self._compiled_error = self.execution.compile_replicated(self._error)
        self._policies: dict[tuple[Mode, int, float, int], Policy] = {}

    def require_trainable(self) -> None:
        """Refuses a batch that does not suit this machine. An agent that only acts needs none."""
        rows = sum(self._shares) * self.learner.window.length
        row_bytes = min(task.spaces.row_bytes for task in self.tasks)
        # At the least, the backward pass keeps the outputs of each hidden layer of one network.
        weights = max(self.optimizers, key=lambda optimizer: sum(optimizer.sizes)).weights
        outputs = sum(weight.shape[-1] for weight in weights if weight.shape.rank == 2)
        seen = sum(self._shares) if self.learner.window.observed else rows
        needed = rows * row_bytes + 2 * seen * outputs
        require_memory(needed, f"A batch of {rows:,} rows", "Lower batch_size or batch_length.")

    @functools.cached_property
    def _shares(self) -> list[int]:
        return _share_rows(self.config.batch_size, len(self.tasks), self.execution)

    def sample(
        self, sources: Sequence[Sequence[Dataset | Replay]], rng: np.random.Generator
    ) -> list[Rows]:
        """This worker's part of a batch: for each task, windows drawn evenly from its sources."""
        length = self.learner.window.length + self.codecs[0].history - 1
        batches = []
        for share, own in zip(self._shares, sources, strict=True):
            counts = _spread(share, len(own))
            parts = [s.sample(n, length, rng) for s, n in zip(own, counts, strict=True) if n]
            rows = parts[0] if len(parts) == 1 else each(lambda *x: np.concatenate(x), *parts)
            rows["key"] = rng.integers(2**31, size=share, dtype=np.int32)
            for name, extreme in (("longest", max), ("shortest_terminated", min)):
                value = extreme(getattr(source._lengths, name) for source in own)
                rows[name] = np.full(share, value, np.float32)
            batches.append(rows)
        return batches

    def update(self, batches: list[Rows]) -> dict[str, float]:
        values = self.compiled_update(batches).numpy().tolist()
        return dict(zip(self.metric_names, values, strict=True))

    def trace_update(self, batches: list[Rows]) -> None:
        """Fills `metric_names` without making an update."""
        self.compiled_update.get_concrete_function(batches)

    def error(self, batches: list[Rows]) -> float:
        return float(self._compiled_error(batches))

    def policy(self, mode: Mode, task: int = 0, action_noise: float = 0.0, hold: int = 1) -> Policy:
        key = (mode, task, action_noise, hold)
        if key not in self._policies:
            self._policies[key] = Policy(
                self.codecs[task],
                self.learner.controller(mode),
                self.execution,
                restarts=mode == "evaluate",
                action_noise=action_noise,
                hold=hold,
            )
        return self._policies[key]

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        return [part for part in self.learner.submodules if isinstance(part, Optimizer)]

    @functools.cached_property
    def dreams(self) -> Dreams | None:
        """The world model as a simulator, if there is one that decodes its states."""
        config = self.config
        if config.method != "rssm" or config.world_model.objective != "reconstruction":
            return None
        return Dreams(self.learner.model, self.codecs[0], self.execution)

    def get_weights(self) -> dict[str, Array]:
        """Every variable by name, in order: weights, targets, optimisers and normalisers."""
        return {name: value.numpy() for name, value in sorted(self.scope.variables.items())}

    def set_weights(self, weights: Mapping[str, Array], source: str) -> None:
        """Assigns every variable, or none if `weights` does not fit. Spare names are ignored."""
        variables = self.scope.variables
        for name, variable in variables.items():
            shape = list(np.shape(weights[name])) if name in weights else "nothing"
            if shape != list(variable.shape):
                raise UsageError(
                    f"The agent needs {name} with shape {list(variable.shape)}, but {source} has "
                    f"{shape}. Use weights from the same method, behaviour and sizes."
                )
        for name, variable in variables.items():
            variable.assign(np.asarray(weights[name], variable.dtype.as_numpy_dtype))

    def _update(self, batches: list[Columns]) -> tf.Tensor:
        for codec, rows in zip(self.codecs, batches, strict=True):
            codec.update(rows)
        metrics = self.learner.update(*self._encode(batches))
        if self.config.discount == "auto" and self.config.method not in ("diffusion_bc", "ibc"):
            metrics["discount"] = tf.reduce_mean(tf.stack(self.codecs[0].shapes.discounts))
        self.metric_names = sorted(metrics)
        # One tensor, so that the host waits for the device once.
        return tf.stack([tf.cast(metrics[name], tf.float32) for name in self.metric_names])

    def _error(self, batches: list[Columns]) -> tf.Tensor:
        return self.learner.error(*self._encode(batches))

    def _encode(self, batches: list[Columns]) -> tuple[Batch, Noise]:
        parts = [
            (codec.encode_batch(rows, self.learner.window), Noise(rows["key"]))
            for codec, rows in zip(self.codecs, batches, strict=True)
        ]
        return parts[0] if len(parts) == 1 else each(lambda *x: tf.concat(x, 0), *parts)


def _spread(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _share_rows(batch_size: int, tasks: int, execution: Execution) -> list[int]:
    """How many windows of each task this worker samples."""
    if execution.strategy is None:
        return _spread(batch_size, tasks)
    if batch_size % (execution.replicas * tasks):
        raise UsageError(
            f"batch_size is {batch_size}; with {execution.replicas} replicas, make it a multiple "
            f"of {execution.replicas * tasks}, or set strategy to single."
        )
    devices = len(execution.strategy.extended.worker_devices)
    return [batch_size // tasks // execution.replicas * devices] * tasks
