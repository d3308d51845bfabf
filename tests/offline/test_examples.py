"""Windows to examples at episode boundaries, and acting in chunks."""

import numpy as np
import pytest
import tensorflow as tf

from tfwm.contracts import Batch, Shapes
from tfwm.offline.action_chunks import chunk_controller
from tfwm.offline.examples import augment, decisions, outcomes
from tfwm.ops.noise import Noise


def windows(*patterns):
    """A letter a row: `f` is first, `t` terminal, `p` padding. Row t's action and reward are t."""
    letters = np.array([list(pattern) for pattern in patterns])
    rows = tf.tile([tf.range(letters.shape[1], dtype=tf.float32)], [len(patterns), 1])
    flags = [tf.constant(letters == letter) for letter in "ftp"]
    return Batch({"vector": rows[..., None]}, tf.stack([rows, -rows], -1), rows, *flags)


def test_chunks_start_at_row_one_and_repeat_an_episodes_last_action():
    data = decisions(windows("....", "f...", "..pf", ".tf.", "tf.."))
    assert data.valid.numpy().tolist() == [True, True, True, True, False]
    assert not data.observation["vector"].numpy().any()
    assert data.chunk[:4].numpy().tolist() == [
        [1, -1, 2, -2, 3, -3],
        [1, -1, 2, -2, 3, -3],
        [1, -1, 2, -2, 2, -2],
        [1, -1, 1, -1, 1, -1],
    ]


@pytest.mark.parametrize(
    ("pattern", "reward", "discount"),
    [
        ("....", 2, 0.25),
        ("...f", 2, 0.25),  # A time limit bootstraps from its final observation.
        ("...t", 2, 0.25),  # The task ends after the executed steps.
        ("..tf", 2, 0),
        (".tf.", 1, 0),
    ],
)
def test_returns_stop_at_a_termination_only(pattern, reward, discount):
    result = outcomes(windows(pattern), steps=2, gamma=0.5)
    assert result.valid
    assert (result.reward, result.discount) == (reward, discount)


def test_a_reward_shift_is_for_the_steps_that_were_taken():
    result = outcomes(windows("....", ".tf."), steps=2, gamma=0.5, shift=-3)
    assert result.reward.numpy().tolist() == [-2.5, -2]


@pytest.mark.parametrize("pattern", ["..pf", ".pf.", "..f.", ".f..", "tf..", ".ft."])
def test_an_unseen_outcome_does_not_count(pattern):
    assert not outcomes(windows(pattern), steps=2, gamma=0.5).valid


def test_each_image_is_shifted_on_its_own():
    images = np.zeros((32, 2, 16, 16, 1), np.float32)
    images[:, :, 8, 8] = 1
    batch = windows(*[".."] * 32)._replace(observation={"image": tf.constant(images)})
    shifted = augment(batch, Noise.from_seed(0).expand(32), 0.1).observation["image"]
    places = np.argwhere(shifted)[:, 2:4].reshape(32, 2, 2)
    assert (places.min(), places.max()) == (5, 11)
    assert (places[:, 0] != places[:, 1]).any()


@pytest.mark.parametrize("std", [0, 0.3])
def test_each_vector_entry_gets_noise_of_its_own(std):
    batch = windows(*[".."] * 2000)._replace(observation={"vector": tf.ones([2000, 2, 3])})
    noisy = augment(batch, Noise.from_seed(0).expand(2000), std)
    entries = noisy.observation["vector"].numpy().reshape(2000, 6)
    np.testing.assert_allclose(entries.mean(0), 1, atol=0.1 * std)
    np.testing.assert_allclose(np.cov(entries.T), std**2 * np.eye(6), atol=0.1 * std**2)
    np.testing.assert_array_equal(noisy.action, batch.action)


def test_each_row_renews_its_chunk_when_its_own_is_spent():
    calls = []

    def predict(observation, noise):
        calls.append(round(float(observation["vector"][0, 0]) * 10))
        return observation["vector"] + [0.01, 0.02, 0.03, 0.04]

    controller = chunk_controller(predict, Shapes(1, None, 1, (), (0.9,)), execute=3)
    carry, taken = controller.initial(2), []
    for step in range(5):
        if step == 1:  # The second row starts another episode.
            carry = carry._replace(position=carry.position * [1, 0])
        action, carry = controller.act(carry, {"vector": tf.fill([2, 1], step / 10)}, None, None)
        taken.append(action[:, 0])
    expected = [[0.01, 0.02, 0.03, 0.31, 0.32], [0.01, 0.11, 0.12, 0.13, 0.41]]
    np.testing.assert_allclose(np.transpose(taken), expected, atol=1e-6)
    assert calls == [0, 1, 3, 4]
