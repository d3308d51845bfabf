"""How graphs run: precision, XLA and replicas. Nothing here changes what is learned."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

from tfwm.ops.gradients import custom_gradient, stop_recording
from tfwm.ops.products import FEW_ROWS, product, thin_product

Function = TypeVar("Function", bound=Callable[..., Any])

_FEW_ROWS = contextvars.ContextVar("few_rows", default=False)
_TRAINING = contextvars.ContextVar("training", default=False)
_STEPPING_BACK = contextvars.ContextVar("stepping_back", default=False)
_LOOP = contextvars.ContextVar[tuple[Any, Any]]("loop", default=(None, None))  # Body, outside.

is_training = _TRAINING.get


def training(active: bool = True) -> contextlib.AbstractContextManager[None]:
    """Says whether what is called inside is part of an update, as dropout needs to know."""
    return _setting(_TRAINING, active)


def few_rows() -> contextlib.AbstractContextManager[None]:
    """Layers called inside stay in float32: narrowing a weight costs more than using it once."""
    return _setting(_FEW_ROWS, True)


def stepping_back() -> contextlib.AbstractContextManager[None]:
    """Layers called inside are one step of a backward loop, and may pick a product to suit."""
    return _setting(_STEPPING_BACK, True)


def looping_in(outside: tf.Graph) -> contextlib.AbstractContextManager[None]:
    """What is traced inside is the body of a loop in the graph `outside`. See `read`."""
    return _setting(_LOOP, (tf.compat.v1.get_default_graph(), outside))


def read(weight: tf.Variable | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A weight as `dtype`, read ahead of any loop: a tape would store it again for every step."""
    body, outside = _LOOP.get()
    looping = not tf.executing_eagerly() and body is tf.compat.v1.get_default_graph()
    with (
        outside.as_default()
        if looping and isinstance(weight, tf.Variable)
        else contextlib.nullcontext()
    ):
        return tf.cast(tf.convert_to_tensor(weight), dtype)


