import keras
import numpy as np
import pytest
import tensorflow as tf

from tfwm.config.loading import load_config
from tfwm.config.schema import OptimizerConfig
from tfwm.execution.graphs import Execution
from tfwm.nn.layers import Dense
from tfwm.nn.normalizers import Magnitude, Moments, RewardScale, Spread
from tfwm.nn.optimizer import Optimizer
from tfwm.nn.scope import Scope
from tfwm.ops.transforms import orthogonalize

BETAS = (0.9, 0.999)


def make(kind="adam", clip=0, adaptive_clip=0, shrink=0, warmup=0, dtype=tf.float32, betas=BETAS):
    scope, module = Scope(execution=Execution(dtype)), tf.Module()
    module.weight = scope.variable("weight", [3.0, 4.0])
    config = OptimizerConfig(kind, 1e-20, clip, adaptive_clip, shrink, warmup, *betas)
    optimizer = Optimizer(scope / "test", [module], 0.1, config)

    def step(*gradient):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(module.weight * gradient)
        return optimizer.step(tape, loss), module.weight.numpy()

    return optimizer, step


def test_laprop_with_adaptive_clipping_matches_worked_values():
    _, step = make("laprop", adaptive_clip=0.3)
    np.testing.assert_allclose(step(6, 8)[1], [2.9, 3.9], atol=1e-5)
    np.testing.assert_allclose(step(0.3, -0.4)[1], [2.829089, 3.876174], atol=1e-5)


def test_adaptive_clipping_holds_each_weight_to_its_own_norm():
    scope, module, rng = Scope(), tf.Module(), np.random.default_rng(0)
    shapes = [(2, 3), (4,), (6,), (), (4,), (3, 2), (5,)]
    values = [rng.normal(size=shape) * 10.0 ** (index - 5) for index, shape in enumerate(shapes)]
    module.weights = [scope.variable(f"w{i}", value) for i, value in enumerate(values)]
    optimizer = Optimizer(
        scope / "test", [module], 0.0, OptimizerConfig("adam", 1, 0, 0.3, 0, 0, *BETAS)
    )
    gradients = {id(weight): 0.1 * rng.normal(size=weight.shape) for weight in module.weights}
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(weight * gradients[id(weight)]) for weight in module.weights)
    optimizer.step(tape, loss)
    for weight, mean in zip(
        optimizer.weights, tf.split(optimizer.mean, optimizer.sizes), strict=True
    ):
        gradient, limit = np.ravel(gradients[id(weight)]), 0.3 * max(1e-3, np.linalg.norm(weight))
        expected = gradient * min(1, limit / np.linalg.norm(gradient))
        np.testing.assert_allclose(mean, 0.1 * expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
def test_clipped_adam_equals_keras(dtype):
    _, step = make(clip=1, dtype=dtype)
    weight = keras.Variable([3.0, 4.0])
    reference = keras.optimizers.Adam(0.1, epsilon=1e-20, global_clipnorm=1)
    for gradient in np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32):
        reference.apply([tf.constant(gradient)], [weight])
        np.testing.assert_allclose(step(*gradient)[1], weight.numpy(), atol=1e-4)


def test_shrinking_ignores_the_rate_and_warm_up_scales_it():
    np.testing.assert_allclose(make(shrink=0.5)[1](0, 0)[1], [1.5, 2])
    np.testing.assert_allclose(make(warmup=10)[1](1, -1)[1], [2.99, 4.01], atol=1e-5)


def test_a_non_finite_step_is_skipped_counted_and_halves_the_loss_scale():
    optimizer, step = make(shrink=0.5, dtype=tf.float16)
    metrics, weight = step(np.inf, 1)
    np.testing.assert_array_equal(weight, [3, 4])
    assert (metrics["test/skipped"], metrics["test/failing"]) == (1, 1)
    assert optimizer.loss_scale == 2**14
    metrics, weight = step(1, 1)
    np.testing.assert_allclose(weight, [1.4, 1.9], atol=1e-5)
    assert (metrics["test/skipped"], metrics["test/failing"]) == (1, 0)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
