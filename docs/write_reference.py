"""Writes api.md from the docstrings of the public names: `make docs`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tfwm

PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

Every name that `tfwm` exports. Anything else is private, and may change. `make docs` writes this
page from the docstrings; [Python](python.md) and [extending](extending.md) show the names in use.

Axes: B rows of a batch, T steps of a window, N any rows, H steps of a rollout, F features, A action
entries, D vector entries.
"""


def signature(function: Any) -> str:
    """Names and defaults. The docstrings give shapes, which say more than types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "cls")]
    return re.sub(r"=<.*?>(?=[,)])", "=...", str(inspect.Signature(bare)))


def prose(thing: Any) -> str:
    """Its own docstring as Markdown, with each `Args:` or the like as a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"^    ([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.MULTILINE)
    return "" if re.fullmatch(r"\w+\(.*\)", text) else text  # Python made that one up.


def members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property):
            yield f"### `{kind.__name__}.{name}`\n\n{prose(member)}"
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            required = " (required)" * getattr(function, "__isabstractmethod__", False)
            call = f"{kind.__name__}.{name}{signature(function)}"
            yield f"### `{call}`{required}\n\n{prose(function)}"


def reference() -> str:
    names = sorted(tfwm.__all__, key=str.lower)
    sections = [HEADER, " · ".join(f"[{name}](#{name.lower()})" for name in names)]
    for name in names:
        thing = getattr(tfwm, name)
        sections.append(f"## {name}")
        if inspect.isfunction(thing) or {"__init__", "_fields"} & vars(thing).keys():
            call = thing.__init__ if "__init__" in vars(thing) else thing
            sections.append(f"`tfwm.{name}{signature(call)}`")
        sections += [prose(thing), *(members(thing) if inspect.isclass(thing) else ())]
    return "\n\n".join(filter(None, map(str.strip, sections))) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
