"""Finds the data that a run learned from, and data that it has never seen. No TensorFlow."""

import logging
from typing import Any

from tfwm.datasets.dataset import Dataset, conform, fingerprint
from tfwm.datasets.load import load_tasks
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.provenance import recorded_data
from tfwm.train.sources import open_sources

log = logging.getLogger("tfwm")


def find_data(
    run: Checkpoint, path: str | None, columns: dict[str, Any] | None = None
) -> tuple[Dataset | None, Dataset | None]:
    """The training and the held-out data of the first task, each if it is at hand.

    Args:
        path: Where the run's data has moved to, or else other data, which is all held out.
        columns: Its `dataset_args`, if not the run's.
    """
    config, stored = run.config, run.provenance
    arguments = columns or (stored.files[0][1] if stored.files else config.dataset_args)
    given = load_tasks(path, arguments=arguments) if path else []
    is_same = bool(given) and list(map(fingerprint, given)) == stored.data
    training = held_out = None
    if recorded := given if is_same else recorded_data(stored, config):
        with open_sources(config, data=recorded, tasks=run.tasks) as sources:
            training = sources.datasets[0]
            held_out = sources.held_out[0] if stored.is_split and sources.held_out else None
    if path and not is_same:
        if not recorded:
            log.warning("The run's own data is not at hand, so there is no linear model.")
        held_out = conform(given[0], run.tasks[0].spaces, path, "the agent")
    return training, held_out
