"""Weights alone, in an HDF5 file as Keras's callbacks expect."""

import json
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.config.keys import to_settings
from tfwm.config.registry import method_of
from tfwm.core.errors import UsageError
from tfwm.core.files import atomic_write
from tfwm.core.migrations import FORMAT_VERSION, advice_on_misfit, upgrade_weights
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import refuse_other_format
from tfwm.datasets.fields import reading
from tfwm.datasets.hdf5 import open_self_contained
from tfwm.train.state import TrainingState

# Under another value of these keys, weights of the same shapes would mean something else.
_MEANING = (
    *("method", "action_repeat", "normalize_reward", "observation.normalize"),
    *("network.activation", "rssm.boost_action", "world_model.reward_head"),
    *("actor_critic.critic_head", "actor_critic.distribution", "offline.relative"),
    *("diffusion.levels", "diffusion.schedule", "diffusion.predict", "flow.predict"),
)


def save_weights(state: TrainingState, path: Path) -> None:
    assembly = state.assembly
    # Flat, since a name may also begin other names.
    arrays = {name.replace("/", "."): x for name, x in assembly.stored_weights().items()}
    # From version 1.10, HDF5 keeps checksums of its own structures, though not of the values.
    with atomic_write(path) as target, h5py.File(target, "w", libver=("v110", "v110")) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["checksum"] = _checksum(arrays)
        file.attrs["config"] = np.bytes_(json.dumps(_meaning(assembly)))
        file.attrs["unshown_effects"] = np.bytes_(json.dumps(state.provenance.unshown_effects))
        file.update(arrays)


def load_weights(state: TrainingState, path: Path) -> None:
    """Assigns every variable, or none. The verdict on their log comes with them."""
    weights, stored, verdict = _read(path)
    assembly = state.assembly.suited_to(weights)
    for key, value in _meaning(assembly).items():
        if stored.get(key, value) != value:
            raise UsageError(
                f"{path} was saved with {key} {stored[key]}, and this agent has {value}. Make the "
                "agent as that one was made."
            )
    try:
        assembly.set_weights(weights, str(path))
    except UsageError as error:
        raise UsageError(f"{error}{advice_on_misfit(weights)}") from None
    state.assembly, state.provenance.unshown_effects = assembly, verdict


def _meaning(assembly: Assembly) -> dict[str, object]:
    method, settings = method_of(assembly.config), to_settings(assembly.config)
    sections = ("", "observation", *(method.sections or ()))
    meaning = {key: settings[key] for key in _MEANING if key.rpartition(".")[0] in sections}
    meaning["method"] = settings["method"].rpartition(":")[2]  # Its file may have moved.
    return meaning


def _read(path: Path) -> tuple[dict[str, Array], dict[str, Any], dict[str, str]]:
    foreign = "a file from save_weights"
    if not path.is_symlink() and not path.is_file():
        raise UsageError(f"{path} is not {foreign}: there is no such file.")
    with reading(path):
        refuse_other_format(path, b"\x89HDF", foreign)
    with open_self_contained(path) as file, reading(path):
        if "format_version" not in file.attrs:
            raise UsageError(f"{path} is not {foreign}: it has no format_version.")
        arrays = {name: file[name][()] for name in file}
        weights = {name.replace(".", "/"): value for name, value in arrays.items()}
        weights = upgrade_weights(weights, file.attrs["format_version"], path)
        if "checksum" in file.attrs and file.attrs["checksum"] != _checksum(arrays):
            raise UsageError(
                f"{path} is damaged: its weights do not match their checksum. Copy or save it "
                "again. If you edited them on purpose, delete the file's 'checksum' attribute."
            )
        stored, verdict = (
            json.loads(file.attrs.get(x, "{}")) for x in ("config", "unshown_effects")
        )
        return weights, stored, verdict


def _checksum(arrays: dict[str, Array]) -> int:
    checksum = 0
    for name, value in sorted(arrays.items()):
        checksum = zlib.crc32(value.tobytes(), zlib.crc32(name.encode(), checksum))
    return checksum
