"""The pure maths, against numbers worked out in float64 from the papers' formulas."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tfwm.offline import diffusion, flow, objectives, search
from tfwm.offline.anchor import Frame
from tfwm.offline.objectives import expectile_loss, expectile_weights, gradient_penalty, info_nce
from tfwm.offline.ranking import Mixture
from tfwm.offline.trained import warm_decay
from tfwm.ops.noise import Noise

COSINE = diffusion.signal_shares("cosine", 5)


def close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


def noise(rows):
    return Noise.from_seed(0).expand(rows)


def betas(signal):
    return 1 - signal[1:] / signal[:-1]


def bowl(centres, steepness=1.0):
    """An energy whose minimum is at `centres` [B, D]."""
    centres = tf.constant(centres, tf.float32)[:, None]
    return lambda x: steepness * tf.reduce_sum(tf.square(x - centres), -1)


def test_schedules():
    close(betas(COSINE), [0.101294, 0.279544, 0.473635, 0.724052, 0.999])
    close(COSINE, [1, 0.898706, 0.647478, 0.340810, 0.094046, 0.000094])
    long = betas(diffusion.signal_shares("cosine", 100))
    close(long[[0, 49, 98]], [0.000631, 0.030593, 0.749939])
    vp = betas(diffusion.signal_shares("vp", 5))
    close(vp, [0.195875, 0.458818, 0.635781, 0.754878, 0.835031])


def test_ddpm_coefficients():
    path = diffusion.reverse_path(COSINE, 5, eta=1)
    assert path.levels.tolist() == [5, 4, 3, 2, 1]
    close(path.clean[::-1], [1, 0.751749, 0.578157, 0.466573, 0.306391])
    close(path.noisy[::-1], [0, 0.243894, 0.387988, 0.382224, 0.028651])
    close(path.std[::-1] ** 2, [0, 0.080325, 0.253291, 0.526835, 0.905134])


def test_ddim_starts_at_the_noisiest_level_and_adds_no_noise():
    path = diffusion.reverse_path(diffusion.signal_shares("cosine", 100), 4, eta=0)
    assert path.levels.tolist() == [100, 75, 50, 25]
    assert not path.std.any()


@pytest.mark.parametrize(
    ("x", "error", "clean", "ddpm", "ddim"),
    [(0.5, 0.2, 0.578324, 0.528356, 0.584101), (0.9, -0.5, 2.237028, 0.927346, 1.035901)],
    ids=["inside", "clipped"],
)
def test_one_reverse_step(x, error, clean, ddpm, ddim):
    signal = tf.constant(COSINE, tf.float32)
    close(diffusion.restore(x, error, signal[3]), clean)
    close(diffusion.corrupt(clean, error, signal[3]), x)

    def from_level_three(eta):
        path = diffusion.Path(*(part[2:3] for part in diffusion.reverse_path(COSINE, 5, eta)))
        start = tf.fill([2, 20000, 1], x)
        clip = Frame(0.0, 1.0).clip
        return diffusion.denoise(
            lambda x, level: clip(diffusion.restore(x, error, signal[level])), start, path, noise(2)
        ).numpy()

    close(from_level_three(eta=0), ddim)
    samples = from_level_three(eta=1)
    close([samples.mean(), samples.var()], [ddpm, 0.253291], atol=0.01)


def test_the_averages_decay_warms_up_to_its_limit():
    updates = tf.constant([1, 10, 1000])
    close(warm_decay(updates, 0.9999), [0.405396, 0.834440, 0.994381])
    close(warm_decay(updates, 0.9), [0.405396, 0.834440, 0.9])


@pytest.mark.parametrize(
    ("expectile", "loss"), [(0.5, 1.425), (0.7, 1.655), (0.8, 1.770), (0.9, 1.885)]
)
def test_expectile_loss(expectile, loss):
    close(np.mean(expectile_loss(tf.constant([-2, -0.5, 0, 1, 3]), expectile)), loss)


def test_expectile_resampling():
    weights = expectile_weights(tf.constant([1.0, 3, 2, 0]) - 1.5, 0.7)
    close(weights / np.sum(weights), [0.15, 0.35, 0.35, 0.15])


def test_quantile_and_exponential_losses():
    advantages = tf.constant([-2, -0.5, 0, 1, 3])
    close(objectives.quantile_loss(advantages, 0.7), [0.6, 0.15, 0, 0.7, 2.1])
    close(objectives.exponential_loss(advantages, 0.5), [1.367879, 1.028801, 1, 1.148721, 2.981689])


@pytest.mark.parametrize("name", ["expectile", "quantile", "exponential"])
def test_resampling_weights_are_the_gradient_over_the_advantage(name):
    loss, weights = (getattr(objectives, f"{name}_{part}") for part in ("loss", "weights"))
    advantages = tf.constant([-1000, -2, -0.5, 0.1, 3])
    with tf.GradientTape() as tape:
        tape.watch(advantages)
        losses = loss(advantages, 0.7)
    ratios = tape.gradient(losses, advantages) / advantages / weights(advantages, 0.7)
    close(ratios, {"expectile": 2, "quantile": 1, "exponential": 0.7}[name], atol=1e-4)
    assert np.isfinite(loss(tf.constant(1000.0), 0.7))
    assert 0 < weights(tf.constant([0.0]), 0.7) < np.inf


def test_sharp_exponential_weights_pick_the_best():
    weights = objectives.exponential_weights(tf.constant([0.5, 2, -1]), 100.0)
    close(weights / tf.reduce_sum(weights), [0, 1, 0], atol=1e-6)


def test_the_bellman_loss_trains_the_estimates_and_not_the_target():
    estimates, value = tf.Variable([[1.0, 0], [3, 4]]), tf.Variable([4.0, 9])
    with tf.GradientTape() as tape:
        target = objectives.bellman_target(tf.constant([1.0, 2]), tf.constant([0.5, 0]), value)
        loss = objectives.bellman_loss(estimates, target)
    close(loss, [2, 4])
    to_estimates, to_value = tape.gradient(loss, [estimates, value])
    close(to_estimates, [[-2, -2], [0, 2]])
    assert to_value is None


@pytest.mark.parametrize(
    ("predict", "gaps"), [("velocity", (2.65, 2.55)), ("action", (1.65, 1.55))]
)
def test_flow_matching_regresses_on_the_straight_line(predict, gaps):
    gain, start, end = tf.Variable(2.0), tf.constant([1.0, -1]), tf.constant([0.2, 0.6])
    with tf.GradientTape() as tape:
        errors = flow.flow_errors(lambda x, time: gain * x + time, start, end, 0.25, predict)
    # The point is (0.8, -0.6), the output (1.85, -0.95), and the line's velocity (-0.8, 1.6).
    close(errors, np.square(gaps))
    close(tape.gradient(errors, gain), 2 * np.dot(gaps, [0.8, 0.6]))


def test_heading_for_a_predicted_end_arrives_there():
    velocity = flow.heading(lambda x, time: 0.5)
    close(velocity(0.2, 0.25), 0.4)
    close(flow.integrate(velocity, tf.constant([-3.0, 2]), 4), 0.5)


def test_euler_steps_start_at_time_zero_and_end_at_one():
    close(flow.integrate(lambda x, time: x, tf.ones(1), 10), 1.1**10)
    close(flow.integrate(lambda x, time: time, tf.zeros(1), 4), (0.25 + 0.5 + 0.75) / 4)


def test_a_mixtures_density_and_samples():
    weights, means = np.array([0.25, 0.75]), np.array([[-2, 1], [2, 0]])
    stds, points = np.array([[0.1, 0.5], [0.3, 2]]), np.array([[-2, 0], [1.5, 3], [0, 0]])
    mixture = Mixture(*(tf.constant([x], tf.float32) for x in (np.log(3 * weights), means, stds)))
    density = stats.norm.pdf(points[:, None], means, stds).prod(-1) @ weights
    close(mixture.log_density(tf.constant([points], tf.float32))[0], np.log(density), atol=1e-4)
    samples = mixture.sample(20000, noise(1))[0][0].numpy()
    for part, side in enumerate([samples[samples[:, 0] < 0], samples[samples[:, 0] > 0]]):
        close(len(side) / 20000, weights[part], atol=0.01)
        close([side.mean(0), side.std(0)], [means[part], stds[part]], atol=0.05)


def test_info_nce():
    energies = tf.constant([[0.5, 1, 2, -0.5], [3, 3, 3, 3], [100, 0, 100, 100]])
    with tf.GradientTape() as tape:
        tape.watch(energies)
        loss = info_nce(energies)
    gradient = tape.gradient(loss, energies)
    close(loss, [1.514675, np.log(4), 100])
    close(gradient[0], [0.780120, -0.133364, -0.049062, -0.597695])
    close(gradient[2], [1, -1, 0, 0])  # It does not saturate.


def test_gradient_penalty():
    close(gradient_penalty(tf.constant([[[0.5, -2], [0.3, 0.4], [3, 1]]])), [1.666667])


def test_langevin_rates():
    steps = [0, 1, 25, 50, 98, 99]
    slow, fast = search.langevin_rates(0.1, 100), search.langevin_rates(0.5, 100)
    close(slow[steps], [0.1, 0.0979902, 0.0558763, 0.0245051, 0.0000202, 0.00001], 1e-7)
    close(fast[steps], [0.5, 0.4899502, 0.2793637, 0.1224951, 0.0000610, 0.00001], 1e-7)


@pytest.mark.parametrize(
    ("start", "limit", "end"),
    [(0.2, 0.5, 0.05), (0.2, 0.1, 0.1), (-0.9, 0.5, -1)],
    ids=["free", "step clipped", "box clipped"],
)
def test_one_langevin_step(monkeypatch, start, limit, end):
    monkeypatch.setattr(Noise, "normal", lambda *_: 0.5)
    start, rates = tf.fill([1, 1, 1], start), np.array([0.1])
    close(search.langevin(lambda x: 2 * x[..., 0], start, rates, noise(1), std=1, limit=limit), end)


def test_langevin_uses_each_rate_once():
    start, rates = tf.zeros([1, 1, 1]), np.array([0.1, 0.02, 0.003])
    end = search.langevin(lambda x: 2 * x[..., 0], start, rates, noise(1), std=0, limit=1)
    close(end, -0.123)


def test_resampling_follows_each_rows_probabilities():
    probabilities = np.float32([[0.5, 0, 0.1, 0.4, 0], [0, 0.2, 0, 0, 0.8]])
    drawn = search.resample(tf.tile(probabilities, [2000, 1]), noise(4000)).numpy()
    shares = np.array([np.bincount(drawn[row::2].ravel(), minlength=5) / 1e4 for row in (0, 1)])
    close(shares, probabilities, atol=0.02)
    assert not shares[probabilities == 0].any()


def test_derivative_free_search_finds_each_rows_minimum_within_the_box():
    energy = bowl([[0.3, -0.6], [-0.8, 0.1], [1.5, 0.5]], steepness=200)
    found = search.derivative_free(energy, search.uniform(noise(3), 64, 2), 7, noise(3))
    best = search.choose(energy, found, noise(3), sample=False)
    close(best, [[0.3, -0.6], [-0.8, 0.1], [1, 0.5]], atol=0.02)
    assert np.abs(found).max() == 1


def test_sampling_among_candidates_follows_the_softmax():
    candidates = tf.tile([[[0.0], [1.0]]], [4000, 1, 1])
    drawn = search.choose(lambda x: np.log(3) * x[..., 0], candidates, noise(4000), sample=True)
    close(np.mean(drawn), 0.25, atol=0.02)
