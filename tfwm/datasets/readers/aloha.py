"""ALOHA and ACT: an HDF5 file for each episode."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.core.rows import Array
from tfwm.datasets.episodes import Episodes, one_episode
from tfwm.datasets.fields import Field, reading
from tfwm.datasets.frames import LazyFrames
from tfwm.datasets.readers.containers import open_hdf5
from tfwm.datasets.readers.image_files import decode_image

CAMERAS = "observations/images"


def read(path: Path) -> Iterator[Episodes]:
    files = path.glob("episode_*.hdf5") if path.is_dir() else [path]
    for episode in sorted(files, key=lambda file: (len(file.name), file.name)):
        with open_hdf5(episode) as file:
            observations, actions = file.tree("observations"), file["action"]
            for name in file.member(CAMERAS) if CAMERAS in file else ():
                count = len(file.member(f"{CAMERAS}/{name}"))
                observations["images", name] = _camera(episode, f"{CAMERAS}/{name}", count)
            # Mobile ALOHA's policies give the wheels' velocities after the arms' positions.
            if (base := file.optional("base_action")) is not None:
                actions.require_beside(base)
                actions = actions.found(np.column_stack([actions.read(), base.read()]))
            yield Episodes(observations, {(): actions}, None, *one_episode(actions))


def _camera(path: Path, name: str, count: int) -> Field:
    what, absolute = f"'{name}' in {path}", path.absolute()

    def decode(numbers: Array, _: int | None) -> Iterator[Array]:
        with open_hdf5(absolute) as file:
            stored = file.member(name)
            for number in numbers.tolist():
                if stored.ndim > 2:
                    yield stored[number]
                else:  # OpenCV wrote the JPEG, and took the channels to be in reverse order.
                    yield np.atleast_3d(decode_image(bytes(stored[number]), what))[..., ::-1]

    with reading(what):
        (first,) = decode(np.array([0]), None)
    return Field(path, name, LazyFrames(what, (count, *first.shape), first.dtype, decode))
