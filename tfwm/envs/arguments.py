"""Passes the user's `task_args` to a constructor."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError, suggest
from tfwm.core.literals import decode, encode

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_arguments(
    constructor: Callable[..., Any],
    arguments: Mapping[str, Any],
    task: str,
    defaults: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The `arguments` that `task` can take. `defaults` add to those of its `constructor`."""
    parameters = _parameters(constructor)
    defaults = {**{name: p.default for name, p in parameters.items()}, **(defaults or {})}
    direct = inspect.signature(constructor).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in direct)
    for name in arguments:
        if name not in defaults and not takes_any:
            advice = suggest(name, defaults) if defaults else "It takes none."
            raise UsageError(f"task_args has '{name}', which {task} does not take. {advice}")
    return _read_words(dict(arguments), defaults, "task_args")


def _read_words(value: Any, default: Any, key: str) -> Any:
    """Reads `no` and its like as `default`'s type. YAML leaves them text, and any text is true."""
    if type(value) is dict:
        inner = default if isinstance(default, Mapping) else {}
        return {name: _read_words(x, inner.get(name), f"{key}.{name}") for name, x in value.items()}
    if type(value) in (list, tuple):
        first = default[0] if isinstance(default, list | tuple) and default else None
        return type(value)(_read_words(item, first, key) for item in value)
    if not isinstance(value, str) or value.lower() not in _BOOLEANS or isinstance(default, str):
        return value
    if not isinstance(default, bool):
        raise UsageError(
            f"{key} is '{value}', and no default value says whether that is a boolean or text. "
            "Write true or false without quotes, or give the parameter a default that is text."
        )
    return _BOOLEANS[value.lower()]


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
    if offered and inspect.isclass(constructor) and "render_mode" in _parameters(constructor):
        return {"render_mode": "rgb_array"}
    return {}


def _parameters(constructor: Callable[..., Any]) -> dict[str, inspect.Parameter]:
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


def copy_containers(value: Any) -> Any:
    """Containers that one environment can change without the next noticing, as in a worker."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_containers, value))
    return value.copy() if type(value) is np.ndarray else value
