"""Each speed trick against the plain computation that it replaces."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfwm.config.loading import load_config
from tfwm.contracts import Shapes
from tfwm.execution.graphs import Execution, QuickCall, few_rows
from tfwm.execution.loops import rate_rows, scan
from tfwm.models.cells import GRU, BlockGRU
from tfwm.models.rssm import RSSM
from tfwm.nn.convolutions import Conv, random_shift
from tfwm.nn.layers import ACTIVATIONS, MLP, Split, Style
from tfwm.nn.scope import Scope
from tfwm.ops.dreamer_losses import disagreement
from tfwm.ops.nests import clear, repeat_rows
from tfwm.ops.noise import Noise
from tfwm.ops.products import fence, product, thin_product
from tfwm.ops.transforms import softmax

STYLE = Style("silu", "rms", "lecun", 1e-4)
SIZES = load_config(["debug"]).rssm
PARTS, HALF = Execution(jit=True), Execution(tf.bfloat16)


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def value_and_gradients(function, sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        value = function()
        loss = tf.reduce_sum(value * normal(*value.shape))
    return [value, *map(tf.convert_to_tensor, tape.gradient(loss, sources, None, "zero"))]


def assert_equivalent(fast, plain, sources):
    actual = tf.function(lambda: value_and_gradients(fast, sources), autograph=False)()
    for ours, expected in zip(actual, value_and_gradients(plain, sources), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("cell", "classes", "execution"),
    [("gru", 0, Execution()), ("norm_gru", 4, PARTS), ("block_gru", 4, Execution())],
)
def test_the_filter_has_the_values_and_gradients_of_a_plain_loop(cell, classes, execution):
    config = load_config(["debug"], {"rssm.cell": cell, "rssm.classes": classes})
    rssm = RSSM(Scope(execution=execution), config, Shapes(3, None, 2, (), (0.9,)), 3)
    action, embed = normal(4, 5, 2), normal(4, 5, 3)
    is_first, noise = normal(4, 5) > 0.8, Noise(tf.range(4)).expand(5)

    def fast():
        seen = rssm.observe_sequence(action, embed, is_first, noise)
        return tf.concat([*seen.states, seen.posterior], -1)

    def plain():
        state, steps = rssm.initial(4), []
        for t in range(5):
            state, previous = clear(is_first[:, t], (state, action[:, t]))
            state = rssm.observe(state, previous, embed[:, t], Noise(noise.keys[:, t]))
            posterior = rssm.posterior(rssm.belief(state.deter, rssm.evidence(embed[:, t])))
            steps.append(tf.concat([*state, posterior], -1))
        return tf.stack(steps, 1)

    assert_equivalent(fast, plain, [action, embed, *rssm.trainable_variables])


@pytest.mark.parametrize("rows", [3, 130])
def test_the_block_gru_equals_eight_separate_blocks(rows):
    cell = BlockGRU(Scope(), SIZES, 5, 2, STYLE)
    deter, stoch, action = normal(rows, 16), normal(rows, 5), normal(rows, 2)

    def plain():
        x = tf.concat([cell.deter(deter), cell.stoch(stoch), cell.action(action)], -1)
        blocks = []
        for k, own in enumerate(tf.split(deter, 8, -1)):
            kernel = tf.concat(
                [cell.within_blocks.kernel[k], cell.shared.kernel[:, 2 * k : 2 * k + 2]], 0
            )
            blocks.append(tf.concat([own, x], -1) @ kernel + cell.within_blocks.bias[k])
        blocks = tf.split(tf.nn.silu(cell.norm(tf.concat(blocks, -1))), 8, -1)
        gates = [y @ cell.gates.kernel[k] + cell.gates.bias[k] for k, y in enumerate(blocks)]
        r, c, u = (tf.concat([g[:, 2 * i : 2 * i + 2] for g in gates], -1) for i in range(3))
        u = tf.sigmoid(u - 1)
        return u * tf.tanh(tf.sigmoid(r) * c) + (1 - u) * deter

    assert_equivalent(
        lambda: cell(deter, stoch, cell.embed(action)), plain, [deter, *cell.trainable_variables]
    )


def test_the_plain_gru_is_kerass():
    cell = GRU(Scope(), dataclasses.replace(SIZES, cell="gru"), 5, 2, STYLE)
    deter, stoch, embedded = normal(3, 16), normal(3, 5), cell.embed(normal(3, 2))
    reference = keras.layers.GRUCell(16)
    reference.build((3, 16))
    reference.set_weights([cell.gates.kernel, cell.recurrent.kernel, np.zeros((2, 48))])
    expected = reference(cell.input(stoch, embedded), [deter])[0]
    np.testing.assert_allclose(cell(deter, stoch, embedded), expected, atol=1e-5)


@pytest.mark.parametrize("resample", ["nearest", "pool"])
def test_resampling_convolutions_equal_their_definitions(resample):
    conv, x = Conv(Scope(execution=PARTS), 3, 4, 5, STYLE, resample), normal(2, 6, 6, 3)

    def plain():
        if resample == "nearest":
            y = tf.nn.conv2d(tf.repeat(tf.repeat(x, 2, 1), 2, 2), conv.kernel, 1, "SAME")
        else:
            y = tf.nn.max_pool2d(tf.nn.conv2d(x, conv.kernel, 1, "SAME"), 2, 2, "VALID")
        return tf.nn.silu(conv.norm(y + conv.bias))

    assert_equivalent(lambda: conv(x), plain, [x, *conv.trainable_variables])


def test_a_batched_ensemble_equals_its_independent_members():
    ensemble, x = MLP(Scope(), 3, [8], 2, STYLE, members=4), normal(5, 3)
    outputs, single = ensemble(x).numpy(), MLP(Scope(), 3, [8], 2, STYLE)
    for member in range(4):
        for one, stacked in zip(single.variables, ensemble.variables, strict=True):
            one.assign(tf.reshape(stacked[member], one.shape))
        np.testing.assert_allclose(outputs[member], single(x), atol=1e-5)
    assert outputs.std(0).min() > 0.01


@pytest.mark.parametrize(
    ("rows", "weights"),
    [((130, 3), (3, 5)), ((130, 5), (5, 3)), ((2, 130, 5), (2, 5, 3)), ((130, 3), (2, 3, 5))],
)
def test_a_bfloat16_product_has_the_gradients_of_a_plain_one(rows, weights):
    x, kernel = normal(*rows), normal(*weights)

    def fast():
        return tf.cast(product(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16)), tf.float32)

    plain = value_and_gradients(lambda: x @ kernel, [x, kernel])
    for ours, expected in zip(value_and_gradients(fast, [x, kernel]), plain, strict=True):
        np.testing.assert_allclose(ours, expected, atol=0.02 * np.abs(expected).max())


def test_members_that_share_their_input_have_the_gradients_of_a_plain_product():
    x, kernel = normal(130, 3), normal(2, 3, 5)
    assert_equivalent(lambda: product(x, kernel), lambda: x @ kernel, [x, kernel])


@pytest.mark.parametrize("on_gpu", [False, True])
def test_only_a_cpu_gets_rearranged_products(on_gpu):
    multiply = tf.function(Execution(on_gpu=on_gpu).product, autograph=False)
    graph = multiply.get_concrete_function(normal(130, 3), normal(2, 3, 5)).graph
    assert any(op.type == "IdentityN" for op in graph.get_operations()) != on_gpu


@pytest.mark.parametrize("copies", [1, 3])
def test_a_split_input_equals_its_parts_side_by_side(copies):
    network = MLP(Scope(), 7, [6], 2, STYLE)
    first, second = normal(4, 5), normal(4 * copies, 2)
    assert_equivalent(
        lambda: network(Split(first, second, copies)),
        lambda: network(tf.concat([repeat_rows(first, copies), second], -1)),
        [first, second, *network.trainable_variables],
    )


@pytest.mark.parametrize("classes", [1, 2, 8])
@pytest.mark.parametrize("scale", [1, 1000])
def test_a_written_out_softmax_equals_tensorflows(classes, scale):
    logits = scale * normal(6, 3, classes)
    assert_equivalent(lambda: softmax(logits), lambda: tf.nn.softmax(logits), [logits])


def test_a_fence_changes_no_finite_number_and_hides_no_broken_one():
    x = 1e30 * normal(4, 5)
    assert_equivalent(lambda: fence(x), lambda: x, [x])
    extremes = fence(tf.constant([np.nan, np.inf, -np.inf]))  # The last is a logit of no chance.
    np.testing.assert_array_equal(extremes, [np.nan, np.nan, -np.inf])


def test_a_thin_product_has_the_gradients_of_a_plain_one():
    x, kernel = normal(4, 5), normal(5, 3)
    assert_equivalent(lambda: thin_product(x, kernel), lambda: x @ kernel, [x, kernel])


def test_rating_rows_step_by_step_equals_rating_them_at_once():
    ensemble, x = MLP(Scope(), 3, [8], 2, STYLE, members=4), normal(5, 6, 3)

    def rate(rows):
        return disagreement(ensemble(rows))

    assert_equivalent(
        lambda: rate_rows(rate, x, Execution()),
        lambda: tf.reshape(rate(tf.reshape(x, [30, 3])), [5, 6]),
        [x],
    )


def test_a_transposed_convolution_from_one_pixel_equals_tensorflows():
    conv, x = Conv(Scope(), 3, 4, 5, STYLE, "transpose", padding="VALID"), normal(2, 1, 1, 3)

    def plain():
        y = tf.nn.conv2d_transpose(x, conv.kernel, [2, 5, 5, 4], 2, "VALID")
        return tf.nn.silu(conv.norm(y + conv.bias))

    assert_equivalent(lambda: conv(x), plain, [x, *conv.trainable_variables])


@pytest.mark.parametrize("name", ["elu", "silu", "mish"])
def test_activations_equal_kerass(name):
    x = 10 * normal(200)
    assert_equivalent(lambda: ACTIVATIONS[name](x), lambda: keras.activations.get(name)(x), [x])


def test_a_single_row_skips_the_narrowing_of_weights():
    mixed, exact = (MLP(Scope(execution=e), 3, [8], 2, STYLE) for e in (HALF, Execution()))
    with few_rows():
        np.testing.assert_array_equal(mixed(normal(1, 3)), exact(normal(1, 3)))
    assert np.any(mixed(normal(1, 3)) != exact(normal(1, 3)))


def test_a_random_shift_is_a_crop_of_the_edge_padded_image():
    images = normal(40, 8, 8, 2)
    padded = np.pad(images, [(0, 0), (3, 3), (3, 3), (0, 0)], "edge")
    offsets = set()
    for source, moved in zip(padded, random_shift(images, Noise(tf.range(40))), strict=True):
        (match,) = [
            (y, x)
            for y, x in np.ndindex(7, 7)
            if np.array_equal(source[y : y + 8, x : x + 8], moved)
        ]
        offsets.add(match)
    assert len(offsets) > 20


@pytest.mark.parametrize("rows", [1, 3])
def test_a_lone_image_is_convolved_as_one_of_a_pair(rows):
    images = np.random.default_rng(0).normal(size=(rows, 4, 4, 2)).astype(np.float32)

    def doubled_and_counted(x):
        return 2 * x + 100 * tf.cast(tf.shape(x)[0], tf.float32)

    @tf.function(input_signature=[tf.TensorSpec([None, 4, 4, 2])])
    def paired(x):
        return Execution(pairs_images=True).on_images(doubled_and_counted, x)

    np.testing.assert_allclose(paired(images), 2 * images + 100 * max(rows, 2))
    plain = Execution().on_images(doubled_and_counted, tf.constant(images))
    np.testing.assert_allclose(plain, 2 * images + 100 * rows)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_has_the_gradients_of_a_plain_loop_and_stores_no_weight(reverse):
    network, start, inputs = MLP(Scope(), 3, [7], 3, STYLE), normal(2, 3), normal(5, 2, 3)
    sources, order = [start, inputs, *network.trainable_variables], -1 if reverse else 1

    def fast():
        return scan(lambda x, u: (network(x + u),) * 2, start, inputs, start, reverse=reverse)

    def plain():
        states = [start]
        for u in inputs[::order]:
            states.append(network(states[-1] + u))
        return tf.stack(states[1:][::order])

    assert_equivalent(fast, plain, sources)
    graph = tf.function(lambda: value_and_gradients(fast, sources)).get_concrete_function().graph
    stacks = [op for op in graph.get_operations() if op.type == "EmptyTensorList"]
    stored = {tuple(np.ravel(tf.get_static_value(op.inputs[0]))) for op in stacks}
    assert (2, 7) in stored and not stored & {(3, 7), (7, 3)}


def test_a_quick_call_equals_the_public_one_and_traces_once_for_each_form():
    function = tf.function(lambda batches: (batches[0]["b"] - 2 * batches[1]["a"], {}))
    quick = QuickCall(function)
    for rows in (2, 3, 2):
        a, b = np.float32(np.random.default_rng(rows).normal(size=(2, rows)))
        result, rest = quick([{"b": b, "a": 0 * a}, {"a": a}])
        np.testing.assert_allclose(result, b - 2 * a)
        assert rest == {}
    assert quick.experimental_get_tracing_count() == 2
