"""`--grid KEY=A,B`: the combinations of a sweep, and a folder's name for each."""

import hashlib
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tfwm.analysis.groups import show
from tfwm.cli.flags import parse_flags
from tfwm.config.keys import flatten
from tfwm.config.loading import resolve_preset
from tfwm.config.yaml_files import plain
from tfwm.core.errors import UsageError

_LONGEST_NAME = 120


class Choice(NamedTuple):
    """One value of one key: its flag, and its one spelling however it was typed."""

    key: str
    value: str
    words: list[str]


def read_grid(entries: Sequence[str], fixed: Collection[str]) -> dict[str, list[Choice]]:
    """The choices by key. `fixed` are the keys that have a flag of their own."""
    grid = {}
    for entry in entries:
        name, equals, values = entry.partition("=")
        key = name.strip().replace("-", "_")
        if not (key and equals and values):
            raise UsageError(f"--grid has '{entry}'. Write KEY=A,B, with no space in it.")
        if key in grid or key in fixed or key == "logdir":
            raise UsageError(f"{key} is set twice. Give it once, as a flag or in --grid.")
        grid[key] = [_choice(key, value.strip()) for value in _split(values)]
        spellings = [choice.value for choice in grid[key]]
        if twice := [value for value in spellings if spellings.count(value) > 1]:
            raise UsageError(f"--grid has {key}={twice[0]} twice. Remove one.")
    return grid


def combinations(grid: dict[str, list[Choice]]) -> dict[str, list[str]]:
    """The flags of each, by a name that does not depend on the order of the keys."""
    return {
        _folder_name(choices): [word for choice in choices for word in choice.words]
        for choices in itertools.product(*(grid[key] for key in sorted(grid)))
    }


def _split(values: str) -> list[str]:
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for letter in values:
        depth += (letter in "[{") - (letter in "]}")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return parts


def _choice(key: str, text: str) -> Choice:
    if key == "configs":
        presets = [resolve_preset(name) for name in text.split("+") if name not in ("", "none")]
        return Choice(key, show(presets), ["--configs", *presets] if presets else [])
    if not text:
        raise UsageError(f"--grid has an empty value for {key}. Remove the comma or the space.")
    words = [f"--{key}={text}"]
    ((known, value),) = flatten(parse_flags(words)[1]).items()
    return Choice(key, show(plain(value if known == key else next(iter(value.values())))), words)


def _folder_name(choices: Sequence[Choice]) -> str:
    name = ",".join(f"{choice.key}={choice.value}" for choice in choices)
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return (
        name if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
    )
