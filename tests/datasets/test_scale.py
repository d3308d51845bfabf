"""No column of a large dataset has to fit in memory."""

import tracemalloc

import numpy as np
import pytest
import zarr
from gymnasium.spaces import Box

from tests.datasets.test_readers import hdf5, npz
from tfwm.datasets import columns
from tfwm.datasets.dataset import Dataset, conform
from tfwm.datasets.load import load_dataset
from tfwm.envs.gym_spaces import describe_spaces
from tfwm.envs.options import EnvOptions

STEPS, WIDTH = 20_000, 200
OBS = np.arange(STEPS, dtype=np.float32)[:, None]
ACTIONS = np.broadcast_to(OBS / STEPS, (STEPS, WIDTH))
ENDS = np.arange(STEPS) % 100 == 99
FLAT = {"observations": OBS, "actions": ACTIONS, "rewards": OBS, "terminals": ENDS}


def d4rl(folder):
    return hdf5(folder / "data.h5", FLAT)


def d3rlpy_0(folder):
    return hdf5(folder / "data.h5", FLAT | {"episode_terminals": ENDS})


def column_major_npz(folder):
    actions = np.asfortranarray(ACTIONS)
    return npz(folder / "data.npz", states=OBS, actions=actions, traj_lengths=[STEPS])


def dreamer(folder):
    return npz(folder / "data.npz", state=OBS, action=np.roll(ACTIONS, 1, axis=0), reward=OBS)


def diffusion_policy(folder):
    root = zarr.open_group(folder, mode="w", zarr_format=2)
    for name, array in {"data/state": OBS, "data/action": ACTIONS}.items():
        root.create_array(name, data=array, chunks=(200, array.shape[1]))
    root.create_array("meta/episode_ends", data=np.array([STEPS]))
    return folder


@pytest.fixture
def peak(monkeypatch):
    monkeypatch.setattr(columns, "SPILL_BYTES", 2**20)
    monkeypatch.setattr(columns, "SLAB_VALUES", 2**16)

    def measure(function):
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.mark.parametrize("write", [d4rl, d3rlpy_0, column_major_npz, dreamer, diffusion_policy])
def test_actions_are_read_and_fitted_outside_memory(tmp_path, peak, write):
    path = write(tmp_path)
    spaces = describe_spaces(Box(0, STEPS, (1,)), Box(-0.5, 0.5, (WIDTH,)), EnvOptions())
    dataset, used = peak(lambda: conform(load_dataset(path), spaces, "demos", "the task"))
    assert used < ACTIONS.nbytes / 3
    rows = dataset._table.columns
    taken = np.flatnonzero(~rows["is_first"])
    expected = rows["obs"][taken - 1, 0] / STEPS * (0.5 if write is dreamer else 1)
    np.testing.assert_allclose(rows["action"][taken, -1], expected.clip(max=0.5), atol=1e-6)


def test_many_columns_share_one_allowance(peak):
    fields = {f"sensor{number}": ACTIONS[:, :10] for number in range(20)}
    dataset, used = peak(lambda: Dataset.from_arrays(fields, OBS))
    assert dataset.steps == STEPS
    assert used < ACTIONS.nbytes / 3
