"""Keeps the reading of a dataset to its own folder."""

import logging
import os
from pathlib import Path

from tfwm.core.errors import UsageError

log = logging.getLogger("tfwm")


def inside(folder: Path, name: str, source: object) -> Path:
    """The file that a dataset's metadata calls `name`, unless that leads out of its folder.

    Only the name is judged. Links are the file system's, and caches are made of them.
    """
    root = os.path.normpath(folder.absolute())
    target = Path(os.path.normpath(Path(root, name)))
    if not target.is_relative_to(root):
        raise UsageError(
            f"{source} names '{name}', which is outside the dataset's folder. "
            "Move the file into the folder, and name it by its path from there."
        )
    return folder / target.relative_to(root)


def warn_of_outward_links(folder: Path) -> None:
    """A link may be the user's own or may have come with the dataset, and only they can tell."""
    root = folder.resolve()
    # Hugging Face's cache links REPOSITORY/snapshots/REVISION/... to REPOSITORY/blobs.
    blobs = [parent.with_name("blobs") for parent in root.parents if parent.name == "snapshots"]
    homes = [root, *(store.resolve() for store in blobs)]
    for parent, folders, files in os.walk(root):
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders + files)):
            target = Path(os.path.realpath(link))
            if link.exists() and not any(map(target.is_relative_to, homes)):
                log.warning(
                    "%s has links that lead out of its folder, such as %s to %s. They are "
                    "followed; check them if you did not make them.",
                    folder,
                    link.relative_to(root),
                    target,
                )
                return
