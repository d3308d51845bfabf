"""The verdict on a log: whether its actions vary enough to show what each of them does.

A controller that holds one set point makes its action a function of the readings. Any model then
fits that function backwards, however long the log is (Ljung, System Identification, chapter 13).
Every test here is linear least squares on the standardised columns.
"""

import math
from collections.abc import Iterator

import numpy as np

from tfwm.core.columns import entry_names, input_names
from tfwm.core.rows import Array
from tfwm.datasets.dataset import Dataset, read_segments
from tfwm.datasets.readers import logs
from tfwm.datasets.table import Table
from tfwm.replay.buffer import Replay

FORMATS = {*logs.FORMATS, "arrays", "tf.data"}  # The others hold demonstrations or an agent's play.
MOST_COLUMNS, FEWEST_ROWS = 48, 30
PART_VALUES, MOST_PARTS = 2**21, 8
LAGS = (1, 2, 3, 4, 5, 6, *(2**n for n in range(3, 13)))  # The far past enters as block means.
SPANS = tuple(4**n for n in range(1, 7))
RIDGE = 1e-9
SIGNIFICANT = 4.0  # In standard deviations of a chi-squared statistic.
# Shares of variance that a fit leaves unexplained.
EXACT, TIED, REGULATED, INTEGRATED, PREDICTABLE = 0.01, 0.02, 0.05, 0.15, 0.002

STEPS = (
    "up and down some 20 times, at other moments than the other inputs, far enough to move the "
    "readings well beyond their noise, and each time until they settle"
)


def is_log(dataset: Dataset) -> bool:
    return set(dataset.format.split("+")) <= FORMATS and not dataset.spaces.has_images


def unshown_effects(dataset: Dataset) -> dict[str, str] | None:
    """For each action whose effect the log cannot show, by its name: why, and what to record.

    It is empty for a good log. It is None for what is not judged: images, over `MOST_COLUMNS`
    numbers a row, and the formats of robot learning and reinforcement learning.
    """
    spaces = dataset.spaces
    if not is_log(dataset):
        return None
    readings = [x for leaf in spaces.observation for x in entry_names(leaf, "observation")]
    if len(names := readings + input_names(spaces)) > MOST_COLUMNS:
        return None
    unshown = dict.fromkeys(range(len(readings), len(names) - spaces.disturbances), "")
    for values, is_first in _parts(dataset, len(names)):
        record = _Record(values, is_first, len(readings))
        unshown = {
            x: text for x in unshown if (text := _judge(record, x, names, dataset.has_rewards))
        }
        if not unshown:
            break
    return {names[column]: text for column, text in unshown.items()}


