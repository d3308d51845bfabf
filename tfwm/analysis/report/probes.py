"""Tries an agent's model and actor on recorded steps."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from tfwm.analysis.open_loop import imagine_after
from tfwm.analysis.prediction_error import CONTEXT
from tfwm.core.errors import UsageError
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.core.spaces import Spaces, bounds
from tfwm.datasets.dataset import Dataset

if TYPE_CHECKING:
    from tfwm.api import Agent

OBSERVED, HORIZON = 5, 15
_WINDOWS, _DRAWS = 64, 4
_IMAGE_WINDOWS = 16


@dataclasses.dataclass
class Forecast:
    """What the model expected of recorded actions, after `observed` real observations.

    Attributes:
        truth: Windows [B, observed + H, ...].
        predicted: Observations and `reward` [B, H, ...], the mean of several draws.
    """

    spaces: Spaces
    truth: Rows
    predicted: Rows
    observed: int

    @property
    def horizon(self) -> int:
        return self.predicted["reward"].shape[1]

    def errors(self) -> dict[str, Array]:
        """By field, [3, H, entries]: see `field_errors`. An image counts as one entry."""
        errors = {}
        for key, leaf in self.spaces.observations.items():
            if leaf.kind != "discrete":
                entries = field_errors(self.truth[key], self.predicted[key])
                errors[key] = entries.mean(-1, keepdims=True) if leaf.kind == "image" else entries
        return errors

    def relative_errors(self) -> Array | None:
        """[3, H]: the mean over entries, each as a share of its variance. None if none varies."""
        if not (errors := self.errors()):
            return None
        joined = np.concatenate(list(errors.values()), -1)
        variance = joined[2].mean(0)
        return (
            (joined[..., variance > 0] / variance[variance > 0]).mean(-1)
            if variance.any()
            else None
        )


@dataclasses.dataclass
class Actions:
    """What the policy does in recorded states, [N, A] each, from 0 at the low bound to 1.

    Attributes:
        chosen: By the evaluation policy.
        draws: Two independent ones, by the sampling policy.
        choices: [A], how many values each entry has; 0 where it is continuous.
    """

    spaces: Spaces
    chosen: Array
    draws: tuple[Array, Array]
    choices: Array

    def randomness(self) -> float:
        """How much two draws differ: 0 if never, and 1 if as much as uniform ones."""
        gaps = np.abs(self.draws[0] - self.draws[1])
        discrete = self.choices > 0
        uniform = np.where(discrete, 1 - 1 / np.maximum(self.choices, 2), 1 / 3)
        return float(np.mean(np.where(discrete, gaps > 0, gaps).mean(0) / uniform))


def field_errors(truth: Array, predicted: Array) -> Array:
    """[3, H, entries]: the mean squared errors of the model, the last observation and the mean."""
    horizon = predicted.shape[1]
    truth, predicted = (x.reshape(*x.shape[:2], -1).astype(float) for x in (truth, predicted))
    origin = truth[0, 0]  # So that an entry that never changes has a variance of exactly zero.
    truth, predicted = truth - origin, predicted - origin
    future, last = truth[:, -horizon:], truth[:, -horizon - 1, None]
    guesses = (predicted, last, future.mean((0, 1)))
    return np.stack([np.square(guess - future).mean(0) for guess in guesses])


def sample_windows(data: Dataset, *, longer: bool = False) -> Rows:
    """Windows that each lie within one episode, as long as the episodes allow.

    `longer` ones show the model as much past as `prediction_error` does.
    """
    count = _IMAGE_WINDOWS if data.spaces.has_images else _WINDOWS
    rng = np.random.default_rng(0)
    lengths = (OBSERVED + HORIZON, 12, 6, 3, 2)
    for length in (4 * CONTEXT, *lengths) if longer else lengths:
        rows = data.sample(8 * count, length, rng)
        whole = ~(rows["is_first"][:, 1:] | rows["is_padding"][:, 1:]).any(1)
        if whole.sum() >= count // 4:
            return index_rows(rows, np.flatnonzero(whole)[:count])
    raise UsageError("The episodes are too short.")


def forecast(agent: "Agent", spaces: Spaces, windows: Rows) -> Forecast:
    size, length = windows["reward"].shape
    observed, draws = max(1, length // 4), 1 if spaces.has_images else _DRAWS
    rows = index_rows(windows, np.tile(np.arange(size), draws))
    seen = index_rows(rows, np.s_[:, :observed])
    future = imagine_after(agent.imagine, spaces, seen, rows["action"][:, observed:])
    columns = spaces.flatten_observation(future["observations"]) | {"reward": future["rewards"]}
    # The mean of choices or of bytes would be neither, so they keep their first draw.
    predicted = {
        key: np.mean(np.split(x, draws), 0, float) if x.dtype.kind == "f" else x[:size]
        for key, x in columns.items()
    }
    return Forecast(spaces, windows, predicted, observed)


def try_actions(agent: "Agent", spaces: Spaces, windows: Rows, task: str | None) -> Actions:
    low, high = bounds(spaces.action)
    allowed = np.ones((len(windows["reward"]), sum(spaces.choices)), bool)  # Data keeps no masks.
    masks = allowed if agent._assembly.codecs[0].needs_mask else None

    def follow(*, deterministic: bool) -> Array:
        state, actions = None, []
        for time in range(windows["reward"].shape[1]):
            row = index_rows(windows, np.s_[:, time])
            action, state = agent.predict(
                spaces.nest_observation(row),
                state,
                deterministic=deterministic,
                previous_action=spaces.nest_action(row["action"]) if time else None,
                task=task,
                action_masks=masks,
            )
            actions.append(spaces.flatten_action(action))
        return (np.concatenate(actions) - low) / np.where(high > low, high - low, 1)

    choices = [
        leaf.choices if leaf.kind == "discrete" else [0] * leaf.size for leaf in spaces.action
    ]
    draws = follow(deterministic=False), follow(deterministic=False)
    return Actions(spaces, follow(deterministic=True), draws, np.concatenate(choices))