@pytest.mark.parametrize("shape", [(40, 16), (3, 16, 40)])
def test_orthogonalizing_keeps_singular_vectors_and_levels_their_values(shape, dtype):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    matrices = np.float32(left * np.geomspace(1e-6, 2e-8, 16) @ right)
    inner = left.swapaxes(-1, -2) @ orthogonalize(matrices, dtype).numpy() @ right.swapaxes(-1, -2)
    values = np.diagonal(inner, 0, -2, -1)
    assert 0.65 < values.min() < values.max() < 1.22
    np.testing.assert_allclose(inner, values[..., None] * np.eye(16), atol=0.08)


def test_muon_may_be_for_some_modules_only():
    scope = Scope()
    layers = [Dense(scope / name, 16, 16, "glorot", bias=False) for name in "ab"]
    optimizer = Optimizer(scope / "test", layers, 0.1, load_config([]).optimizer, muon=layers[:1])
    before, slope = [x.kernel.numpy() for x in layers], np.float32(np.eye(16) + 0.01)
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(slope * x.kernel) for x in layers)
    optimizer.step(tape, loss)
    orthogonal, signs = (old - x.kernel.numpy() for old, x in zip(before, layers, strict=True))
    assert orthogonal[0, 0] > 0.1 > 10 * abs(orthogonal[0, 1])
    np.testing.assert_allclose(signs, 0.1, rtol=1e-3)


def test_muon_moves_matrices_along_their_momentum_and_leaves_the_rest_to_adam():
    scope, module, rng = Scope(), tf.Module(), np.random.default_rng(0)
    shapes = {"convolution": (2, 2, 9, 16), "thin": (36, 2)}
    module.weights = [scope.variable(name, np.zeros(shape)) for name, shape in shapes.items()]
    config = OptimizerConfig("adam", 1e-20, 0, 0, 0, 0, *BETAS)
    optimizer = Optimizer(scope / "test", [module], 0.1, config, muon=True)
    first, second = rng.normal(size=(2, 36, 16)).astype(np.float32)
    for gradient in (first, np.nan * first, second):
        with tf.GradientTape() as tape:
            kernel, thin = module.weights
            loss = tf.reduce_sum(tf.reshape(kernel, [36, 16]) * gradient) + 7 * tf.reduce_sum(thin)
        optimizer.step(tape, loss)
    steps = orthogonalize(first) + orthogonalize(0.081 * first + 0.19 * second)
    np.testing.assert_allclose(tf.reshape(kernel, [36, 16]), -0.1 * 0.5 * 6 * steps, atol=1e-5)
    np.testing.assert_allclose(thin, -0.2, atol=1e-5)


def test_moments_pool_all_batches_and_ignore_nan():
    batches = np.random.default_rng(0).normal([5e3, 0], [1e3, 1e-3], (6, 50, 2)).astype(np.float32)
    batches += np.arange(6, dtype=np.float32)[:, None, None] * [500, 1e-3]
    moments = Moments(Scope(), 2)
    for batch in [*batches, np.full((50, 2), np.nan, np.float32)]:
        moments.update(tf.constant(batch))
    np.testing.assert_allclose(moments.mean, batches.mean((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(moments.std, batches.std((0, 1)), rtol=1e-4)


def test_reward_scale_is_the_mean_size_of_non_zero_rewards():
    scale = RewardScale(Scope())
    scale.update(tf.zeros([4]))
    assert scale.value == 1
    scale.update(tf.constant([0.0, 0, 0, 6]))
    scale.update(tf.constant([0.0, -1, 2, 0]))
    np.testing.assert_allclose(scale.value, 3)


def test_magnitude_and_spread_follow_their_recurrences():
    np.testing.assert_allclose(Magnitude(Scope(), 0.5)(tf.constant([-2.0, 4])), [-1, 2])
    np.testing.assert_allclose(Magnitude(Scope(), 1)(tf.constant([-2.0, 4])), [-2, 4])
    spread, values = Spread(Scope()), tf.range(101.0)
    np.testing.assert_allclose([spread(values), spread(values)], [1, 1.791], rtol=1e-5)


def test_adam_takes_its_betas_from_the_config():
    _, step = make(betas=(0.5, 0.75))
    step(1, 2)
    # The corrected means are (7/3, -2/3), and the corrected squares (39/7, 4).
    expected = [2.9 - 0.1 * (7 / 3) / (39 / 7) ** 0.5, 3.9 + 0.1 / 3]
    np.testing.assert_allclose(step(3, -2)[1], expected, atol=1e-5)
