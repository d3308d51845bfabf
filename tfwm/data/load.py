"""Recognises a dataset's format from its path and contents, and reads it."""

import os
from pathlib import Path
from types import ModuleType

from tfwm.core.errors import UsageError
from tfwm.data.assemble import assemble
from tfwm.data.dataset import Dataset
from tfwm.data.fields import reading
from tfwm.data.readers import (
    d3rlpy,
    d4rl,
    diffusion_policy,
    dppo,
    dreamer,
    imitation,
    lerobot,
    minari,
    robomimic,
    run,
    stable_baselines,
)
from tfwm.data.readers.containers import Container, open_hdf5, open_npz

# A file's format is that of the first of these fields that it has.
HDF5_FIELDS = {
    "episode_0": minari,
    "data": robomimic,
    "num_episodes": d3rlpy,
    "episode_terminals": d3rlpy,
    "discrete_action": d3rlpy,
    "observations": d4rl,
    "terminals": d4rl,
}
NPZ_FIELDS = {
    "traj_lengths": dppo,
    "episode_starts": stable_baselines,
    "acts": imitation,
    "action": dreamer,
}
# Likewise for a folder, by the files in it.
FOLDER_FILES = {
    "data/metadata.json": minari,
    "data/main_data.hdf5": minari,
    "main_data.hdf5": minari,
    "meta/info.json": lerobot,
    ".zgroup": diffusion_policy,
    "zarr.json": diffusion_policy,
    "meta/episode_ends": diffusion_policy,
}
ADVICE = (
    "tfwm reads Minari, D4RL, d3rlpy, robomimic, Dreamer, DPPO, stable-baselines, imitation, "
    "Diffusion Policy and LeRobot datasets, and its own runs. "
    "Pass anything else to tfwm.Dataset.from_arrays."
)


def load_dataset(path: str | os.PathLike[str]) -> Dataset:
    """Reads a file or folder of recorded episodes, or the replay of a run."""
    tasks = load_tasks(path)
    if len(tasks) > 1:
        raise UsageError(
            f"{path} holds {len(tasks)} tasks. Choose one by its folder, such as episodes/task-0."
        )
    return tasks[0]


def load_tasks(path: str | os.PathLike[str], pixels: bool = True) -> list[Dataset]:
    """A dataset for each task of a multi-task run; for anything else, a list of one.

    With `pixels` false, byte images are described but not kept, so `sample` leaves them out.
    """
    source = Path(path).expanduser()
    with reading(source):
        if not os.fspath(path) or not (source.is_file() or source.is_dir()):
            raise UsageError(f"There is no dataset at '{path}': no such file or folder.")
        if tasks := run.find_tasks(source):
            return [Dataset(run.read(chunks, source, pixels)) for chunks in tasks]
        reader = _folder_reader(source) if source.is_dir() else _file_reader(source)
        format = reader.__name__.rpartition(".")[2]
        return [Dataset(assemble(reader.read(source), format, source, pixels))]


def _folder_reader(path: Path) -> ModuleType:
    for name, reader in FOLDER_FILES.items():
        if (path / name).exists():
            return reader
    if (path / "config.yaml").exists() and not any(path.glob("*.npz")):
        raise UsageError(f"The run {path} has stored no episodes, so it is not a dataset.")
    files = sorted(file for file in path.glob("[!.]*") if file.suffix in (".npz", ".h5", ".hdf5"))
    if archives := [file for file in files if file.suffix == ".npz"]:
        with open_npz(archives[0]) as first:
            if "action" in first:
                return dreamer
    if files:
        raise UsageError(f"{path} is a folder of files. Name one of them, such as {files[0]}.")
    raise UsageError(f"{path} holds no dataset that tfwm knows. {ADVICE}")


def _file_reader(path: Path) -> ModuleType:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\x89HDF":
        with open_hdf5(path) as container:
            return _by_fields(container, HDF5_FIELDS)
    if magic.startswith(b"PK") and path.name.endswith(".zarr.zip"):
        return diffusion_policy
    if magic.startswith(b"PK"):
        with open_npz(path) as container:
            return _by_fields(container, NPZ_FIELDS)
    if magic.startswith(b"\x80"):
        raise UsageError(f"{path} is a pickle, which is unsafe to load. {ADVICE}")
    raise UsageError(f"{path} is {'neither HDF5 nor .npz' if magic else 'empty'}. {ADVICE}")


def _by_fields(file: Container, readers: dict[str, ModuleType]) -> ModuleType:
    for name, reader in readers.items():
        if name in file:
            return reader
    names = ", ".join(list(file.root)[:12]) or "none"
    raise UsageError(f"The fields of {file.path} ({names}) are of no known format. {ADVICE}")
