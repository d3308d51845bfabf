"""Makes variables under explicit names, from the run's seed."""

import contextlib
import dataclasses
import math
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.config.schema import Init
from tfwm.core.errors import UsageError, require_memory
from tfwm.core.rows import Array
from tfwm.execution.graphs import Execution
from tfwm.nn.variables import find_variables


@dataclasses.dataclass(frozen=True)
class Scope:
    """A place in the tree of names; `scope / "encoder"` is one level down.

    Checkpoints store variables under these names, so they are part of the stored format. Initial
    values depend on the seed and the name alone, never on what else was built.
    """

    _holds_nothing = True  # It only knows of the variables that others hold.

    seed: int = 0
    execution: Execution = dataclasses.field(default_factory=Execution)
    path: str = ""
    registry: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)  # Parts with several users.
    foreign: dict[int, str] = dataclasses.field(default_factory=dict)  # Adopted variables, by id.
    parts: list[tuple[str, Any]] = dataclasses.field(default_factory=list)  # Users' own, by path.

    def __truediv__(self, name: str | int) -> "Scope":
        return dataclasses.replace(self, path=f"{self.path}/{name}".lstrip("/"))

    @property
    def variables(self) -> dict[str, tf.Variable]:
        """All that was made at or below this scope, by full name."""
        prefix = f"{self.path}/".lstrip("/")
        return {name: value for name, value in self.registry.items() if name.startswith(prefix)}

    def variable(self, name: str, value: Any, *, trainable: bool = True) -> tf.Variable:
        """A float32 variable, or int64 if `value` is a Python integer.

        Never int32: TensorFlow keeps those on the host, out of reach of XLA on a GPU.
        """
        path = (self / name).path
        assert path not in self.registry, f"{path} was made twice"
        dtype = np.int64 if isinstance(value, int) else np.float32
        self.registry[path] = tf.Variable(np.asarray(value, dtype), trainable=trainable, name=path)
        return self.registry[path]

    def make(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        """`constructor(self, *arguments)`, with whatever variables the result holds adopted."""
        if getattr(constructor, "__module__", "").partition(".")[0] == "tfwm":
            return constructor(self, *arguments)
        with self._seeding_keras():
            part = constructor(self, *arguments)
        self.parts.append((self.path, part))
        self.adopt_all()
        return part

    def adopt_all(self) -> None:
        """Names each variable of a user's part that no scope made, by its attribute's path."""
        known = set(map(id, self.registry.values()))
        for home, part in self.parts:
            for path, variable, _ in find_variables(part, skip=[other for _, other in self.parts]):
                if id(variable) in known:
                    continue
                name = f"{home}/{path}".strip("/")
                if (
                    not (variable.dtype.is_numeric or variable.dtype.is_bool)
                    or not variable.shape.is_fully_defined()
                ):
                    raise UsageError(
                        f"{name} cannot be saved. A variable needs numbers and a fixed shape."
                    )
                while name in self.registry:
                    name += "_"
                self.registry[name], self.foreign[id(variable)] = variable, name
                known.add(id(variable))

    def is_foreign(self, variable: tf.Variable) -> bool:
        return id(variable) in self.foreign

    @contextlib.contextmanager
    def _seeding_keras(self) -> Iterator[None]:
        """Keras draws its layers' seeds from Python's generator, when they are made."""
        state = random.getstate()
        random.seed(int(self.rng().integers(2**63)))
        try:
            yield
        finally:
            random.setstate(state)

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(self.path.encode())])

    def kernel(self, shape: Iterable[int], init: Init, fan_in: int, fan_out: int) -> Array:
        """Initial weights: Glorot uniform, truncated LeCun normal, or normal with std 0.02."""
        rng, shape = self.rng(), tuple(shape)
        made = sum(v.shape.num_elements() for v in self.registry.values())
        require_memory(
            4 * (made + 3 * math.prod(shape)),  # With the optimiser's two moments.
            f"With {self.path}, which is {list(shape)}, the networks",
            "Lower their sizes.",
        )
        if init == "glorot":
            return rng.uniform(-1, 1, shape) * math.sqrt(6 / (fan_in + fan_out))
        values = rng.standard_normal(shape, np.float32)
        if init == "small":
            return 0.02 * values
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(outside.sum(), np.float32)
        return values * (1.1368 / math.sqrt(fan_in))
