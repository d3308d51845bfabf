"""Recognises a dataset's format from its path and contents, and reads it."""

import logging
import os
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tfwm.core.errors import UsageError
from tfwm.datasets.assemble import assemble
from tfwm.datasets.dataset import Dataset, observe
from tfwm.datasets.diagnosis import (
    identify,
    is_text,
    refuse_recording,
    require_content,
    require_target,
)
from tfwm.datasets.fields import reading
from tfwm.datasets.paths import warn_of_outward_links
from tfwm.datasets.readers import (
    aloha,
    d3rlpy,
    d4rl,
    diffusion_policy,
    dppo,
    dreamer,
    imitation,
    lerobot,
    logs,
    minari,
    rlds,
    robomimic,
    run,
    stable_baselines,
    tf_data,
)
from tfwm.datasets.readers.containers import open_npz
from tfwm.datasets.readers.logs.names import Columns, Names
from tfwm.datasets.readers.logs.options import Options

if TYPE_CHECKING:
    import pandas
    import tensorflow as tf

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
    "features.json": rlds,
    ".zgroup": diffusion_policy,
    "zarr.json": diffusion_policy,
    "meta/episode_ends": diffusion_policy,
}
ALOHA_FILES = "episode_*.hdf5"
ADVICE = (
    "tfwm reads Minari, D4RL, d3rlpy, robomimic, Dreamer, DPPO, stable-baselines, imitation, "
    "ALOHA, Diffusion Policy, LeRobot and RLDS datasets, CSV, Excel and Parquet logs, and its "
    "own runs. Pass anything else to tfwm.Dataset.from_arrays."
)

log = logging.getLogger("tfwm")


def load_dataset(
    path: "str | os.PathLike[str] | pandas.DataFrame | tf.data.Dataset | list[Any]",
    *,
    observation: Names | Mapping[str, Names] | None = None,
    action: Names | Mapping[str, Names] | None = None,
    disturbance: Names | None = None,
    reward: str | int | None = None,
    episode: Names | None = None,
    time: Names | None = None,
    action_bounds: Mapping[Any, Sequence[float]] | Sequence[float] | None = None,
    period: float | None = None,
    episodes: Iterable[str | int] | None = None,
    **options: Any,
) -> Dataset:
    """Reads a file or folder of recorded episodes, the replay of a run, or data in memory.

    That is a pandas DataFrame, or a `tf.data.Dataset` of episodes like `Dataset.as_tf_dataset`'s.
    The keywords name the columns of a log: text, a workbook, Parquet, the DataFrame, or a folder
    or list of them. Numbers count the columns from 0.

    Args:
        observation: The readings, which become one vector in this order. A dict of such lists
            gives a dict of vectors. For another format, fields to observe besides its own.
        action: Likewise, what was done on the readings of the same row.
        disturbance: What acts on the plant from this row to the next, and is measured but is not
            ours to set, such as the weather.
        reward: What the row's action earned.
        episode: A label that the rows of an episode share.
        time: Numbers or dates. A gap in them starts a new episode. By default, a DataFrame's
            `DatetimeIndex`.
        action_bounds: The actuators' true range, as `{column: [low, high]}`.
        period: The seconds to resample to. Files that have different columns are then joined by
            time. Readings are interpolated, and actions and disturbances averaged over each step.
        episodes: Those to keep: labels of the `episode` column, or else numbers from 0.
        options: What a log leaves open: `separator`, `decimal`, `header`, `skip_rows`, `encoding`,
            `sheet`, `time_format` and `missing`. A refusal names the one that is needed.
    """
    columns = {"observation": observation, "action": action, "disturbance": disturbance}
    columns |= {"reward": reward, "episode": episode, "time": time}
    options |= {"action_bounds": action_bounds, "period": period, "episodes": episodes}
    tasks = load_tasks(path, arguments=columns | options)
    if len(tasks) > 1:
        raise UsageError(
            f"{path} holds {len(tasks)} tasks. Choose one by its folder, such as episodes/task-0."
        )
    return tasks[0]


def load_tasks(
    path: "str | os.PathLike[str] | pandas.DataFrame | tf.data.Dataset | list[Any]",
    pixels: bool = True,
    arguments: Mapping[str, Any] | None = None,
) -> list[Dataset]:
    """A dataset for each task of a multi-task run; for anything else, a list of one.

    Args:
        pixels: If false, byte images are described but not kept, so `sample` leaves them out.
        arguments: The keywords of `load_dataset`.
    """
    columns = Columns.from_arguments(arguments or {})
    options = Options.from_arguments(arguments or {})
    if hasattr(path, "element_spec"):
        if columns.names:
            raise UsageError("A tf.data.Dataset has no columns to name. Choose fields with map().")
        return [_chosen(Dataset(tf_data.read(path)), options)]
    sources: Sequence[Any] = path if isinstance(path, list | tuple) and path else [path]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        episodes = logs.read_frames(sources, columns, options)
        return [Dataset(assemble(episodes, "dataframe", "the DataFrame"))]
    places = [str(Path(source).expanduser().absolute()) for source in sources]
    if len(sources) == 1:
        tasks = _read(sources[0], columns, options, pixels)
    else:
        tasks = [_read_logs(sources, columns, options)]
    stored = columns.to_arguments() | options.to_arguments()
    for dataset in tasks:
        dataset._file = places if places[1:] else places[0], stored
    return tasks


def _read_logs(paths: Sequence[Any], columns: Columns, options: Options) -> Dataset:
    source, files = " and ".join(map(str, paths)), []
    with reading(source):
        for path in paths:
            if not (found := _log_files(_existing(path), columns)):
                raise UsageError(f"{path} is not a log, and only logs can be read as a list.")
            files += found
        episodes = logs.read(files, columns, options)
        return Dataset(assemble(episodes, logs.format_of(files[0]), source))