@contextlib.contextmanager
def _setting(flag: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = flag.set(value)
    try:
        yield
    finally:
        flag.reset(token)


class QuickCall:
    """A `tf.function` of a list of dicts of arrays, called without binding its arguments anew.

    The public call spends a millisecond on that, a third of a small update.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._graphs: dict[tuple[Any, ...], Any] = {}

    def __call__(self, batches: list[dict[str, Any]]) -> Any:
        if tf.config.functions_run_eagerly():
            return self.function(batches)
        columns = [item for batch in batches for item in sorted(batch.items())]
        form = tuple((key, column.dtype, *column.shape) for key, column in columns)
        if form not in self._graphs:
            self._graphs[form] = self.function.get_concrete_function(batches)
        graph = self._graphs[form]
        return graph._call_flat(
            [tf.convert_to_tensor(column) for _, column in columns], graph.captured_inputs
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


@dataclasses.dataclass(frozen=True)
class Execution:
    """One agent's execution policy. The default is plain float32 on one device.

    Attributes:
        precision: What matrix products compute in. Variables, states and losses are float32.
        jit: Whether XLA is used at all.
        whole: Whether XLA takes whole functions. If not, it takes each `subfunction`. That leaves
            convolutions to oneDNN (three times faster on a CPU) and reductions to the strategy.
        strategy: Set when there are several replicas.
        concurrent: Whether independent parts of an update are compiled apart, to run on different
            cores. The operations of a small model are too short to be shared among them.
        pairs_images: Whether oneDNN may be asked to convolve a single image. See `on_images`.
        on_gpu: Whether products stay plain, and are not arranged for a CPU's kernels.
    """

    _holds_nothing = True

    precision: tf.DType = tf.float32
    jit: bool = False
    whole: bool = False
    strategy: tf.distribute.Strategy | None = None
    concurrent: bool = False
    pairs_images: bool = False
    on_gpu: bool = False

    @property
    def dtype(self) -> tf.DType:
        """What a layer computes in, if it is called now."""
        return tf.float32 if _FEW_ROWS.get() else self.precision

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    def product(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """`x` [N, I] or [M, N, I] times `kernel` [I, O] or [M, I, O], as suits the device."""
        if self.on_gpu:
            return x @ kernel
        if _STEPPING_BACK.get() and kernel.shape.rank == 2 and x.shape[0] <= FEW_ROWS:
            return thin_product(x, kernel)
        return product(x, kernel)

    def placement(self) -> contextlib.AbstractContextManager[Any]:
        """Variables are made inside this."""
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def compile(
        self, function: Callable[..., Any], signature: Any = None, *, acting: bool = False
    ) -> Any:
        """An entry point: one `tf.function`. `acting` has so few rows that XLA always wins."""
        jit = self.jit if acting else self.whole
        return tf.function(function, input_signature=signature, jit_compile=jit, autograph=False)

    def link(self, function: Callable[..., Any]) -> Any:
        """An entry point that calls compiled ones. Those that are independent run concurrently."""
        return tf.function(function, autograph=False)

    def compile_replicated(self, function: Callable[[Any], tuple[Any, Any]]) -> Any:
        """Like `compile`, with each replica given its share of the rows of a nest [B, ...].

        Every worker passes the rows for its own replicas. Of the pair that `function` returns, the
        first is averaged over all replicas, and the second is this worker's rows [B, ...].
        """
        strategy = self.strategy
        if strategy is None:
            return self.compile(function)
        devices = len(strategy.extended.worker_devices)

        def on_replica(rows: Any) -> Any:
            # A copy has a device, which a reduction over workers needs and an input lacks.
            summary, by_row = function(tf.nest.map_structure(tf.identity, rows))
            return self.mean(summary), by_row

        def replicated(rows: Any) -> Any:
            def share(context: tf.distribute.experimental.ValueContext) -> Any:
                index = context.replica_id_in_sync_group % devices
                return tf.nest.map_structure(lambda x: tf.split(x, devices)[index], rows)

            shares = strategy.experimental_distribute_values_from_function(share)
            results = strategy.experimental_local_results(strategy.run(on_replica, args=(shares,)))
            summaries, by_row = zip(*results, strict=True)
            return summaries[0], tf.nest.map_structure(lambda *x: tf.concat(x, 0), *by_row)

        return self.compile(replicated)

    def subfunction(self, function: Function, *, pure: bool = True) -> Function:
        """Marks a part of a graph as worth compiling. Keep tapes wholly inside or outside it.

        Pass `pure=False` if it assigns variables or reduces over replicas.
        """
        if not self.jit or self.whole or (self.strategy and not pure):
            return function
        return tf.function(function, jit_compile=True, autograph=False)

    def pure_subfunction(self, function: Function, weights: Sequence[tf.Variable] = ()) -> Function:
        """A pure part of a subfunction that is not pure, which with replicas is compiled by itself.

        No tape can cross a compiled loop, so the gradient, which reaches only `weights`, runs
        `function` again. It must draw no noise of its own, and then return floating tensors.
        """
        if not (self.jit and self.strategy):
            return function
        if not weights:
            return self.subfunction(function)

        def backward(inputs: Any, upstream: list[tf.Tensor]) -> list[tf.Tensor]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                outputs = tf.nest.flatten(function(*inputs))
            return tape.gradient(outputs, list(weights), upstream, "zero")

        def forward(*inputs: Any) -> Any:
            with stop_recording():
                outputs = self.subfunction(function)(*inputs)

            @custom_gradient
            def attach(*_: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
                def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
                    return self.subfunction(backward)(
                        inputs, list(map(tf.convert_to_tensor, upstream))
                    )

                return list(map(tf.identity, tf.nest.flatten(outputs))), gradient

            return tf.nest.pack_sequence_as(outputs, attach(*map(tf.convert_to_tensor, weights)))

        return cast(Function, forward)

    def fused(self, function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        """Like `subfunction`, for cheap arithmetic on large tensors that a tape passes through.

        The backward pass recomputes it in one compiled piece, and so stores nothing in between.
        `function` takes floating tensors only and reads no variable.
        """
        if not self.jit or self.whole:
            return function

        def backward(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                output = function(*inputs)
            return tape.gradient(output, list(inputs), upstream, unconnected_gradients="zero")

        @custom_gradient
        def forward(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            output = self.subfunction(function)(*map(tf.stop_gradient, inputs))
            return output, lambda upstream: self.subfunction(backward)(upstream, *inputs)

        return forward

    def on_images(self, function: Callable[[Any], tf.Tensor], inputs: Any) -> tf.Tensor:
        """A row-wise `function` with convolutions, of a nest [N, ...].

        For one image, TensorFlow gives oneDNN a kernel layout that on AVX2 only its reference loop
        takes, which is a hundred times slower. So a lone row is computed twice.
        """
        first = tf.nest.flatten(inputs)[0]
        if not self.pairs_images or first.shape[0] not in (None, 1):
            return function(inputs)
        rows = tf.shape(first)[0]
        paired = tf.minimum(tf.range(tf.maximum(rows, 2)), rows - 1)
        return function(tf.nest.map_structure(lambda x: tf.gather(x, paired), inputs))[:rows]

    def mean(self, nest: Any) -> Any:
        """The average over replicas."""
        if self.strategy is None:
            return nest
        return tf.distribute.get_replica_context().all_reduce("MEAN", nest)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        """Every replica's `rows` [B, ...] as one tensor [replicas * B, ...]."""
        if self.strategy is None:
            return rows
        gathered = tf.distribute.get_replica_context().all_gather(rows, axis=0)
        return tf.ensure_shape(gathered, [self.replicas * rows.shape[0], *rows.shape[1:]])

    def share(self, rows: tf.Tensor, count: int) -> tf.Tensor:
        """This replica's `count` of the `rows` that begin as `gather` returns them."""
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.gather(rows, (replica * count + tf.range(count)) % rows.shape[0])

    def total_over_workers(self) -> Callable[[list[int]], list[int]]:
        """A function with which the workers add up a few numbers. It waits for them all."""
        strategy = self.strategy
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return lambda numbers: numbers
        devices = len(strategy.extended.worker_devices)

        @self.compile
        def total(numbers: tf.Tensor) -> tf.Tensor:
            return strategy.reduce("SUM", strategy.run(tf.identity, args=(numbers,)), None)

        return lambda numbers: (total(tf.constant(numbers, tf.int64)) // devices).numpy().tolist()
