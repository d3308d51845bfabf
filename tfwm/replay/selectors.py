"""Selectors choose which rows of a replay or a dataset an update learns from."""

import abc
import math
from typing import Protocol

import numpy as np

from tfwm.config.imports import import_callable
from tfwm.config.schema import Config
from tfwm.config.values import Fraction, Positive, Scale, coerce
from tfwm.core.errors import UsageError, choose
from tfwm.core.rows import Array

_BLOCK = 1024  # Rows whose priorities share a sum, so that a draw never passes over all rows.


class RowSource(Protocol):
    """A replay or a dataset, as a `Selector` sees it.

    Attributes:
        held: The `range` of the rows that it holds. They are numbered in order of arrival.
        capacity: The most rows that it will ever hold.
    """

    capacity: int

    @property
    def held(self) -> range:
        """The numbers of the rows that it holds now."""

    def column(self, key: str, rows: Array) -> Array:
        """A column such as `reward`, `action` or `is_terminal` at `rows`, in the task's units."""


class Selector(abc.ABC):
    """Chooses rows to learn from. Made as `Selector(**config.selector_args)`, once for each source.

    Each chosen row gets a window around it. A selector is not saved: a resumed run makes a new one.

    Attributes:
        needs_priorities: Whether `update` is called. A learner that gives none is then refused.
    """

    needs_priorities = False

    @abc.abstractmethod
    def sample(self, source: RowSource, count: int, rng: np.random.Generator) -> Array:
        """[count]: numbers from `source.held`."""

    def update(self, source: RowSource, rows: Array, priority: Array) -> None:  # noqa: B027
        """Hears how much there is left to learn from `rows`, after an update. Both are [N]."""


class Uniform(Selector):
    def sample(self, source: RowSource, count: int, rng: np.random.Generator) -> Array:
        return rng.integers(source.held.start, source.held.stop, count)


class Mixed(Uniform):
    """Draws a share of the rows uniformly, so that none is starved, and favours some otherwise."""

    def __init__(self, uniform_share: float) -> None:
        self.uniform_share = coerce("selector_args.uniform_share", uniform_share, Fraction)

    @abc.abstractmethod
    def favoured(self, source: RowSource, quantiles: Array) -> Array:
        """The rows at `quantiles` [N], from 0 to below 1, of the distribution that it favours."""

    def sample(self, source: RowSource, count: int, rng: np.random.Generator) -> Array:
        uniform = super().sample(source, count, rng)
        favoured = self.favoured(source, rng.random(count))
        return np.where(rng.random(count) < self.uniform_share, uniform, favoured)


class Recent(Mixed):
    """A row's chance halves each time that `half_life` newer rows have arrived."""

    def __init__(self, half_life: float = 5000, uniform_share: float = 0.5) -> None:
        super().__init__(uniform_share)
        self.rate = math.log(2) / coerce("selector_args.half_life", half_life, Positive)

    def favoured(self, source: RowSource, quantiles: Array) -> Array:
        held = source.held
        age = -np.log1p(quantiles * math.expm1(-self.rate * len(held))) / self.rate
        return held[-1] - np.minimum(age.astype(np.int64), len(held) - 1)


class Prioritized(Mixed):
    """A row's chance goes with its priority to the power of `exponent` (Schaul et al., 2016).

    A new row has the highest priority so far. As in DreamerV3, no weight corrects for the bias.
    """

    needs_priorities = True

    def __init__(self, exponent: float = 0.6, uniform_share: float = 0.25) -> None:
        super().__init__(uniform_share)
        self.exponent = coerce("selector_args.exponent", exponent, Scale)
        self._weights, self._sums, self._highest = SideColumn((), np.float64), np.zeros(0), 1.0

    def favoured(self, source: RowSource, quantiles: Array) -> Array:
        self._assign(self._weights.admit(source), self._highest)
        block, rest = _search(self._sums[None], quantiles)
        place = block * _BLOCK + _search(self._blocks[block], rest)[0]
        return source.held.start + (place - source.held.start) % source.capacity

    def update(self, source: RowSource, rows: Array, priority: Array) -> None:
        finite = np.isfinite(priority)  # A skipped update says nothing of its rows.
        weights = np.maximum(priority[finite].astype(np.float64), 1e-6) ** self.exponent
        self._highest = weights.max(initial=self._highest)
        self._assign(rows[finite] % source.capacity, weights)

    @property
    def _blocks(self) -> Array:
        return self._weights.values.reshape(-1, _BLOCK)

    def _assign(self, places: Array, weights: Array | float) -> None:
        self._weights.values[places] = weights
        self._sums.resize(len(self._blocks), refcheck=False)
        changed = np.unique(places // _BLOCK)
        self._sums[changed] = self._blocks[changed].sum(1)


class SideColumn:
    """A value for each row of a source, kept beside it. Row r is at `r % source.capacity`."""

    def __init__(self, shape: tuple[int, ...], dtype: type) -> None:
        self.values: Array = np.zeros([0, *shape], dtype)
        self._known = 0

    def admit(self, source: RowSource) -> Array:
        """Makes zeros for the rows that have arrived since the last call. Returns their places."""
        held = source.held
        if len(held) > len(self.values):
            size = math.ceil(len(held) / _BLOCK) * _BLOCK
            self.values.resize([size, *self.values.shape[1:]], refcheck=False)
        places = np.arange(max(self._known, held.start), held.stop) % source.capacity
        self.values[places], self._known = 0, held.stop
        return places


_BUILT_IN = {"uniform": Uniform, "recent": Recent, "prioritized": Prioritized}


def make_selector(config: Config) -> Selector:
    name = config.selector
    if ":" in name:
        make = import_callable(name, "replay selector")
    else:
        make = _BUILT_IN[choose(name, _BUILT_IN, "value of selector")]
    try:
        return make(**config.selector_args)
    except TypeError as error:
        raise UsageError(
            f"The replay selector {name} cannot be made with selector_args {config.selector_args}: "
            f"{error}."
        ) from error


def _search(weights: Array, quantiles: Array) -> tuple[Array, Array]:
    """The entry of `weights` [N or 1, K] at each quantile [N], and the quantile inside it."""
    edges = np.cumsum(weights, 1)
    target = np.minimum(quantiles * edges[:, -1], np.nextafter(edges[:, -1], 0))[:, None]
    index = (edges <= target).sum(1, keepdims=True)
    upper, weight = (np.take_along_axis(x, index, 1) for x in (edges, weights))
    return index[:, 0], np.maximum(0, 1 - (upper - target) / weight)[:, 0]
