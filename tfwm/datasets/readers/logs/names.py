"""The columns that a user names, and where they are in a header."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from tfwm.core.errors import UsageError, suggest
from tfwm.datasets.fields import FieldPath
from tfwm.datasets.readers.logs.options import OPTIONS

Names: TypeAlias = str | int | Sequence[str | int]
Groups: TypeAlias = dict[FieldPath, tuple[str, ...]]

ROLES = ("observation", "action", "disturbance", "reward", "episode", "time")
KEYS = (*ROLES, "action_bounds", *OPTIONS)
EXAMPLE = (
    "--dataset_args.observation NAME... --dataset_args.action NAME..., or in Python "
    "load_dataset(path, observation=[...], action=[...])"
)
LISTED = 40
LARGEST = 1e38  # It fits a float32.


@dataclasses.dataclass(frozen=True)
class Columns:
    """What each column is to an agent. A group of columns is one vector, in the order given.

    Attributes:
        action_bounds: The true range of those action columns for which it is known.
        files: How many are read together.
        are_joined: Whether those are joined by time, so that each may have only some columns.
    """

    observation: Groups = dataclasses.field(default_factory=dict)
    action: Groups = dataclasses.field(default_factory=dict)
    disturbance: tuple[str, ...] = ()
    reward: tuple[str, ...] = ()
    episode: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    action_bounds: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    files: int = 1
    are_joined: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Columns":
        for key in arguments:
            if key not in KEYS:
                raise UsageError(f"dataset_args has no key '{key}'. {suggest(key, KEYS)}")
        names: dict[str, Any] = {role: _names(role, arguments.get(role)) for role in ROLES[2:]}
        columns = cls(
            _groups("observation", arguments.get("observation")),
            _groups("action", arguments.get("action")),
            **names,
        )
        if len(columns.reward) > 1:
            raise UsageError(f"reward names {len(columns.reward)} columns. Name one.")
        for name in set(_members(columns.observation)) & set(_members(columns.action)):
            raise UsageError(
                f"'{name}' is named as an observation and as an action, so the agent would see "
                "each action before taking it. Name it once."
            )
        for role in ("observation", "action"):
            for name in set(columns.disturbance) & set(_members(getattr(columns, role))):
                raise UsageError(
                    f"'{name}' is named as an {role} and as a disturbance. Name it once: as a "
                    "disturbance if it acts on the plant, and the actions do not change it."
                )
        ranges = _ranges(arguments.get("action_bounds"), _members(columns.action))
        return dataclasses.replace(columns, action_bounds=ranges)

    def to_arguments(self) -> dict[str, Any]:
        def plain(names: Groups | tuple[str, ...]) -> Any:
            if isinstance(names, tuple):
                return list(names)
            return plain(names[()]) if () in names else {k[0]: list(v) for k, v in names.items()}

        given = {role: plain(getattr(self, role)) for role in ROLES if getattr(self, role)}
        ranges = {name: list(ends) for name, ends in self.action_bounds.items()}
        return given | ({"action_bounds": ranges} if ranges else {})

    @property
    def readings(self) -> list[str]:
        return _members(self.observation)

    @property
    def quantities(self) -> list[str]:
        """Those that must hold numbers."""
        groups = (_members(self.observation), _members(self.action), self.disturbance, self.reward)
        return list(dict.fromkeys(name for group in groups for name in group))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.quantities, *self.episode, *self.time]))

    @property
    def are_numbers(self) -> bool:
        return bool(self.names) and all(name.isdecimal() for name in self.names)

    def count_in(self, header: Sequence[str]) -> int:
        return len(set(map(_loosely, self.names)) & set(map(_loosely, header)))

    def locate(self, header: Sequence[str], source: object) -> dict[str, int]:
        """The place of each named column. Case and spacing count only where they have to.

        Numbers count the columns from 0, unless the header has them as names.
        """
        header = [_trimmed(name) for name in header]
        listed = ", ".join(repr(name[:60]) for name in header[:LISTED] if name)
        listed = f"Its columns are {listed}{', ...' if len(header) > LISTED else '.'}"
        if not any(header):
            listed = f"It has no header, so give its columns by number, 0 to {len(header) - 1}."
        if self.are_numbers and not self.count_in(header):
            header = [str(place) for place in range(len(header))]
        if not (self.observation and self.action):
            raise UsageError(
                f"{source} is a log, so say which columns are the observation and the action: "
                f"{EXAMPLE}. {listed}"
            )
        places: dict[str, int] = {}
        for name in self.names:
            found = [i for i, other in enumerate(header) if other == _trimmed(name)]
            found = found or [i for i, x in enumerate(header) if _loosely(x) == _loosely(name)]
            if not found and self.are_joined and self.files > 1:
                continue
            if not found:
                fix = " To join files by time, give a period." if self.files > 1 else ""
                raise UsageError(f"{source} has no column '{name}'. {listed}{fix}")
            if len(found) > 1:
                raise UsageError(f"{source} has {len(found)} columns '{name}'. Rename all but one.")
            for other in (other for other, place in places.items() if place == found[0]):
                raise UsageError(f"'{other}' and '{name}' are one column in {source}. {listed}")
            places[name] = found[0]
        for names in (self.quantities, self.time):
            if names and not places.keys() & names:
                raise UsageError(
                    f"{source} has no column {' or '.join(map(repr, names))}. {listed}"
                )
        return places


def _groups(role: str, value: Any) -> Groups:
    named = {(str(k),): v for k, v in value.items()} if isinstance(value, Mapping) else {(): value}
    return {path: names for path, each in named.items() if (names := _names(role, each))}


def _ranges(value: Any, actions: list[str]) -> dict[str, tuple[float, float]]:
    """One pair serves for every action."""
    if value is None:
        return {}
    if not actions:
        raise UsageError("action_bounds is for the action columns of a log. Name those as action.")
    ranges, known = {}, {_loosely(name): name for name in actions} | {x: x for x in actions}
    for key, ends in (
        value if isinstance(value, Mapping) else dict.fromkeys(actions, value)
    ).items():
        if not (name := known.get(str(key)) or known.get(_loosely(str(key)))):
            raise UsageError(
                f"action_bounds has '{key}', which is not one of the actions {actions}."
            )
        try:
            low, high = map(float, () if isinstance(ends, str) else ends)
        except (TypeError, ValueError, OverflowError):
            low = high = 0
        if not -LARGEST < low < high < LARGEST:
            raise UsageError(
                f"action_bounds has {ends!r:.80} for '{key}'. Give [low, high], two finite numbers "
                "with the lower first."
            )
        ranges[name] = low, high
    return ranges


def _names(role: str, value: Any) -> tuple[str, ...]:
    if value is None or (isinstance(value, str) and not value):
        return ()
    is_several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if is_several else [value]
    if isinstance(value, set) or not all(map(_is_name, items)):
        raise UsageError(f"{role} is {value!r}. Give a column's name in quotes, or a list of them.")
    names = tuple(str(item).strip() for item in items)
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"{role} names '{name}' twice. Name it once.")
    return names


def _is_name(item: Any) -> bool:
    return isinstance(item, str | Integral) and not isinstance(item, bool)


def _members(groups: Groups) -> list[str]:
    return [name for names in groups.values() for name in names]


def _trimmed(name: str) -> str:
    """NumPy, MATLAB and many loggers write the header as a comment."""
    return re.sub(r"^(#|% )\s*(?=\S)", "", name.strip())


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", _trimmed(name)).casefold())
