"""Calls an environment, and explains when it exits or does not speak Gymnasium's protocol."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium

from tfwm.core.errors import RunError, UsageError

_RESET = "reset() must return (observation, info), and take the keywords seed and options"
_STEP = "step() must return 5 values (observation, reward, terminated, truncated, info)"
_EXTRA_VALUE = "If one of them is a cost, as in Safety-Gymnasium, put it in info['cost']."
_REMEDY = "Update the environment from Gym's old interface to Gymnasium's."
OLD_GYM_REMEDY = (
    "Port the environment (import gymnasium as gym), or install shimmy and wrap it, as in "
    "shimmy.GymV26CompatibilityV0(env=env); before gym 0.26, that is GymV21CompatibilityV0."
)


def require_env(env: object, source: str) -> gymnasium.Env:
    """`env`, if it is a Gymnasium environment that declares both of its spaces."""
    if not isinstance(env, gymnasium.Env):
        refuse_old_gym(env, f"What {source} gives")
        raise UsageError(
            f"Expected {source} to give a gymnasium.Env, but received {type(env).__name__}."
        )
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gymnasium.Space):
            refuse_old_gym(space, f"The {name} of {source}", "Use gymnasium.spaces instead.")
            raise UsageError(
                f"The {name} of {source} is {space!r}. Set it to a gymnasium.spaces.Space "
                "in the constructor."
            )
    return env


def refuse_old_gym(thing: object, subject: str, remedy: str = OLD_GYM_REMEDY) -> None:
    """Gym's classes have the same names as Gymnasium's, so the name alone would mislead."""
    for ancestor in type(thing).__mro__:
        if ancestor.__module__.partition(".")[0] == "gym":
            raise UsageError(
                f"{subject} is a {ancestor.__module__}.{ancestor.__name__}, from the old gym "
                f"package. {remedy}"
            )


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Any]:
    """Resets `env` and returns its observation and info."""
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise UsageError(f"{_RESET}, but {error}. {_REMEDY}") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UsageError(f"{_RESET}, but received {_outline(result)}. {_REMEDY}")
    return result


def checked_step(env: gymnasium.Env, action: Any) -> Sequence[Any]:
    """Steps `env` and returns (observation, reward, terminated, truncated, info)."""
    try:
        result = env.step(action)
    except ValueError as error:
        # A wrapper, such as the time limit, meets the tuple before we do.
        if "too many values to unpack (expected 5" in str(error):
            raise UsageError(f"{_STEP}, but received more. {_EXTRA_VALUE}") from error
        if "(expected 5, got 4)" not in str(error):
            raise
        raise UsageError(f"{_STEP}, but received 4 values. {_REMEDY}") from error
    if not isinstance(result, tuple | list) or len(result) != 5:
        too_many = isinstance(result, tuple | list) and len(result) > 5
        remedy = _EXTRA_VALUE if too_many else _REMEDY
        raise UsageError(f"{_STEP}, but received {_outline(result)}. {remedy}")
    return result


def _outline(result: object) -> str:
    if isinstance(result, tuple):
        return f"{len(result)} values ({', '.join(type(item).__name__ for item in result)})"
    return f"one {type(result).__name__}"


@contextlib.contextmanager
def exit_as_failure() -> Iterator[None]:
    """Turns a `sys.exit` into a RunError. Also a decorator."""
    try:
        yield
    except SystemExit as stop:
        place = traceback.extract_tb(stop.__traceback__)[-1]
        raise RunError(
            f"The environment called sys.exit({stop.code!r}) in {place.name}(), at line "
            f"{place.lineno} of {place.filename}. Have it end the episode, or raise an error."
        ) from stop


def close_env(env: gymnasium.Env) -> None:
    """An exit while closing is no failure, and must not hide one that is being raised."""
    with contextlib.suppress(SystemExit):
        env.close()
