"""Passes the user's `task_args` to a constructor."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tfwm.core.errors import UsageError, suggest


def check_arguments(
    constructor: Callable[..., Any], arguments: Mapping[str, Any], task: str, *also: str
) -> None:
    """Refuses arguments that are neither parameters of `constructor` nor named in `also`."""
    parameters = inspect.signature(constructor).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    known += also
    for name in arguments:
        if name not in known:
            advice = suggest(name, known) if known else "It takes none."
            raise UsageError(f"task_args has '{name}', which {task} does not take. {advice}")


@contextmanager
def blaming_arguments(arguments: Mapping[str, Any], task: str) -> Iterator[None]:
    """Reports a constructor's complaint about its arguments as the user's mistake."""
    try:
        yield
    except UsageError:
        raise
    except (TypeError, ValueError, LookupError, AssertionError) as error:
        # Without arguments, it is a bug in the environment, and its traceback is what helps.
        if not arguments and "required" not in str(error):
            raise
        raise UsageError(
            f"Could not create {task} with task_args {dict(arguments)}: {error!r}"
        ) from error


def rendering_arguments(constructor: Callable[..., Any]) -> dict[str, str]:
    """Asks for frames if an environment class offers them, so that videos work."""
    metadata = getattr(constructor, "metadata", None)
    offered = isinstance(metadata, Mapping) and "rgb_array" in metadata.get("render_modes", ())
    ancestors = inspect.getmro(constructor) if inspect.isclass(constructor) else ()
    for ancestor in ancestors if offered else ():
        parameters = inspect.signature(ancestor).parameters
        if "render_mode" in parameters:
            return {"render_mode": "rgb_array"}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return {}
