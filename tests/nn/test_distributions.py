import numpy as np
import pytest
import tensorflow as tf

from tests.two_hot import two_hot_weights
from tfwm.config.loading import load_config
from tfwm.contracts import Shapes
from tfwm.nn.distributions import Symlog, TanhNormal, TruncatedNormal, TwoHot, draw, one_hot, tfd
from tfwm.nn.heads import ActionHead, ScalarHead
from tfwm.nn.layers import Style
from tfwm.nn.scope import Scope
from tfwm.ops.noise import Noise

COUNT = 40_000
NOISE = Noise.from_seed(0).expand(COUNT)
STYLE = Style("silu", "layer", "glorot")


def test_a_two_hot_likelihood_is_the_cross_entropy_of_its_weights():
    rng = np.random.default_rng(0)
    logits, values = rng.normal(size=(2, 50, 63)), 30 * rng.standard_cauchy(50).astype("float32")
    expected = (two_hot_weights(values, 63, 9, False) * tf.nn.log_softmax(logits).numpy()).sum(-1)
    head = TwoHot(tf.constant(logits, tf.float32), 9)
    np.testing.assert_allclose(head.log_prob(values), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("value", "index", "weights"),
    [
        (1, 131, [0.617329, 0.382671]),
        (-3.5, 117, [0.531368, 0.468632]),
        (100, 156, [0.7105, 0.2895]),
    ],
)
def test_raw_two_hot_interpolates_in_raw_units(value, index, weights):
    encoded = two_hot_weights([float(value)], 255, 20, raw=True)[0]
    np.testing.assert_allclose(encoded[index : index + 2], weights, atol=1e-4)


@pytest.mark.parametrize(("bins", "limit", "raw"), [(255, 20, True), (63, 9, False)])
def test_two_hot_starts_at_zero_and_decodes_what_it_encodes(bins, limit, raw):
    values = tf.constant([-700.0, -1, 0, 0.01, 3.3, 2000])
    blank = TwoHot(tf.zeros([6, bins]), limit, raw=raw)
    np.testing.assert_allclose(blank.mean(), 0, atol=1e-6)
    np.testing.assert_allclose(blank.log_prob(values), -np.log(bins), rtol=1e-5)
    fitted = TwoHot(tf.math.log(two_hot_weights(values, bins, limit, raw)), limit, raw=raw)
    np.testing.assert_allclose(fitted.mean(), values, rtol=1e-4, atol=1e-5)
    assert two_hot_weights([1e30], bins, limit, raw)[0, -1] == pytest.approx(1)


@pytest.mark.parametrize("raw", [False, True])
def test_a_target_that_is_not_a_number_spoils_only_its_own_likelihood(raw):
    likelihood = TwoHot(tf.zeros([2, 63]), 9, raw=raw).log_prob([np.nan, 1.0])
    np.testing.assert_allclose(likelihood, [np.nan, -np.log(63)], rtol=1e-6)


def test_symlog_head_works_in_symlog_units():
    head = Symlog(tf.constant([np.log(101)], tf.float32))
    np.testing.assert_allclose(head.mean(), [100], rtol=1e-5)
    np.testing.assert_allclose(head.log_prob([100.0]), [-0.918939], rtol=1e-5)


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 2.1), (0.9, 0.1), (-1.0, 0.5)])
def test_truncated_normal_agrees_with_tfps(loc, scale):
    arguments = (tf.fill([COUNT], loc), tf.fill([COUNT], scale), -1.0, 1.0)
    ours, reference = TruncatedNormal(*arguments), tfd.TruncatedNormal(loc, scale, -1.0, 1.0)
    samples = draw(ours, NOISE).numpy()
    assert np.abs(samples).max() < 1
    expected = [reference.mean(), reference.stddev()]
    np.testing.assert_allclose([samples.mean(), samples.std()], expected, atol=0.01)
    np.testing.assert_allclose(ours.entropy()[0], reference.entropy(), atol=1e-4)


