"""Finds the variables that a part holds: its own, plain `tf.Variable`s, and those of Keras."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

_KERAS = {"keras", "tf_keras"}
_OPAQUE = {"builtins", "numpy", "tensorflow", "types", "functools", "logging", "threading"}


class FoundVariable(NamedTuple):
    """`path` leads from the part to the variable by attribute names, as in `layers/0/kernel`."""

    path: str
    variable: tf.Variable
    trainable: bool


def find_variables(part: Any, skip: Iterable[Any] = ()) -> list[FoundVariable]:
    """Each variable once, in a stable order, but for those reached through an object in `skip`.

    Those of a frozen Keras layer are not trainable.
    """
    found: dict[int, FoundVariable] = {}
    for path, leaf in _leaves(part, "", {id(x): x for x in skip if x is not part}):
        if isinstance(leaf, tf.Variable):
            found.setdefault(id(leaf), FoundVariable(path, leaf, leaf.trainable))
            continue
        trained = set(map(id, getattr(leaf, "trainable_variables", ())))
        for index, wrapper in enumerate(leaf.variables):
            variable = wrapper if isinstance(wrapper, tf.Variable) else wrapper.value
            # By position, since Keras numbers its layers' names in the order of their making.
            name = f"{path}/{index}".lstrip("/")
            found.setdefault(id(variable), FoundVariable(name, variable, id(wrapper) in trained))
    return list(found.values())


def is_built(part: Any) -> bool:
    """False while it holds a Keras layer that has yet to make its variables."""
    return all(getattr(leaf, "built", True) for _, leaf in _leaves(part, "", {}))


def _leaves(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # Kept alive, or another object could take its id.
    homes = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    if isinstance(value, tf.Variable) or (_KERAS & set(homes) and hasattr(value, "variables")):
        yield path, value
        return
    children: Any = ()
    if isinstance(value, Mapping):
        children = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    elif _KERAS & set(homes) and hasattr(value, "regularizer"):  # A variable of Keras, on its own.
        yield from _leaves(value.value, path, seen)
    elif isinstance(value, type) or getattr(type(value), "_holds_nothing", False):
        return
    elif isinstance(value, tf.__internal__.tracking.AutoTrackable) or homes[0] not in _OPAQUE:
        attributes = getattr(value, "__dict__", {}).items()
        children = sorted(item for item in attributes if not item[0].startswith("_self_"))
    for name, child in children:
        yield from _leaves(child, f"{path}/{name}".lstrip("/"), seen)
