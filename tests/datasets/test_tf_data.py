import gymnasium
import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tfwm.datasets.dataset import split


def recorded(seed):
    """Episodes that terminate, time out and break off, with or without their last observation."""
    rng = np.random.default_rng(seed)
    seen = {"x": rng.normal(size=(30, 2)), "image": rng.integers(0, 256, (30, 16, 16), np.uint8)}
    actions, space = rng.integers(1, 3, 30), gymnasium.spaces.Discrete(4)
    if seed % 3 == 0:
        actions, space = rng.uniform(1, 2, (30, 1)), gymnasium.spaces.Box(1, 5, (1,))
    return tfwm.Dataset.from_arrays(
        seen,
        actions,
        rewards=rng.normal(size=30) if seed < 4 else None,
        terminals=np.isin(np.arange(30), [0, 11]),
        timeouts=np.isin(np.arange(30), [5, 25]),
        next_observations={key: x[::-1] for key, x in seen.items()} if seed % 2 else None,
        action_space=space,
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_dataset_comes_back_as_it_was(seed):
    data = recorded(seed) if seed < 5 else split(recorded(3), 0.4, 0)[0]
    episodes = data.as_tf_dataset()
    back = tfwm.load_dataset(episodes)
    assert len(episodes) == back.episodes == data.episodes
    assert (back.spaces, back.mean_return) == (data.spaces, data.mean_return)
    for key in data.spaces.columns:
        np.testing.assert_array_equal(back._table.column(key), data._table.column(key), key)


STEPS = {
    "observation": np.float32([[0], [1], [2]]),
    "action": np.float32([[5], [6], [7]]),
    "reward": np.float32([10, 20, 0]),
    "is_terminal": np.array([False, False, True]),
}
ONE = tf.data.Dataset.from_tensors


def test_an_action_lies_beside_the_observation_that_it_was_taken_at(caplog):
    nested = ONE(STEPS).map(lambda x: {"steps": tf.data.Dataset.from_tensor_slices(x)})
    longer = {key: x if key == "observation" else x[:2] for key, x in STEPS.items()}
    for given in (ONE(STEPS), nested, ONE(longer | {"is_terminal": [False, True]})):
        data = tfwm.load_dataset(given)
        assert data._table.column("action")[:, 0].tolist() == [0, 5, 6]
        (steps,) = data.as_tf_dataset().as_numpy_iterator()
        for key in ("observation", "reward", "is_terminal"):
            np.testing.assert_array_equal(steps[key], STEPS[key])
    assert not caplog.text
    tfwm.load_dataset(ONE(STEPS | {"reward": [0.0, 0.0, 1.0]}))
    assert "a reward in their last step" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ONE(STEPS).repeat(), "never ends"),
        (lambda: ONE(STEPS).take(0), "no episodes"),
        (lambda: ONE({"obs": [1.0], "action": [1.0]}), "It has: .*obs"),
        (lambda: ONE(STEPS | {"is_last": [True, False, True]}), "ends before"),
        (lambda: ONE(STEPS | {"observation": np.zeros([7, 1])}), "observation"),
        (lambda: ONE(STEPS).unbatch(), "one row for each step"),
    ],
)
def test_what_is_not_episodes_is_refused(make, message):
    with pytest.raises(tfwm.UsageError, match=message):
        tfwm.load_dataset(make())


def test_disturbances_go_out_and_come_back_apart_from_the_actions():
    data = tfwm.Dataset.from_arrays(
        np.zeros((2, 1)), [[0.5], [1.5]], terminals=[0, 1], disturbances=[[7, 8], [9, 10]]
    )
    (episode,) = data.as_tf_dataset().as_numpy_iterator()
    assert episode["action"][:2].tolist() == [[0.5], [1.5]]
    assert episode["disturbance"][:2].tolist() == [[7, 8], [9, 10]]
    again = tfwm.load_dataset(data.as_tf_dataset())
    assert again.spaces == data.spaces
    assert again._table.column("action")[1:].tolist() == [[0.5, 7, 8], [1.5, 9, 10]]
