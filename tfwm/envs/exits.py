"""Keeps an environment's `sys.exit` from ending the program, perhaps with a status of success."""

import contextlib
import traceback
from collections.abc import Iterator

import gymnasium

from tfwm.core.errors import RunError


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