def test_tanh_normal_is_a_density_with_the_entropy_it_reports():
    ours = TanhNormal(tf.fill([COUNT], 0.5), tf.fill([COUNT], 0.8))
    grid = tf.linspace(-1.0, 1.0, COUNT)
    np.testing.assert_allclose(np.exp(ours.log_prob(grid)).mean() * 2, 1, atol=1e-3)
    sampled = -np.mean(ours.log_prob(draw(ours, NOISE)))
    np.testing.assert_allclose(ours.entropy()[0], sampled, atol=0.01)


@pytest.mark.parametrize("sample", [lambda d: draw(d, NOISE), lambda d: d.sample(seed=[0, 1])])
def test_one_hot_samples_follow_the_mixture_and_pass_its_gradient(sample):
    logits = tf.Variable(np.log([0.7, 0.2, 0.1]), dtype=tf.float32)
    with tf.GradientTape() as tape:
        samples = sample(one_hot(tf.tile(logits[None], [COUNT, 1]), 0.3))
        first = tf.reduce_mean(samples[:, 0])
    assert set(np.unique(samples)) == {0, 1}
    np.testing.assert_allclose(np.mean(samples, 0), [0.59, 0.24, 0.17], atol=0.01)
    expected = 0.7 * np.array([0.21, -0.14, -0.07])
    np.testing.assert_allclose(tape.gradient(first, logits), expected, atol=1e-3)


def mixed_head(*presets):
    """Its outputs are 2 spreads, 2 centres and 3 + 4 logits."""
    shapes = Shapes(0, None, 2, (3, 4), (0.9,))
    return ActionHead(Scope(), 5, [8], shapes, load_config(presets).actor_critic, STYLE)


@pytest.mark.parametrize(
    ("presets", "floor", "at_zero"),
    [
        ([], 0.2, 1.2),
        (["dreamer_v1"], 1e-4, 5.0001),
        (["dreamer_v2"], 0.1, 1.1),
        (["dreamer_v3"], 0.1, 0.892717),
    ],
)
def test_each_recipe_has_its_own_range_of_spreads(presets, floor, at_zero):
    output = tf.constant([[-100.0, 0] + [0] * 9])
    continuous = mixed_head(*presets).distribution(output).parts[0].distribution
    scale = getattr(continuous, "normal", continuous).scale
    np.testing.assert_allclose(scale, [[floor, at_zero]], rtol=1e-5)


def test_saturation_counts_only_centres_beyond_one():
    output = tf.constant([[9, 9, *centres] + [9.0] * 7 for centres in ([0.9, -1], [3, -1.5])])
    np.testing.assert_allclose(mixed_head().saturation(output), [0, 4.25])


@pytest.mark.parametrize("method", ["dreamer_v1", "dreamer_v2", "dreamer_v3"])
def test_a_mixed_action_is_one_tfp_distribution(method):
    policy = mixed_head(method)(tf.ones([6, 5]))
    assert isinstance(policy, tfd.Distribution)
    assert (policy.batch_shape, policy.event_shape) == ([6], [9])
    for action in (policy.mode(), policy.sample(seed=[0, 1]), draw(policy, Noise(tf.range(6)))):
        np.testing.assert_array_equal(np.add.reduceat(action, [2, 5], 1), 1)
        assert np.isfinite(policy.log_prob(action)).all()
    continuous = policy.parts[0].entropy()
    np.testing.assert_allclose(policy.entropy() - continuous, np.log(12), atol=0.01)


@pytest.mark.parametrize("kind", ["normal", "symlog", "twohot", "raw_twohot", "bernoulli"])
def test_scalar_heads_are_tfp_distributions(kind):
    head = ScalarHead(Scope(), 5, [8], kind, STYLE)(tf.ones([2, 6, 5]))
    assert isinstance(head, tfd.Distribution)
    assert head.mean().shape == head.log_prob(head.sample(seed=[0, 1])).shape == [2, 6]
