"""HDF5 files, whether datasets or weights, must be whole and must keep to themselves."""

from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from tests.datasets.test_readers import d3rlpy_0, d3rlpy_2, d4rl, minari, robomimic
from tfwm.api.weight_files import load_weights, save_weights
from tfwm.config.loading import load_config
from tfwm.core.errors import UsageError
from tfwm.datasets.load import load_dataset
from tfwm.storage.provenance import Provenance

WEIGHTS = {"actor/kernel": np.arange(12, dtype="f4").reshape(3, 4), "count": np.array(7)}


class StubAssembly:
    config, tasks, weights = load_config([], {}), (), WEIGHTS

    def suited_to(self, weights):
        return self

    def stored_weights(self):
        return self.weights

    def set_weights(self, weights, source):
        self.weights = weights


def stub_state():
    return SimpleNamespace(assembly=StubAssembly(), provenance=Provenance())


def read_weights(path):
    load_weights(state := stub_state(), path)
    return state.assembly.weights


def weights(folder):
    save_weights(stub_state(), folder / "agent.weights.h5")
    return folder / "agent.weights.h5"


def external_link(file, name, other, values):
    file[name] = h5py.ExternalLink(str(other), "values")


def soft_link_to_external_link(file, name, other, values):
    file["far"] = h5py.ExternalLink(str(other), "/")
    file[name] = h5py.SoftLink("/far/values")


def external_storage(file, name, other, values):
    values.tofile(other)
    file.create_dataset(name, values.shape, values.dtype, external=[(other, 0, values.nbytes)])


def virtual_dataset(file, name, other, values):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource(str(other), "values", values.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    "redirect", [external_link, soft_link_to_external_link, external_storage, virtual_dataset]
)
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (d4rl, "observations"),
        (d3rlpy_0, "rewards"),
        (d3rlpy_2, "actions_1"),
        (robomimic, "data/demo_9/obs/arm"),
        (minari, "episode_9/rewards"),
        (weights, "actor.kernel"),
    ],
)
def test_a_file_that_reads_another_is_refused(tmp_path, write, name, redirect):
    path = write(tmp_path)
    with h5py.File(path / "data/main_data.hdf5" if write is minari else path, "r+") as file:
        values = file[name][()]
        del file[name]
        with h5py.File(tmp_path / "other", "w") as other:
            other["values"] = values
        redirect(file, name, tmp_path / "other", values)
    with pytest.raises(UsageError, match="could read any file on this machine"):
        (read_weights if write is weights else load_dataset)(path)


def test_links_and_views_within_the_file_are_read(tmp_path):
    with h5py.File(path := d4rl(tmp_path), "r+") as file:
        file.move("rewards", "values")
        virtual_dataset(file, "view", ".", file["values"][()])
        file["rewards"] = h5py.SoftLink("/view")
    assert load_dataset(path).mean_return == pytest.approx(887 / 3)


def test_a_missing_filter_is_not_called_damage(tmp_path):
    with h5py.File(path := d4rl(tmp_path, rewards=None), "r+") as file:
        options = {"chunks": (8,), "compression": 511, "allow_unknown_filter": True}
        file.create_dataset("rewards", (8,), "f4", **options).id.write_direct_chunk((0,), b"1234")
    with pytest.raises(UsageError, match=r"'rewards' .* not installed, the HDF5 filter 511"):
        load_dataset(path)


def test_damaged_weights_are_never_read_as_other_weights(tmp_path):
    whole = (path := weights(tmp_path)).read_bytes()
    refused = 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            np.testing.assert_equal(read_weights(path), WEIGHTS)
        except UsageError:
            refused += 1
    assert refused >= WEIGHTS["actor/kernel"].nbytes / 3


def test_weights_without_a_checksum_are_read(tmp_path):
    with h5py.File(path := weights(tmp_path), "r+") as file:
        del file.attrs["checksum"]
    np.testing.assert_equal(read_weights(path), WEIGHTS)
