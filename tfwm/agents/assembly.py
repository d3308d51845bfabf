"""A learner with its preprocessing, compiled: everything in an agent that TensorFlow runs."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.agents.codec import build_codecs
from tfwm.agents.dreams import Dreams
from tfwm.agents.graph_cache import GraphCache
from tfwm.agents.model_based import ModelBased
from tfwm.agents.observation_codec import Columns
from tfwm.agents.pairing import can_decode, check_behaviors, check_tasks, require_purpose
from tfwm.agents.policy import Policy
from tfwm.agents.rehearsal import rehearse
from tfwm.agents.sampler import Sampler
from tfwm.agents.snapshot import Snapshot
from tfwm.contracts import Batch, Learner, Metrics, Mode
from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError, require_memory
from tfwm.core.program_cache import caching_programs
from tfwm.core.registry import find_learner, method_of
from tfwm.core.rows import Array, Rows
from tfwm.core.tasks import Task
from tfwm.nn.execution import Execution, training
from tfwm.nn.hardware import choose_execution
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import each
from tfwm.ops.noise import Noise

log = logging.getLogger("tfwm")


class Assembly:
    def __init__(
        self, config: Config, tasks: Sequence[Task], execution: Execution | None = None
    ) -> None:
        signals = {"masks": config.action_masks, "costs": config.cost_limit != "none"}
        tasks = [Task(name, spaces.recording(**signals)) for name, spaces in tasks]
        self.config, self.tasks = check_behaviors(config), tuple(tasks)
        check_tasks(self.config, tasks)
        has_images = tasks[0].spaces.has_images
        with caching_programs():
            self.execution = execution or choose_execution(config, has_images=has_images)
            self.scope = Scope(config.seed, self.execution)
            with self.execution.placement():
                self.codecs = build_codecs(self.scope / "inputs", self.config, tasks)
                shapes = self.codecs[0].shapes
                self.learner: Learner = self.scope.make(
                    find_learner(self.config), self.config, shapes
                )
        length = self.learner.window.length + shapes.history - 1
        self.sample = Sampler(config, length, self.tasks, self.execution)
        self.metric_names: list[str] = []
        separable = isinstance(self.learner, ModelBased) and self.learner.is_separable
        self.is_concurrent = self.execution.concurrent and separable
        self.compiled_update = (
            self.execution.link(self._trace_concurrent)
            if self.is_concurrent
            else self.execution.compile_replicated(self.trace)
        )
        self._compiled_error = self.execution.compile_replicated(self._error)
        self._policies: dict[tuple[Mode, int, float, int], Policy] = {}
        self._lagged: tuple[dict[tuple[Mode, int], Policy], Snapshot] | None = None
        self._cache = GraphCache.open(self.config, self.tasks, self.scope)
        self._stored_updates: dict[str, Any] = {}
        if self.scope.parts:
            rehearse(self)

    def require_trainable(self) -> None:
        """Refuses a batch that does not suit this machine. An agent that only acts needs none."""
        rows = sum(self.sample.shares) * self.learner.window.length
        row_bytes = min(task.spaces.row_bytes for task in self.tasks)
        # At the least, the backward pass keeps the outputs of each hidden layer of one network.
        largest = max(self.optimizers, key=lambda optimizer: sum(optimizer.sizes), default=None)
        weights = largest.weights if largest else []
        outputs = sum(weight.shape[-1] for weight in weights if weight.shape.rank == 2)
        seen = sum(self.sample.shares) if self.learner.window.observed else rows
        needed = rows * row_bytes + 2 * seen * outputs
        require_memory(needed, f"A batch of {rows:,} rows", "Lower batch_size or batch_length.")

    def update(self, batches: list[Rows]) -> dict[str, float]:
        return self.read_metrics(self.start_update(batches))

    def start_update(self, batches: list[Rows]) -> tf.Tensor:
        """Returns the metrics as a tensor, which a device may still be computing."""
        if not self._cache or tf.config.functions_run_eagerly():
            return self.compiled_update(batches)
        graph = self.trace_update(batches)
        inputs = [tf.convert_to_tensor(column) for column in tf.nest.flatten(batches)]
        return graph._call_flat(inputs, graph.captured_inputs)

    def read_metrics(self, values: tf.Tensor) -> dict[str, float]:
        """What `start_update` returned. This waits for the device."""
        return dict(zip(self.metric_names, values.numpy().tolist(), strict=True))

    @property
    def can_run_beside(self) -> bool:
        """Whether updates may run in a thread, while another uses TensorFlow."""
        return self.execution.strategy is None and not tf.config.functions_run_eagerly()

    def trace_update(self, batches: list[Rows]) -> Any:
        """The update's graph. This fills `metric_names` without making an update."""
        trace = functools.partial(self.compiled_update.get_concrete_function, batches)
        if not self._cache:
            return trace()
        form = repr(
            [[(k, tuple(x.shape), x.dtype.name) for k, x in sorted(b.items())] for b in batches]
        )
        if form not in self._stored_updates:
            graph = self._cache.get(form, trace, lambda: self.metric_names)
            self._stored_updates[form] = graph
            self.metric_names = getattr(graph, "notes", self.metric_names)
        return self._stored_updates[form]

    def error(self, batches: list[Rows]) -> float:
        return float(self._compiled_error(batches))

    def policy(self, mode: Mode, task: int = 0, action_noise: float = 0.0, hold: int = 1) -> Policy:
        key = (mode, task, action_noise, hold)
        if key not in self._policies:
            self._policies[key] = self._make_policy(*key)
        return self._policies[key]

    def collection_policies(
        self, *, lagged: bool
    ) -> tuple[dict[tuple[Mode, int], Policy], Snapshot | None]:
        """Those that the run will need, by mode and task. If `lagged`, they act on a snapshot."""
        config = self.config
        explores = config.expl_behavior != "greedy"
        modes: list[Mode] = ["explore"] if explores else []
        modes += ["sample"] if config.expl_until or not explores else []
        keys = [(mode, task) for mode in modes for task in range(len(self.tasks))]
        noise = (config.expl_noise, config.expl_hold)
        if not lagged:
            return {key: self.policy(*key, *noise) for key in keys}, None
        if self._lagged is None:
            policies = {key: self._make_policy(*key, *noise) for key in keys}
            self._lagged = policies, Snapshot(self.scope, policies.values())
        return self._lagged

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.scope.shared.get("optimizers", [])

    @functools.cached_property
    def dreams(self) -> Dreams | None:
        """The world model as a simulator, if there is one that decodes its states."""
        if not can_decode(self.config):
            return None
        penalty = self.learner.penalty if isinstance(self.learner, ModelBased) else None
        return Dreams(self.learner.model, self.codecs[0], self.execution, penalty)

    def get_weights(self) -> dict[str, Array]:
        """Every variable by name, in order: weights, targets, optimisers and normalisers."""
        return {name: value.numpy() for name, value in sorted(self.scope.variables.items())}

    def set_weights(self, weights: Mapping[str, Array], source: str) -> None:
        """Assigns every variable, or none if `weights` does not fit. Spare names are ignored."""
        variables, adopted = self.scope.variables, set(self.scope.foreign.values())
        if adopted and adopted.isdisjoint(weights):  # Release 0.1.0 did not store them.
            log.warning("%s has no values for %s, which keep theirs.", source, sorted(adopted))
            variables = {name: variables[name] for name in variables.keys() - adopted}
        for name, variable in variables.items():
            shape = list(np.shape(weights[name])) if name in weights else "nothing"
            if shape != list(variable.shape):
                raise UsageError(
                    f"The agent needs {name} with shape {list(variable.shape)}, but {source} has "
                    f"{shape}. Use weights from the same method, behaviour and sizes."
                )
        for name, variable in variables.items():
            variable.assign(np.asarray(weights[name], variable.dtype.as_numpy_dtype))

    def trace(self, batches: list[Columns]) -> tf.Tensor:
        """The graph of one update. Returns the metrics, in the order of `metric_names`."""
        with training():
            return self._stack(self.learner.update(*self._take_in(batches)))

    def _trace_concurrent(self, batches: list[Columns]) -> tf.Tensor:
        assert isinstance(self.learner, ModelBased)
        with training():
            inputs = self.execution.compile(self._take_in)(batches)
            return self._stack(self.learner.update_concurrently(*inputs))

    def _take_in(self, batches: list[Columns]) -> tuple[Batch, Noise]:
        """Updates the normalisers, and encodes."""
        batches = each(tf.convert_to_tensor, batches)  # An eager call passes arrays as they are.
        for codec, rows in zip(self.codecs, batches, strict=True):
            codec.update(rows)
        return self._encode(batches)

    def _stack(self, metrics: Metrics) -> tf.Tensor:
        metrics = dict(metrics)
        if self.config.discount == "auto" and method_of(self.config).needs_rewards:
            metrics["discount"] = tf.reduce_mean(tf.stack(self.codecs[0].shapes.discounts))
        if penalty := self.codecs[0].penalty:
            metrics["cost_multiplier"] = tf.identity(penalty.multiplier)
        self.metric_names = sorted(metrics)
        # One tensor, so that the host waits for the device once.
        return tf.stack([tf.cast(metrics[name], tf.float32) for name in self.metric_names])

    def _make_policy(self, mode: Mode, task: int, action_noise: float, hold: int) -> Policy:
        require_purpose(self.config, self.tasks[task])
        policy = Policy(
            self.codecs[task],
            self.learner.controller(mode),
            self.execution,
            restarts=mode == "evaluate",
            action_noise=action_noise,
            hold=hold,
        )
        if self._cache:
            policy.compiled = self._cache.wrap((mode, task, action_noise, hold), policy.compiled)
        return policy

    def _error(self, batches: list[Columns]) -> tf.Tensor:
        return self.learner.error(*self._encode(each(tf.convert_to_tensor, batches)))

    def _encode(self, batches: list[Columns]) -> tuple[Batch, Noise]:
        parts = [
            (codec.encode_batch(rows, self.learner.window), Noise(rows["key"]))
            for codec, rows in zip(self.codecs, batches, strict=True)
        ]
        return parts[0] if len(parts) == 1 else each(lambda *x: tf.concat(x, 0), *parts)
