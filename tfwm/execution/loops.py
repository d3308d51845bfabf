"""Loops over time whose graphs do not grow with their length. Time is the first axis."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfwm.execution.graphs import Execution, looping_in, stepping_back
from tfwm.ops.gradients import custom_gradient, stop_recording
from tfwm.ops.nests import detach, each, merge_axes, prepend, split_axis

Step = Callable[[Any, Any], tuple[Any, Any]]
_LIFT = 256.0  # Keeps small gradients from vanishing in float16.


def repeat(step: Callable[[tf.Tensor, Any], Any], carry: Any, count: int) -> Any:
    """Applies `step(index, carry) -> carry` `count` times."""
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, carry: (index + 1, step(index, carry)),
        (0, carry),
        maximum_iterations=count,
        parallel_iterations=1,
    )[1]


def scan(step: Step, carry: Any, inputs: Any, like: Any, *, reverse: bool = False) -> Any:
    """Runs `step(carry, input) -> (carry, output)` along `inputs`, and stacks the outputs.

    `like` has the structure, shapes and types of one output.
    """
    return scan_with_carry(step, carry, inputs, like, reverse=reverse)[1]


def scan_with_carry(
    step: Step, carry: Any, inputs: Any, like: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """The last carry, and what `scan` returns."""
    length, outside = tf.nest.flatten(inputs)[0].shape[0], tf.compat.v1.get_default_graph()

    def body(index: tf.Tensor, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        time = length - 1 - index if reverse else index
        with looping_in(outside):
            carry, output = step(loop[0], each(lambda x: tf.gather(x, time), inputs))
        return carry, each(_push, loop[1], output)

    carry, stacks = repeat(body, (carry, each(lambda x: _empty_stack(x, length), like)), length)
    outputs = each(lambda stack, x: _as_tensor(stack, x, length), stacks, like)
    return carry, each(lambda x: x[::-1], outputs) if reverse else outputs


# Unlike a TensorArray's write, a push has a gradient that does not copy the whole stack each step.
def _empty_stack(like: tf.Tensor, length: int) -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(
        element_shape=tf.shape(like), max_num_elements=length, element_dtype=like.dtype
    )


def _push(stack: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListPushBack(input_handle=stack, tensor=x)


def _as_tensor(stack: tf.Tensor, like: tf.Tensor, length: int) -> tf.Tensor:
    tensor = tf.raw_ops.TensorListStack(
        input_handle=stack, element_shape=tf.shape(like), element_dtype=like.dtype
    )
    return tf.ensure_shape(tensor, [length, *like.shape])


def rate_rows(
    function: Callable[[tf.Tensor], tf.Tensor], inputs: tf.Tensor, execution: Execution
) -> tf.Tensor:
    """[T, N]: a row-wise `function`, from [N, F] to [N], of `inputs` [T, N, F].

    A row has one result, so its gradient is found at once, and no hidden layer is kept for the
    backward pass. No gradient reaches the function's weights.
    """

    def step(_: Any, x: tf.Tensor) -> tuple[Any, Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            value = function(x)
        return (), (value, tape.gradient(value, x, tf.fill(value.shape, _LIFT)) / _LIFT)

    rate = execution.pure_subfunction(lambda x: scan(step, (), x, like=(x[0, :, 0], x[0])))
    values, gradients = detach(rate(detach(inputs)))

    @custom_gradient
    def attach(_: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        return tf.identity(values), lambda upstream: upstream[..., None] * gradients

    return attach(inputs)


def recur(step: Step, initial: Any, inputs: Any, execution: Execution) -> tuple[Any, Any]:
    """A trainable recurrence: the stacked states and outputs of `step(state, input)`.

    Backpropagating through a loop adds up every weight's gradient once per step, in products too
    thin to be fast, and no tape can cross a compiled loop. So the loops here carry states only:

    1. A forward loop finds the states.
    2. One batched call repeats all steps at once, from their known previous states. The outer tape
       sees only this call, and gets the weights' gradients from a few large products.
    3. A backward loop adds to each state's gradient what it owes to the steps after it.

    The gradients equal those of a plain loop, except that none reaches `initial`.

    Args:
        step: Row-wise and repeatable, so any noise is among its inputs.
        initial: A nest of float tensors [B, ...].
        inputs: A nest [T, B, ...].
    """
    length, batch = tf.nest.flatten(inputs)[0].shape[:2]
    fixed = detach(inputs)

    def forward(initial: Any, inputs: Any) -> Any:
        return scan(lambda state, x: (step(state, x)[0],) * 2, initial, inputs, initial)

    with stop_recording():
        states = detach(execution.subfunction(forward)(initial, fixed))
    previous = detach(prepend(initial, each(lambda x: x[:-1], states)))
    repeated = split_axis(step(*merge_axes((previous, inputs))), length, batch)

    def backward_step(owed: Any, arguments: Any) -> tuple[Any, Any]:
        state, x, (state_gradient, output_gradient) = arguments
        total = each(tf.add, state_gradient, owed)
        with tf.GradientTape(watch_accessed_variables=False) as tape, stepping_back():
            tape.watch(state)
            results = tf.nest.flatten(step(state, x))
        upstream = tf.nest.flatten((total, output_gradient))
        return tape.gradient(results, state, upstream, "zero"), total

    def backward(previous: Any, inputs: Any, gradients: Any) -> Any:
        nothing = each(lambda x: tf.zeros_like(x[0]), previous)
        return scan(backward_step, nothing, (previous, inputs, gradients), nothing, reverse=True)

    @custom_gradient
    def through_time(*flat: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            direct = tf.nest.pack_sequence_as(repeated, list(map(tf.convert_to_tensor, upstream)))
            totals = execution.subfunction(backward)(previous, fixed, direct)
            return tf.nest.flatten((totals, direct[1]))

        # The loop's own states are returned: rounding could tip a repeated sample the other way.
        outputs = tf.nest.pack_sequence_as(repeated, flat)[1]
        return [tf.identity(x) for x in tf.nest.flatten((states, outputs))], gradient

    return tf.nest.pack_sequence_as(repeated, through_time(*tf.nest.flatten(repeated)))
