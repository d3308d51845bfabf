"""A learner with its preprocessing, compiled: everything in an agent that TensorFlow runs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfwm.agents.imagination import Imagination
from tfwm.agents.policy import Policy
from tfwm.agents.sampler import PRIORITY, STORED, Notebook, Sampler, Selection, TaskSources
from tfwm.agents.snapshot import Snapshot
from tfwm.agents.tracing import trace_parts
from tfwm.config.keys import override
from tfwm.config.registry import find_learner, method_of
from tfwm.config.schema import Config
from tfwm.config.sizes import check_sizes
from tfwm.config.validation import can_decode, check_behaviors, check_tasks, require_purpose
from tfwm.contracts import Batch, Learner, Metrics, Mode, Update, Window
from tfwm.core.errors import UsageError, require_memory
from tfwm.core.migrations import complete_weights
from tfwm.core.rows import Array, Rows
from tfwm.core.tasks import Task
from tfwm.execution.graphs import Execution, QuickCall, training
from tfwm.execution.hardware import choose_execution
from tfwm.execution.program_cache import caching_programs
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.nests import each
from tfwm.ops.noise import Noise
from tfwm.preprocess.codec import build_codecs
from tfwm.preprocess.observations import Columns
from tfwm.replay.buffer import Replay


class Draw(NamedTuple):
    """What one update learns from, and the `small` updates after it."""

    batches: list[Rows]
    selections: Sequence[Sequence[Selection]] = ()
    small: Sequence["Draw"] = ()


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
        inputs = (self.scope / "inputs").variables
        self._first_inputs = {name: variable.numpy() for name, variable in inputs.items()}
        self._notebook = Notebook(config, self.learner.stored_sizes)
        self.sample = self.sampler(
            config.batch_size, self.learner.window, self.learner.burn_in_rows
        )
        self._metric_names: dict[str, list[str]] = {"update": [], "small": []}
        self.is_concurrent = bool(self.execution.concurrent and self.learner.concurrent_update)
        self.compiled_update = QuickCall(
            self.execution.link(self._trace_concurrent)
            if self.is_concurrent
            else self.execution.compile_replicated(self.trace)
        )
        self._small_samplers: list[Sampler] = []
        if small := self.learner.small_updates:
            self._small_samplers = [self.sampler(small.batch_size, small.window)] * small.number
        self._compiled_small = QuickCall(self.execution.compile_replicated(self._trace_small))
        self._compiled_error = self.execution.compile_replicated(self._error)
        self._policies: dict[tuple[Mode, int, float, int], Policy] = {}
        self._lagged: tuple[dict[tuple[Mode, int], Policy], Snapshot] | None = None
        if self.scope.parts:
            trace_parts(self)

    def suited_to(self, weights: Mapping[str, Array]) -> "Assembly":
        """Itself, or a new one if its dynamics are auto and `weights` hold the latent RSSM."""
        ours, theirs = (
            any(name.startswith("model/rssm/") for name in names)
            for names in (self.scope.variables, weights)
        )
        if self.config.world_model.dynamics == "auto" and theirs and not ours:
            return Assembly(override(self.config, {"world_model.dynamics": "rssm"}), self.tasks)
        return self

    def require_trainable(self) -> None:
        """Refuses a batch that does not suit this machine. An agent that only acts needs none."""
        check_sizes(self.config, training=True)
        rows = sum(self.sample.shares) * self.learner.window.length
        row_bytes = min(task.spaces.row_bytes for task in self.tasks)
        # At the least, the backward pass keeps the outputs of each hidden layer of one network.
        largest = max(self.optimizers, key=lambda optimizer: sum(optimizer.sizes), default=None)
        weights = largest.weights if largest else []
        outputs = sum(weight.shape[-1] for weight in weights if weight.shape.rank == 2)
        seen = sum(self.sample.shares) if self.learner.window.observed else rows
        needed = rows * row_bytes + 2 * seen * outputs
        require_memory(needed, f"A batch of {rows:,} rows", "Lower batch_size or batch_length.")

    def draw(self, sources: TaskSources, rng: np.random.Generator) -> Draw:
        """Rows to learn from, as `selector` chooses them. `sample` is always uniform."""
        for *_, newest in sources:
            if isinstance(newest, Replay):
                newest.costs.watch()
        draws = []
        for sampler in (self.sample, *self._small_samplers):
            selections = sampler.select(sources, rng) if self._notebook.is_needed else []
            draws.append(Draw(sampler(sources, rng, selections), selections))
        return draws[0]._replace(small=draws[1:])

    def update(self, batches: Draw | list[Rows]) -> dict[str, float]:
        draw = batches if isinstance(batches, Draw) else Draw(batches)
        return self.read_metrics(self.start_update(draw))

    def start_update(self, draw: Draw) -> tf.Tensor:
        """Returns the metrics as a tensor, which a device may still be computing."""
        metrics = self._run(self.compiled_update, self.sample, draw)
        pairs = zip(self._small_samplers, draw.small, strict=True)
        small = [self._run(self._compiled_small, *pair) for pair in pairs]
        return tf.concat([metrics, small[-1]], 0) if small else metrics

    @property
    def metric_names(self) -> list[str]:
        return [*self._metric_names["update"], *self._metric_names["small"]]

    def read_metrics(self, values: tf.Tensor) -> dict[str, float]:
        """What `start_update` returned. This waits for the device."""
        return dict(zip(self.metric_names, values.numpy().tolist(), strict=True))

    @property
    def can_run_beside(self) -> bool:
        """Whether updates may run in a thread, while another uses TensorFlow."""
        # The next batch could not be drawn before an update had written back to the replay.
        waits = self._notebook.hears_updates or tf.config.functions_run_eagerly()
        return self.execution.strategy is None and not waits

    def trace_update(self, batches: list[Rows]) -> Any:
        """The update's graph. This fills `metric_names` without making an update."""
        self.trace_small_update()
        return self.compiled_update.get_concrete_function(batches)

    def trace_small_update(self) -> list[Any]:
        """Its graph in a list, which is empty for a learner that has none."""
        return [
            self._compiled_small.get_concrete_function(x.blank()) for x in self._small_samplers[:1]
        ]

    def error(self, batches: list[Rows]) -> float:
        return float(self._compiled_error(batches)[0])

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
    def imagination(self) -> Imagination | None:
        """The world model as a simulator, if there is one that decodes its states."""
        if not can_decode(self.config):
            return None
        return Imagination(
            self.learner.model, self.codecs[0], self.execution, self.learner.penalty_head
        )

    def get_weights(self) -> dict[str, Array]:
        """Every variable by name, in order: weights, targets, optimisers and normalisers."""
        return {name: value.numpy() for name, value in sorted(self.scope.variables.items())}

    def stored_weights(self) -> dict[str, Array]:
        """`get_weights` as files hold them: each weight has its optimiser's moments by name."""
        weights = self.get_weights()
        for optimizer in self.optimizers:
            weights = optimizer.split_moments(weights)
        return weights

    def set_weights(self, weights: Mapping[str, Array], source: str) -> None:
        """Assigns every variable, or none if `weights` does not fit. Spare names are ignored."""
        variables = self.scope.variables
        adopted = {name: variables[name] for name in self.scope.foreign.values()}
        weights = complete_weights(weights, self._first_inputs, adopted)
        for optimizer in self.optimizers:
            weights = optimizer.join_moments(weights)
        for name, variable in variables.items():
            shape = list(np.shape(weights[name])) if name in weights else "nothing"
            if shape != list(variable.shape):
                raise UsageError(
                    f"The agent needs {name} with shape {list(variable.shape)}, but {source} has "
                    f"{shape}. Use weights from the same method, behaviour and sizes."
                )
        for name, variable in variables.items():
            variable.assign(np.asarray(weights[name], variable.dtype.as_numpy_dtype))

    def trace(self, batches: list[Columns]) -> tuple[tf.Tensor, Columns]:
        """The graph of one update: the metrics, and what goes back to the batch's rows."""
        with training():
            return self._outputs("update", self.learner.update(*self._take_in(batches)))

    def _trace_concurrent(self, batches: list[Columns]) -> tuple[tf.Tensor, Columns]:
        with training():
            inputs = self.execution.compile(self._take_in)(batches)
            return self._outputs("update", self.learner.concurrent_update(*inputs))

    def _trace_small(self, batches: list[Columns]) -> tuple[tf.Tensor, Columns]:
        with training():
            inputs = self.encode(batches, self._small_samplers[0].window)
            return self._outputs("small", self.learner.small_update(*inputs))

    def sampler(self, size: int, window: Window, context: int = 0) -> Sampler:
        past = self.codecs[0].history - 1 + context
        window = window._replace(length=window.length - context)
        return Sampler(self._notebook, size, window, past, self.tasks, self.execution)

    def _run(self, compiled: Callable[..., Any], sampler: Sampler, draw: Draw) -> tf.Tensor:
        metrics, by_row = compiled(draw.batches)
        if by_row:
            sampler.write_back(draw.selections, {key: x.numpy() for key, x in by_row.items()})
        return metrics

    def _take_in(self, batches: list[Columns]) -> tuple[Batch, Noise]:
        """Updates the normalisers, and encodes."""
        batches = each(tf.convert_to_tensor, batches)  # An eager call passes arrays as they are.
        for codec, rows in zip(self.codecs, batches, strict=True):
            codec.update(rows)
        return self.encode(batches)

    def _outputs(self, kind: str, result: Metrics | Update) -> tuple[tf.Tensor, Columns]:
        metrics, priority, extras = result if isinstance(result, Update) else Update(result)
        metrics = dict(metrics)
        if kind == "update":
            self._require_priority(priority)
            is_rewarded = method_of(self.config).needs_rewards and self.codecs[0].shapes.rewarded
            if self.config.discount == "auto" and is_rewarded:
                metrics["discount"] = tf.reduce_mean(tf.stack(self.codecs[0].shapes.discounts))
            if penalty := self.codecs[0].penalty:
                metrics["cost_multiplier"] = tf.identity(penalty.multiplier)
        by_row = {}
        for name, value in extras.items():
            if value.shape[2:] != [self.learner.stored_sizes.get(name, 0)]:
                raise UsageError(
                    f"The update stores {name} with shape {value.shape}. Make that [B, T, size], "
                    "and give the size in the learner's `stored_sizes`."
                )
            by_row[STORED + name] = value
        if priority is not None and self._notebook.needs_priorities:
            by_row[PRIORITY] = tf.reshape(priority, [priority.shape[0], -1])
        self._metric_names[kind] = names = sorted(metrics)
        # One tensor, so that the host waits for the device once.
        stacked = tf.stack([tf.cast(metrics[name], tf.float32) for name in names])
        return stacked, each(lambda x: tf.cast(x, tf.float32), by_row)

    def _require_priority(self, priority: tf.Tensor | None) -> None:
        if priority is None and self._notebook.needs_priorities and not self._small_samplers:
            raise UsageError(
                f"selector {self.config.selector} needs priorities, and "
                f"{self.config.method} gives none. Choose uniform or recent."
            )

    def _make_policy(self, mode: Mode, task: int, action_noise: float, hold: int) -> Policy:
        require_purpose(self.config, self.tasks[task])
        return Policy(
            self.codecs[task],
            self.learner.controller(mode),
            self.execution,
            restarts=mode == "evaluate",
            action_noise=action_noise,
            hold=hold,
        )

    def _error(self, batches: list[Columns]) -> tuple[tf.Tensor, Columns]:
        return self.learner.error(*self.encode(batches)), {}

    def encode(self, batches: list[Columns], window: Window | None = None) -> tuple[Batch, Noise]:
        batches = each(tf.convert_to_tensor, batches)
        parts = []
        for codec, rows in zip(self.codecs, batches, strict=True):
            batch = codec.encode_batch(rows, window or self.learner.window)
            count = {"data_rows": tf.broadcast_to(rows["data_rows"][:, None], batch.reward.shape)}
            parts.append((batch._replace(extras={**batch.extras, **count}), Noise(rows["key"])))
        return parts[0] if len(parts) == 1 else each(lambda *x: tf.concat(x, 0), *parts)
