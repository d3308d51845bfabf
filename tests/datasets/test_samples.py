"""Real public datasets, against figures that were measured without tfwm."""

from pathlib import Path

import numpy as np
import pytest

from tfwm.datasets.load import load_dataset

SAMPLES = Path(__file__).parents[2].parent / "shared" / "data"

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason=f"no sample datasets in {SAMPLES}")


@pytest.mark.parametrize(
    ("path", "format", "episodes", "steps", "mean_return", "terminations"),
    [
        ("d3rlpy/pendulum_replay.h5", "d3rlpy", 498, 99_502, -183.44, 0),
        ("d3rlpy/pendulum_random.h5", "d3rlpy", 498, 99_502, -1229.50, 0),
        ("d3rlpy/cartpole_replay.h5", "d3rlpy", 1240, 98_760, 79.70, 1045),
        ("d3rlpy_v110/cartpole_v1.1.0.h5", "d3rlpy", 1582, 99_866, 63.114, 1448),
        ("stable_baselines/expert_pendulum.npz", "stable_baselines", 100, 20_000, -149.87, 0),
        ("stable_baselines/expert_cartpole.npz", "stable_baselines", 100, 49_527, 495.27, 1),
        ("imitation/pendulum_rollouts.npz", "imitation", 56, 11_200, -189.40, 0),
        ("imitation/cartpole_rollouts.npz", "imitation", 57, 26_964, 473.05, 42),
        ("pusht/pusht.zarr", "diffusion_policy", 206, 25_650, None, 0),
        ("dreamer_stickman", "dreamer", 1, 500, 845.75, 0),
        ("dreamer_walker", "dreamer", 3, 1500, 46.15, 0),
        ("lerobot", "lerobot", 5, 2096, 1.0, 0),
        ("rlds_bridge", "rlds", 25, 250, 0, 0),
        ("minari", "minari", 25, 6729, 802.81, 0),
        ("d4rl/push_ball_expert.hdf5", "d4rl", 100, 50_000, 181.60, 0),
    ],
)
def test_published_figures(path, format, episodes, steps, mean_return, terminations):
    dataset = load_dataset(SAMPLES / path)
    assert (dataset.format, dataset.episodes, dataset.steps) == (format, episodes, steps)
    assert dataset.mean_return == pytest.approx(mean_return, abs=0.005)
    assert dataset._table.column("is_terminal").sum() == terminations


@pytest.mark.parametrize(
    "path",
    [
        "d3rlpy/pendulum_replay.h5",
        "d3rlpy/pendulum_random.h5",
        "stable_baselines/expert_pendulum.npz",
        "imitation/pendulum_rollouts.npz",
    ],
)
def test_every_pendulum_step_obeys_its_equations(path):
    dataset = load_dataset(SAMPLES / path)
    rows = dataset._table.columns
    cos, sin, speed = rows["obs"][:-1].T
    torque, taken = rows["action"][1:, 0], ~rows["is_first"][1:]
    cost = np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(rows["reward"][1:][taken], -cost[taken], atol=1e-4)
    seen = taken & ~rows["is_padding"][1:]
    next_speed = np.clip(speed + 0.05 * (15 * sin + 3 * torque), -8, 8)
    np.testing.assert_allclose(rows["obs"][1:, 2][seen], next_speed[seen], atol=1e-4)
    assert dataset.spaces.episode_length == 200


def test_the_tclab_log():
    heaters = ["Heater 1 (%)", "Heater 2 (%)"]
    sensors = ["Temperature 1 (degC)", "Temperature 2 (degC)"]
    path = SAMPLES / "tclab/data.csv"
    dataset = load_dataset(path, observation=sensors, action=heaters, time="Time (sec)")
    assert (dataset.episodes, dataset.steps, dataset.mean_return) == (1, 599, None)
    np.testing.assert_allclose(dataset._table.columns["obs"][0], [20.83, 19.93])