def shows_effects(replay: Replay) -> bool:
    """Whether a reading responds to every action in its newest steps, by the tests for a log."""
    spaces = replay.spaces
    count = max(4 * PART_VALUES // (spaces.row_bytes * replay.streams), 1)
    rows = replay.read(max(replay.oldest, replay.added - count), replay.added)
    rows["is_first"][0] = True  # So that no stream seems to go on from the one before.
    columns = {key: np.concatenate(x.swapaxes(0, 1)) for key, x in rows.items()}
    unfinished = np.zeros_like(columns["is_first"])
    table = Table("arrays", spaces, columns, has_rewards=False, unfinished=unfinished)
    return unshown_effects(Dataset(table)) == {}


def _parts(dataset: Dataset, columns: int) -> Iterator[tuple[Array, Array]]:
    """Rows as a log has them [N, columns], and which start an episode. A long log has parts."""
    keys, count = list(dataset.spaces.observations), math.ceil(len(dataset) * columns / PART_VALUES)
    edges = np.linspace(0, len(dataset) - 1, count + 1).astype(int)
    for part in np.linspace(0, count - 1, min(count, MOST_PARTS)).astype(int):
        places = np.arange(edges[part], edges[part + 1] + 1)
        rows = read_segments(dataset, places, [*keys, "action", "is_first"])
        readings = [rows[key].reshape(len(places), -1)[:-1] for key in keys]
        has_action = ~rows["is_first"][1:]
        values = np.hstack([*readings, rows["action"][1:]], dtype=np.float64)
        yield values[has_action], rows["is_first"][:-1][has_action]


def _judge(record: "_Record", action: int, names: list[str], is_rewarded: bool) -> str:
    """Empty if the record shows the action's effect."""
    name = f"'{names[action]}'"
    if len(record.rows) < FEWEST_ROWS:
        cause, experiment = (
            "The log or its episodes are too short",
            "Record for longer, and step it",
        )
    elif not record.values[:, action].any():
        cause, experiment = "It never changes", "Record the plant while you step it"
    elif record.follows_others(action):
        leaders = record.leaders(action)
        cause = f"It moves only together with {' and '.join(repr(names[x]) for x in leaders)}"
        experiment = "Record the plant while you step it"
        if min(leaders) < record.readings:
            cause += ", as under a controller whose set point is fixed or is among the readings"
            experiment += ", or its set point,"
    elif record.follows_itself(action):
        cause = "It only follows its own past, as a ramp or a single sine wave does"
        experiment = "Record the plant while you step it"
    elif not (is_rewarded or record.moves_a_reading(action)):  # An action may only earn.
        cause = "No reading responds measurably to its moves, which may be too few or too small"
        experiment = "If it acts on the plant at all, record while you step it"
    else:
        return ""
    return f"The log cannot show the effect of {name}. {cause}. {experiment} {STEPS}."


class _Record:
    """Standardised rows [N, C], with the readings first, and the covariance of their histories."""

    def __init__(self, values: Array, is_first: Array, readings: int) -> None:
        is_kept = ~_spikes(values[:, :readings])
        values, is_first = values[is_kept], (is_first | ~np.roll(is_kept, 1))[is_kept]
        count, columns = values.shape
        self.readings, self.rows = readings, np.zeros(0, int)
        if count < FEWEST_ROWS:
            return
        spread = np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)
        self.values = (values - values.mean(0)) / spread
        self.sums = np.cumsum(self.values, 0) - self.values  # Of the rows before each.
        self.starts = np.maximum.accumulate(np.where(is_first, np.arange(count), 0))
        self.ages = np.arange(count) - self.starts
        self.rows = np.flatnonzero(self.ages >= np.clip(self.ages.max() // 2, 1, 6))
        # Means over longer blocks would be so few that they fit by chance.
        longest = max(6, min(count // (8 * columns), self.ages.max()))
        lags = [lag for lag in LAGS if lag <= longest]
        lags = [0, *lags[: max(1, len(self.rows) // (5 * columns))]]
        # A feature for each column and lag. Those of lag 0 come first.
        self.column, self.lag = np.tile(np.arange(columns), len(lags)), np.repeat(lags, columns)
        if len(self.rows) >= FEWEST_ROWS:
            self.covariance = self._covariance(lags)

    def follows_others(self, action: int) -> bool:
        """Whether a fixed law gives the action from the other columns."""
        is_own, is_past = self.column == action, self.lag > 0
        next_step, later = (
            self._left(~is_own | known, action) / self._left(is_own & known, action)
            for known in (is_past, self.lag >= min(SPANS[0], self.lag.max()))
        )
        if not self._is_significant(1 / next_step, ~is_own):
            return False  # Whatever fits over a longer span is then the plant's inverse.
        # Rounding, noise and a faster controller blur a law, but it still shows over a span.
        others, shares = np.arange(self.values.shape[1]) != action, []
        for span, rows in self._spans(_saturated(self.values[:, action])):
            changes = self.values[rows] - self.values[rows - span]
            levels = (self.sums[rows] - self.sums[rows - span])[:, : self.readings] / span
            proportional = _unexplained(changes[:, action], changes[:, others])
            if span == SPANS[0] and proportional < TIED:
                return True
            # A PI controller also integrates a reading's distance from its set point.
            shares.append(_unexplained(changes[:, action], changes[:, others], levels))
            if shares[-1] < min(REGULATED, INTEGRATED * proportional):
                return True
        # Any other law must be exact, and not just because a smooth set point is foreseeable.
        return bool(max(next_step, later) < EXACT) and min(shares, default=0) < 0.5

    def leaders(self, action: int) -> list[int]:
        """The few other columns that explain most of the action."""
        columns, is_known = range(self.values.shape[1]), np.arange(len(self.lag)) != action

        def left(*chosen: int) -> float:
            return float(self._left(is_known & np.isin(self.column, [action, *chosen]), action))

        leaders: list[int] = []
        while not leaders or (len(leaders) < 3 and left(*leaders) > 2 * left(*columns)):
            others = (x for x in columns if x not in (action, *leaders))
            leaders.append(min(others, key=lambda x: left(*leaders, x)))
        return leaders

    def follows_itself(self, action: int) -> bool:
        """Whether two earlier values give it over any span: its excitation is of order two."""
        own, shares = self.values[:, action, None], []
        for span, rows in self._spans(np.zeros(len(own), bool)):
            shares.append(_unexplained(own[rows, 0], own[rows - span // 2], own[rows - span]))
        return len(shares) > 2 and max(shares) < PREDICTABLE

    def moves_a_reading(self, action: int) -> bool:
        """Granger's test: whether its past tells more of some reading than all else does."""
        is_past, is_own, readings = self.lag > 0, self.column == action, np.arange(self.readings)
        ratios = self._left(is_past & ~is_own, readings) / self._left(is_past, readings)
        return self._is_significant(ratios.max(), is_past & is_own)

    def _covariance(self, lags: list[int]) -> Array:
        rows, starts = self.rows, self.starts[self.rows]
        features = np.empty((len(rows), len(lags), self.values.shape[1]))
        features[:, 0], nearer = self.values[rows], self.sums[rows]
        for index, lag in enumerate(lags[1:], start=1):
            before = np.maximum(starts - (rows - lag), 0)  # An episode's first row stands in there.
            further = self.sums[rows - lag + before] - before[:, None] * self.values[starts]
            features[:, index], nearer = (nearer - further) / (lag - lags[index - 1]), further
        features = features.reshape(len(rows), -1)
        features -= features.mean(0)
        return features.T @ features / len(rows) + RIDGE * np.eye(features.shape[1])

    def _left(self, features: Array, targets: Array | int) -> Array:
        """The variance of each target that a fit to these features leaves."""
        chosen = self.covariance[features]
        weights = np.linalg.solve(chosen[:, features], chosen[:, targets])
        return self.covariance[targets, targets] - (weights * chosen[:, targets]).sum(0)

    def _is_significant(self, ratio: Array | float, added: Array) -> bool:
        """Whether the `added` features shrink a variance by this ratio other than by chance."""
        statistic = (ratio - 1) * (len(self.rows) - len(self.lag))
        return bool(statistic > added.sum() + SIGNIFICANT * np.sqrt(2 * added.sum()))

    def _spans(self, is_barred: Array) -> Iterator[tuple[int, Array]]:
        """Each span that fits often enough, with the rows that end one without a barred row."""
        barred = np.append(0, np.cumsum(is_barred))
        for span in SPANS:
            rows = np.flatnonzero(self.ages >= span)
            rows = rows[barred[rows + 1] == barred[rows - span]]
            if len(rows) >= (span + 10) * (self.values.shape[1] + 3):
                yield span, rows


def _unexplained(target: Array, *features: Array) -> float:
    """The share of the target's variance that a linear fit leaves."""
    inputs = np.column_stack([*features, np.ones(len(target))])
    left = target - inputs @ np.linalg.lstsq(inputs, target, rcond=1e-6)[0]
    return float((left.var() + RIDGE) / (target.var() + RIDGE))


def _saturated(action: Array) -> Array:
    """[N] bool, where it rests at a limit that it drifted into. A jump there is an experiment."""
    is_at_end, moves = (action == action.min()) | (action == action.max()), np.abs(np.diff(action))
    return is_at_end & (np.median(moves[is_at_end[1:] & (moves > 0)]) < 0.1 * np.ptp(action))


def _spikes(readings: Array) -> Array:
    """[N] bool, the rare rows with a glitch, which would outweigh the rest in any fit."""
    if len(readings) < FEWEST_ROWS:
        return np.zeros(len(readings), bool)
    padded = np.pad(readings, [(1, 1), (0, 0)], mode="reflect")
    excess = np.abs(readings - np.median([padded[:-2], readings, padded[2:]], axis=0))
    low, high = np.quantile(readings, [0.01, 0.99], axis=0)
    return ((excess > high - low) & (high > low)).any(axis=1)
