"""Makes variables under explicit names, from the run's seed."""

import dataclasses
import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfwm.core.config.schema import Init
from tfwm.core.memory import require_memory
from tfwm.core.rows import Array
from tfwm.nn.execution import Execution


@dataclasses.dataclass(frozen=True)
class Scope:
    """A place in the tree of names; `scope / "encoder"` is one level down.

    Checkpoints store variables under these names, so they are part of the stored format. Initial
    values depend on the seed and the name alone, never on what else was built.
    """

    seed: int = 0
    execution: Execution = dataclasses.field(default_factory=Execution)
    path: str = ""
    registry: dict[str, tf.Variable] = dataclasses.field(default_factory=dict)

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
