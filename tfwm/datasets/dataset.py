"""Recorded episodes to learn from, and what can be done with them."""

import dataclasses
import functools
import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from tfwm.core.errors import UsageError, suggest
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.core.spaces import Leaf, Spaces, bounds
from tfwm.datasets.action_fitting import action_mismatch, fit_actions, with_bounds
from tfwm.datasets.assemble import assemble
from tfwm.datasets.columns import slabs
from tfwm.datasets.episodes import from_transitions
from tfwm.datasets.frame_cache import cache_column, uncached
from tfwm.datasets.observations import fit_observations
from tfwm.datasets.pooling import pool
from tfwm.datasets.readers import arrays, tf_data
from tfwm.datasets.table import Table
from tfwm.envs.gym_spaces import action_leaves, label, observation_leaf, select_leaves
from tfwm.envs.options import EnvOptions
from tfwm.envs.reward import load_reward
from tfwm.replay.lengths import Lengths

TAIL_ROWS, FEWEST_TAIL_ROWS = 120, 20
CHECKED_ROWS, CHECKED_BYTES = 4096, 2**24

log = logging.getLogger("tfwm")


class Dataset:
    """Episodes that never change. Make one with `tfwm.load_dataset` or `Dataset.from_arrays`."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._file: tuple[str | list[str], dict[str, Any]] | None = None  # With `dataset_args`.

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any = None,
        terminals: Any = None,
        timeouts: Any = None,
        next_observations: Any = None,
        action_space: Any = None,
        disturbances: Any = None,
    ) -> "Dataset":
        """Copies N steps, in which `actions[t]` was taken at `observations[t]`.

        Args:
            observations: [N, ...], or a possibly nested dict or tuple of such arrays.
            actions: Likewise. Integers are discrete choices.
            rewards: [N], each earned by the action in its row.
            terminals: [N], true where the task ended with that action.
            timeouts: [N], true where the episode was cut off after it. Steps after the last flag
                of either kind are an unfinished episode.
            next_observations: Like `observations`; it supplies each episode's final observation.
            action_space: A Gymnasium space. Without it, the actions' extremes are their bounds.
            disturbances: [N, D], measured inputs that are not ours to set. Each row acts together
                with the action beside it.
        """
        following = next_observations
        episodes = from_transitions(
            arrays.tree("observations", observations),
            arrays.tree("actions", actions),
            None if rewards is None else arrays.field("rewards", rewards),
            None if terminals is None else arrays.field("terminals", terminals),
            None if timeouts is None else arrays.field("timeouts", timeouts),
            None if following is None else arrays.tree("next_observations", following),
        )
        if action_space is not None:
            episodes = dataclasses.replace(episodes, action_leaves=action_leaves(action_space))
        if disturbances is not None:
            measured = arrays.field("disturbances", disturbances)
            episodes = dataclasses.replace(episodes, disturbances=measured)
        return cls(assemble([episodes], "arrays", arrays.SOURCE))

    @property
    def spaces(self) -> Spaces:
        return self._table.spaces

    @property
    def format(self) -> str:
        return self._table.format

    @property
    def has_rewards(self) -> bool:
        """Whether rewards were recorded. If not, samples hold zeros in their place."""
        return self._table.has_rewards

    @functools.cached_property
    def episodes(self) -> int:
        """The number of episodes, unfinished ones included."""
        return int(np.count_nonzero(self._table.column("is_first")))

    @property
    def steps(self) -> int:
        """The number of actions."""
        return len(self) - self.episodes

    @functools.cached_property
    def mean_return(self) -> float | None:
        """The mean undiscounted return of the finished episodes, or of all if none is."""
        if not self.has_rewards:
            return None
        counted = ~self._table.is_unfinished
        counted |= not counted.any()
        total = self._table.column("reward")[counted].sum(dtype=np.float64)
        return float(total / self._table.column("is_first")[counted].sum())

    @functools.cached_property
    def _lengths(self) -> Lengths:
        lengths = Lengths(1)
        lengths.extend(*(self._table.column(flag)[:, None] for flag in ("is_first", "is_terminal")))
        return lengths

    def __len__(self) -> int:
        """The number of rows: one for each action, and one for each episode's start."""
        return len(self._table)

    def sample(self, count: int, length: int, rng: np.random.Generator) -> Rows:
        """Windows of consecutive rows, [count, length, ...]; see `tfwm.replay.windows`."""
        return self._table.sample(count, length, rng)

    def as_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of whole episodes, which `tfwm.load_dataset` reads back.

        Each is a dict of tensors [T, ...] with RLDS's names: `observation`, `action`, any `reward`,
        `is_first`, `is_last` and `is_terminal`. A step with `is_last` has only an observation.
        Any disturbances are under `disturbance`.
        """
        return tf_data.write(self._table)

    def __repr__(self) -> str:
        score = f"mean return {self.mean_return:.6g}" if self.has_rewards else "no rewards"
        spaces = self.spaces.controls()
        observation, action = (", ".join(map(str, x)) for x in (spaces.observation, spaces.action))
        measured = f", {self.spaces.disturbance}" if self.spaces.disturbances else ""
        return (
            f"<Dataset ({self.format}): {self.episodes:,} episodes, {self.steps:,} steps, {score}; "
            f"observation ({observation}), action ({action}){measured}>"
        )


def split(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """Holds out about `fraction` of the episodes, or nothing if that rounds to none or to all."""
    count = round(dataset.episodes * fraction)
    if not 0 < count < dataset.episodes:
        return dataset, None
    table = dataset._table
    chosen = np.random.default_rng(seed).permutation(dataset.episodes) < count
    held_out = chosen[np.cumsum(table.column("is_first")) - 1]
    return Dataset(table.subset(~held_out)), Dataset(table.subset(held_out))


def split_in_time(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset | None]:
    """Holds out the last `fraction` of the rows, or if a quarter allows, enough to judge by."""
    table, rows = dataset._table, len(dataset)
    count = max(round(rows * fraction), min(TAIL_ROWS, rows // 4))
    if not fraction or count < FEWEST_TAIL_ROWS:
        return dataset, None
    is_first, is_last, cut = table.column("is_first"), table.column("is_last"), rows - count
    if is_last[cut] or is_first[cut - 1]:  # Neither side is left with an episode of one row.
        cut += -1 if is_first[cut - 1] else 1
    before, after = table.locate(np.array([cut - 1, cut]))
    edited = {key: table.columns[key].copy() for key in ("is_first", "is_last", "action", "reward")}
    edited["is_last"][before] = edited["is_first"][after] = True
    edited["action"][after] = edited["reward"][after] = 0
    table, is_late = table.with_columns(**edited), np.arange(rows) >= cut
    return Dataset(table.subset(~is_late)), Dataset(table.subset(is_late))


def relabel(dataset: Dataset, reward_reference: str) -> Dataset:
    """The same steps, with rewards from the user's function at `path.py:name`."""
    table = dataset._table
    controls = table.spaces.controls()
    function = load_reward(reward_reference, controls)
    reward = np.zeros_like(table.columns["reward"])
    places = table.locate(np.flatnonzero(~table.column("is_first")))
    for slab in slabs((len(places), table.spaces.row_bytes // 16)):
        rows = index_rows(table.columns, places[slab])
        rows["action"] = rows["action"][:, : controls.action_size]
        reward[places[slab]] = [function(index_rows(rows, i)) for i in range(len(rows["reward"]))]
    return Dataset(dataclasses.replace(table.with_columns(reward=reward), has_rewards=True))


def conform(dataset: Dataset, spaces: Spaces, dataset_name: str, task_name: str) -> Dataset:
    """The dataset in a task's or an agent's spaces, or a refusal that shows both."""
    table = fit_observations(dataset._table, spaces.observation, dataset_name, task_name)
    recorded = table.spaces.action
    choices = all(leaf.kind == "discrete" for leaf in recorded)
    if choices and any(np.issubdtype(leaf.dtype, np.floating) for leaf in spaces.action):
        raise action_mismatch(recorded, spaces.action, dataset_name, task_name)
    if table.spaces.disturbances != spaces.disturbances:
        raise UsageError(
            f"{dataset_name} has {table.spaces.disturbances} disturbance(s), but {task_name} has "
            f"{spaces.disturbances}. Name the same columns as disturbance for both. An "
            "environment has none, so learn from a log with disturbances without a task."
        )
    if table.spaces.action_size == spaces.action_size and not table.normalized_actions:
        # Clipping to a guess would mislabel actions.
        is_guess = ~spaces.is_choice & spaces.bounds_from_data
        is_guess[spaces.controls().action_size :] = True
        (low, high), (lowest, highest) = bounds(spaces.action), bounds(recorded)
        widest = np.minimum(low, lowest), np.maximum(high, highest)
        action = with_bounds(spaces.action, *np.where(is_guess, widest, (low, high)))
        spaces = dataclasses.replace(spaces, action=action) if is_guess.any() else spaces
    table = fit_actions(table, spaces.action, dataset_name, task_name)
    return Dataset(dataclasses.replace(table, spaces=spaces, infos={}))


def select(dataset: Dataset, options: EnvOptions) -> Dataset:
    """The dataset with the fields and layouts that `options` asks for."""

    def laid_out(leaf: Leaf) -> Leaf:
        if leaf.kind == "discrete" or label(leaf.path) not in options.layouts:
            return leaf
        asked = observation_leaf(leaf.path, leaf.shape, leaf.dtype, options)
        return dataclasses.replace(asked, pixel_range=leaf.pixel_range)

    table = dataset._table
    # The infos take part, so that `exclude` may name one, and a pool does not bring it back.
    chosen = {leaf.path: leaf for leaf in select_leaves(map(laid_out, table.fields), options)}
    leaves = [chosen[leaf.path] for leaf in table.spaces.observation if leaf.path in chosen]
    infos = {leaf: column for leaf, column in table.infos.items() if leaf.path in chosen}
    table = dataclasses.replace(table, infos=infos)
    return Dataset(fit_observations(table, leaves, "the dataset", "the config"))


def observe(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The dataset with these of its infos among its observations."""
    table = dataset._table
    fields = {label(leaf.path): leaf for leaf in (*table.infos, *table.spaces.observation)}
    for name in set(names) - fields.keys():
        raise UsageError(f"The dataset has no field '{name}' to observe. {suggest(name, fields)}")
    added = {fields[name] for name in names} - set(table.spaces.observation)
    return Dataset(table.observing({leaf: table.infos[leaf] for leaf in added}))


def cache_frames(dataset: Dataset, side: int) -> Dataset:
    """The dataset for training: its cameras are decoded once, and sampled at the networks' size.

    Its spaces stay those of the real cameras, whose frames an agent takes when it acts.
    """
    table, cameras = dataset._table, {}
    for key, column in table.cameras.items():
        leaf = dataset.spaces.observations[key]
        # Where `layouts` calls the first axis channels, the agent's own resizing must serve.
        shrinks = not leaf.height_axis and side**2 < math.prod(leaf.resolution)
        cameras[key] = column, side * shrinks
    total = sum(part.shape[0] for camera in cameras.values() for part in uncached(*camera))
    if total:
        log.info("Decoding %s frames at the networks' size.", f"{total:,}")
    with tqdm(total=total, unit="frames", leave=False, delay=2, disable=None) as bar:
        cached = {key: cache_column(*camera, bar.update) for key, camera in cameras.items()}
    return Dataset(table.with_columns(**cached)) if cached else dataset


def fingerprint(dataset: Dataset) -> str:
    """Its totals and a checksum. Runs store this text, so its mean is over every episode."""
    totals = f"{dataset.episodes:,} episodes, {dataset.steps:,} steps"
    if dataset.has_rewards:
        mean = dataset._table.column("reward").sum(dtype=np.float64) / dataset.episodes
        totals += f", mean return {mean:.9g}"
    return f"{totals}, checksum {_checksum(dataset):08x}"


def _checksum(dataset: Dataset) -> int:
    """Of a fixed sample of rows. It has just one frame of each camera, as each costs a seek."""
    table = dataset._table
    plain = {key: x for key, x in table.columns.items() if key not in table.cameras}
    row_bytes = sum(column[:1].nbytes for column in plain.values())
    count = int(np.clip(CHECKED_BYTES // row_bytes, 1, CHECKED_ROWS))
    places = table.locate(np.random.default_rng(0).integers(len(table), size=count))
    rows = index_rows(plain, places) | {key: x[places[0]] for key, x in table.cameras.items()}
    return zlib.crc32(b"".join(rows[key].tobytes() for key in sorted(rows)))


def merge(datasets: Sequence[Dataset]) -> Dataset:
    """The episodes of all, within the widest action bounds. It has rewards only if all do."""
    return datasets[0] if len(datasets) == 1 else Dataset(pool([x._table for x in datasets]))


def longest_segment(dataset: Dataset) -> int:
    """The most real observations in one episode."""
    return int(_ages(dataset).max()) + 1


def find_segments(dataset: Dataset, length: int, most: int) -> Array:
    """[N, length] row numbers, evenly spread. No segment crosses a reset or ends in padding."""
    ends = np.flatnonzero(_ages(dataset) >= length - 1)
    chosen = np.linspace(0, len(ends) - 1, min(most, len(ends))).astype(int)
    return ends[chosen, None] + np.arange(1 - length, 1)


def read_segments(dataset: Dataset, rows: Array, keys: Iterable[str]) -> Rows:
    table = dataset._table
    return {key: table.columns[key][table.locate(rows)] for key in keys}


def _ages(dataset: Dataset) -> Array:
    """How many steps into its episode each row is; -1 for padding."""
    rows, column = np.arange(len(dataset)), dataset._table.column
    ages = rows - np.maximum.accumulate(np.where(column("is_first"), rows, 0))
    return np.where(column("is_padding"), -1, ages)
