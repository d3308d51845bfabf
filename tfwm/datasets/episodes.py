"""Recorded episodes as readers hand them over, before they become rows."""

import dataclasses
import logging
import re

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.core.spaces import Leaf
from tfwm.datasets.boundaries import cut_short, last_rows, lengths_between
from tfwm.datasets.columns import slabs
from tfwm.datasets.fields import Field, Fields
from tfwm.datasets.table import Period

# What recorders write beside the observations, where a format does not keep the two apart.
LABELS = re.compile(
    r"next_.*|(is_)?(success|terminal|terminated|truncated|timeout|done|first|last)s?|discount"
    r"|episode_(index|id)|timestamp|stage|physics|.*demo_end_pose"
)

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Episodes:
    """E episodes end to end, with N actions in all. Action t was taken at observation t.

    Attributes:
        observations: N rows, or N + E with `includes_final`.
        actions: N rows.
        rewards: N rows, each earned by the action in the same row.
        lengths: [E], the actions in each episode.
        terminated: [E] bool, whether the task ended, rather than the time or the recording.
        includes_final: Whether `observations` closes each episode with its final observation.
        next_observations: N rows, where that is how the final observations are kept.
        observation_leaves: Those that the file declares; the others are guessed.
        action_leaves: As the file declares them; without them, the data gives the bounds.
        normalized_actions: Whether actions are one-hot or in [-1, 1], whatever the task takes.
        infos: Like `observations`; see `Table.infos`.
        unfinished: [E] bool or one for all, whether the recording stopped in mid-episode.
        disturbances: [N, D], measured inputs that act together with the action in the same row.
        action_bounds: The true range of any elements of the action, by their names.
    """

    observations: Fields
    actions: Fields
    rewards: Field | None
    lengths: Array
    terminated: Array
    includes_final: bool = False
    next_observations: Fields | None = None
    observation_leaves: tuple[Leaf, ...] = ()
    action_leaves: tuple[Leaf, ...] = ()
    normalized_actions: bool = False
    infos: Fields = dataclasses.field(default_factory=dict)
    unfinished: Array | bool = False
    disturbances: Field | None = None
    action_bounds: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    period: Period | None = None

    def __post_init__(self) -> None:
        actions = first_field(self.actions)
        actions.require_rows(int(self.lengths.sum()), "the length of its episodes")
        actions.require_beside(self.rewards, self.disturbances, *self.actions.values())
        if not self.observations:
            raise UsageError(f"{actions.source} has no numeric observations.")
        if not len(actions) and not self.includes_final:
            raise UsageError(f"{actions} is empty. An episode needs at least one step.")
        finals = len(self.lengths) * self.includes_final
        reason = f"'{actions.name}'" + (", with final observations," if finals else "")
        for field in (*self.observations.values(), *self.infos.values()):
            field.require_rows(len(actions) + finals, reason)
        if self.next_observations is not None:
            _require_alike(self.observations, self.next_observations)


def first_field(fields: Fields) -> Field:
    return next(iter(fields.values()))


def split_labels(fields: Fields) -> tuple[Fields, Fields]:
    """The observations and the infos, by their names."""
    infos = {path: x for path, x in fields.items() if LABELS.fullmatch(str(path[0]))}
    return {path: x for path, x in fields.items() if path not in infos}, infos


def one_episode(actions: Field, terminated: bool = False) -> tuple[Array, Array]:
    """The `lengths` and `terminated` of a lone episode."""
    return np.array([len(actions)]), np.array([terminated])


def from_transitions(
    observations: Fields,
    actions: Fields,
    rewards: Field | None,
    terminals: Field | None,
    timeouts: Field | None,
    next_observations: Fields | None,
) -> Episodes:
    """Episodes from flat arrays, in which a flag marks the last step of each."""
    steps = first_field(actions)
    steps.require_beside(terminals, timeouts, *observations.values())
    is_terminal, is_timeout = (
        np.zeros(len(steps), bool) if field is None else field.flags()
        for field in (terminals, timeouts)
    )
    is_end = is_terminal | is_timeout
    if timeouts is None and next_observations is not None:
        _require_alike(observations, next_observations)
        unmarked = _jumps(observations, next_observations) & ~is_end
        if unmarked.any():
            log.warning(
                "%s has no timeouts. Ending an episode at each of the %d unflagged rows whose "
                "next observation is not the following row.",
                steps.source,
                unmarked.sum(),
            )
        is_end |= unmarked
    last = last_rows(is_end)
    return Episodes(
        observations,
        actions,
        rewards,
        lengths_between(last),
        is_terminal[last],
        next_observations=next_observations,
        unfinished=cut_short(lengths_between(last), is_end[last]),
    )


def _require_alike(observations: Fields, next_observations: Fields) -> None:
    for path, field in observations.items():
        if path not in next_observations:
            raise UsageError(f"{field} has no counterpart among the next observations.")
        if (following := next_observations[path]).shape != field.shape:
            raise UsageError(
                f"{following} has shape {list(following.shape)}, but '{field.name}' has "
                f"{list(field.shape)}. They must be the same."
            )


def _jumps(observations: Fields, next_observations: Fields) -> Array:
    """[N] bool, where a row's next observation is not the observation in the following row."""
    jumps = np.zeros(len(first_field(observations)), bool)
    for path, field in observations.items():
        for slab in slabs((len(field) - 1, *field.shape[1:])):
            following = field.read(slice(slab.start + 1, slab.stop + 1))
            same = np.isclose(next_observations[path].read(slab), following, 1e-3, 1e-6)
            jumps[slab] |= ~same.reshape(len(same), -1).all(axis=1)
    return jumps