def _existing(path: str | os.PathLike[str]) -> Path:
    require_target(source := Path(path).expanduser())
    if not os.fspath(path) or not (source.is_file() or source.is_dir()):
        raise UsageError(f"There is no dataset at '{path}': no such file or folder.")
    return source


def _chosen(dataset: Dataset, options: Options) -> Dataset:
    """Applies the options to data that is not a log."""
    if options.period:
        raise UsageError(
            f"Only a log can be resampled, not {dataset.format} data. Leave out period."
        )
    if not options.episodes:
        return dataset
    numbers = dataset._table.column("is_first").cumsum() - 1
    return Dataset(dataset._table.subset(options.chosen_among(dataset.episodes)[numbers]))


def _read(
    path: str | os.PathLike[str], columns: Columns, options: Options, pixels: bool
) -> list[Dataset]:
    with reading(Path(path).expanduser()):
        source = _existing(path)
        if files := _log_files(source, columns):
            episodes = logs.read(files, columns, options)
            return [Dataset(assemble(episodes, logs.format_of(files[0]), source))]
        if tasks := run.find_tasks(source):
            datasets = [Dataset(run.read(chunks, source, pixels)) for chunks in tasks]
        else:
            reader = _folder_reader(source) if source.is_dir() else _file_reader(source)
            if source.is_dir():
                warn_of_outward_links(source)
            format = reader.__name__.rpartition(".")[2]
            datasets = [Dataset(assemble(reader.read(source), format, source, pixels))]
    datasets = [_chosen(dataset, options) for dataset in datasets]
    if columns.observation and not columns.action:
        return [observe(dataset, columns.quantities) for dataset in datasets]
    if columns.names:
        log.warning("%s is not a log, so the named columns do not apply.", path)
    return datasets


def _log_files(path: Path, columns: Columns) -> list[Path]:
    """The logs that `path` is or holds. With columns named, text under any suffix is a log."""
    if path.is_dir():
        others = (*FOLDER_FILES, "config.yaml")
        is_other = any(os.path.lexists(path / name) for name in others)
        is_other |= any(any(path.glob(pattern)) for pattern in ("*.npz", ALOHA_FILES))
        return [] if is_other else logs.find_files(path, columns)
    refuse_recording(path)
    head = require_content(path)
    if is_text(head) and (columns.names or path.suffix.lower() in logs.TEXT):
        return [path]
    return [path] if path.suffix.lower() in logs.SUFFIXES or head.startswith(b"PAR1") else []


def _folder_reader(path: Path) -> ModuleType:
    for name, reader in FOLDER_FILES.items():
        if os.path.lexists(path / name):
            return reader
    if any(path.glob("*/features.json")):
        return rlds
    if any(path.glob(ALOHA_FILES)):
        return aloha
    if (path / "config.yaml").exists() and not any(path.glob("*.npz")):
        raise UsageError(f"The run {path} has stored no episodes, so it is not a dataset.")
    files = sorted(file for file in path.glob("[!.]*") if file.suffix in (".npz", ".h5", ".hdf5"))
    if archives := [file for file in files if file.suffix == ".npz"]:
        with open_npz(archives[0]) as first:
            if "action" in first:
                return dreamer
    if files:
        raise UsageError(f"{path} is a folder of files. Name one of them, such as {files[0]}.")
    for file in path.iterdir():
        if file.suffix.lower() in (".mat", ".mcap", ".bag", ".ulg"):
            refuse_recording(file)
    raise UsageError(f"{path} holds no dataset that tfwm knows. {ADVICE}")


def _file_reader(path: Path) -> ModuleType:
    from tfwm.datasets import hdf5  # It imports h5py, which is slow.

    head = require_content(path)
    if ".tfrecord" in path.name:
        return rlds
    if head.startswith(b"PK"):
        return _zip_reader(path)
    if hdf5.is_hdf5(path):
        names = hdf5.root_names(path)
        is_aloha = "action" in names and "observations" in names
        return aloha if is_aloha else _by_fields(path, names, HDF5_FIELDS)
    if head.startswith(b"\x80"):
        raise UsageError(f"{path} is a pickle, which is unsafe to load. {ADVICE}")
    if not head:
        raise UsageError(f"{path} is empty. Download or export it again.")
    detail = f": it is {what}" if (what := identify(head)) else ""
    raise UsageError(f"{path} is neither HDF5 nor .npz{detail}. {ADVICE}")


def _zip_reader(path: Path) -> ModuleType:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if path.name.endswith(".zarr.zip") or {".zgroup", "zarr.json"} & set(names):
        return diffusion_policy
    if any(name.endswith("/data.pkl") for name in names):
        raise UsageError(f"{path} is a PyTorch pickle, which is unsafe to load. {ADVICE}")
    if "xl/workbook.xml" in names:
        raise UsageError(f"{path} is an Excel workbook. Give it the suffix .xlsx.")
    if names and not any(name.endswith(".npy") for name in names):
        raise UsageError(f"{path} is a zip archive of files such as {names[0]}. Unpack it first.")
    with open_npz(path) as file:
        return _by_fields(path, file.root, NPZ_FIELDS)


def _by_fields(path: Path, names: Collection[str], readers: dict[str, ModuleType]) -> ModuleType:
    for name, reader in readers.items():
        if name in names:
            return reader
    listed = ", ".join(list(names)[:12]) or "none"
    raise UsageError(f"The fields of {path} ({listed}) are of no known format. {ADVICE}")
