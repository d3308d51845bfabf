"""Asks a world model what follows recorded rows. No TensorFlow."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tfwm.core.rows import Array, Rows
from tfwm.core.spaces import Spaces

Imagine: TypeAlias = Callable[..., dict[str, Any]]
"""`Agent.imagine`."""


def imagine_after(
    imagine: Imagine, spaces: Spaces, seen: Rows, future: Array, **options: Any
) -> dict[str, Any]:
    """What `imagine` expects after `seen` [N, T, ...], under the flat actions `future` [N, H, A].

    Rows hold any disturbances at the end of the action, and `imagine` takes them apart from it.
    """
    controls, past = spaces.controls(), seen["action"][:, 1:]
    size = controls.action_size
    if spaces.disturbances:
        options |= {"disturbances": past[..., size:], "forecast": future[..., size:]}
    actions = (controls.nest_action(x[..., :size]) for x in (past, future))
    return imagine(spaces.nest_observation(seen), *actions, **options)
