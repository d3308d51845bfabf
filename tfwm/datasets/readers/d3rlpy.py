"""d3rlpy: flat HDF5 arrays before version 2, and arrays for each episode since."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfwm.datasets.boundaries import cut_short, last_rows, lengths_between, time_limit
from tfwm.datasets.episodes import Episodes, one_episode
from tfwm.datasets.fields import Field, Fields
from tfwm.datasets.readers.containers import Container, open_hdf5

log = logging.getLogger("tfwm")


def read(path: Path) -> Iterator[Episodes]:
    with open_hdf5(path) as file:
        if "num_episodes" in file:
            for index in range(int(file.member("num_episodes")[()])):
                yield _episode(file, index)
        else:
            yield _flat(file)


def _episode(file: Container, index: int) -> Episodes:
    name = f"observations_{index}"
    observations: Fields = {}
    while (member := f"{name}_{len(observations)}") in file:
        observations[(len(observations),)] = file[member]
    actions = file[f"actions_{index}"]
    if actions.dtype.kind != "f" and actions.shape[1:] == (1,):
        actions = _choices(actions)
    return Episodes(
        observations or {(): file[name]},
        {(): actions},
        file[f"rewards_{index}"],
        *one_episode(actions, bool(file.member(f"terminated_{index}")[()])),
    )


def _flat(file: Container) -> Episodes:
    observations, actions, rewards = file["observations"], file["actions"], file["rewards"]
    terminals = file["terminals"]
    ends = file["episode_terminals" if "episode_terminals" in file else "terminals"]
    observations.require_beside(actions, rewards, terminals, ends)
    if "discrete_action" in file and file.member("discrete_action")[()]:
        actions = _choices(actions)
    # Only `ends` splits episodes: `terminals` may be set on several of an episode's last rows.
    is_terminal, is_end = terminals.flags(), ends.flags()
    last = last_rows(is_end)
    if stray := int((is_terminal & ~is_end)[:-1][~is_terminal[1:]].sum()):
        log.warning(
            "Ignoring %d 'terminals' in %s at which 'episode_terminals' ends no episode.",
            stray,
            file.path,
        )
    lengths = lengths_between(last)
    ended = is_end[last]
    if time_limit(lengths):  # A file's last row is flagged wherever the recording stopped.
        ended[-1:] = is_terminal[-1:]
    unfinished = cut_short(lengths, ended)
    # Before 1.1, a reward is one row late, and an episode's last row only holds its observation.
    if includes_final := "version" not in file:
        actions, rewards = actions.without_rows(last), rewards.without_rows(last - lengths + 1)
    return Episodes(
        {(): observations},
        {(): actions},
        rewards,
        lengths - includes_final,
        is_terminal[last],
        includes_final,
        unfinished=unfinished,
    )


def _choices(actions: Field) -> Field:
    return actions.flattened().converted(lambda rows: rows.astype(np.int64), "int64")
