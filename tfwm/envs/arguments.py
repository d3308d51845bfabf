"""Passes the user's `task_args` to a constructor."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError, suggest
from tfwm.core.literals import decode, encode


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
    if offered and inspect.isclass(constructor) and "render_mode" in parameters_of(constructor):
        return {"render_mode": "rgb_array"}
    return {}


def parameters_of(constructor: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its parameters, and those of the base classes to which it passes `**kwargs`."""
    bound = constructor.func if isinstance(constructor, functools.partial) else constructor
    ancestors = inspect.getmro(bound)[1:] if inspect.isclass(bound) else ()
    found: dict[str, inspect.Parameter] = {}
    chain: list[Callable[..., Any]] = [constructor, *ancestors]
    for function in chain:
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # A base class written in C may have none to read.
            break
        found = {**parameters, **found}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return found


def is_literal(value: Any) -> bool:
    """Whether a worker would be given an equal value."""
    try:
        np.testing.assert_equal(decode(encode(value)), value)
    except (AssertionError, TypeError, ValueError, RecursionError):
        return False
    return True


def own_copy(value: Any) -> Any:
    """Containers that one environment can change without the next noticing, as in a worker."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(own_copy, value))
    return value.copy() if type(value) is np.ndarray else value
