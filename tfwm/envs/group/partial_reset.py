"""Resets some members of a vector environment, whatever its wrappers make of `reset_mask`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation

from tfwm.core.rows import Array


def reset_members(env: VectorEnv, mask: Array, seed: Any = None) -> tuple[Any, Any]:
    """Resets the members in `mask` alone, and returns everyone's observations and info.

    A wrapper may drop the mask, consume it or refuse it, so each layer is handed its own.
    """
    layers = [env]
    while isinstance(layers[-1], VectorWrapper):
        layers.append(layers[-1].env)
    reached: list[VectorEnv] = []

    def masked(layer: VectorEnv) -> Callable[..., Any]:
        original = layer.reset

        def reset(seed: Any = None, options: dict[str, Any] | None = None) -> Any:
            reached.append(layer)
            others = {key: value for key, value in (options or {}).items() if key != "reset_mask"}
            # It refuses a mask, although it keeps nothing about any one member.
            if isinstance(layer, NormalizeObservation):
                return original(seed=seed, options=others or None)
            try:
                return original(seed=seed, options={"reset_mask": mask, **(options or {})})
            except (ValueError, AssertionError, NotImplementedError) as error:
                if layer is layers[-1] or reached[-1] is not layer:
                    raise
                _warn_of_refusal(layer, error)
                return original(seed=seed, options=others or None)

        return reset

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_resetting_with(layer, masked(layer)))
        return env.reset(seed=seed)


@contextlib.contextmanager
def _resetting_with(layer: VectorEnv, reset: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(layer)
    own = attributes.get("reset")
    attributes["reset"] = reset
    try:
        yield
    finally:
        del attributes["reset"]
        if own is not None:
            attributes["reset"] = own


def _warn_of_refusal(wrapper: VectorEnv, error: Exception) -> None:
    warnings.warn(
        f"{type(wrapper).__name__} refuses to reset some members alone ({error}), so it is told of "
        "a full reset while the others play on. If it keeps state for each member, wrap the single "
        "environments instead.",
        stacklevel=1,
    )
