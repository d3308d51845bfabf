"""What an agent observes and does, described without Gymnasium so that it can be stored."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import FLAGS, Array, Rows

Kind = Literal["vector", "image", "discrete"]

SMALLEST_IMAGE = 16  # The least height and width at which an array is taken for an image.
MASK_KEYS = ("action_mask", "action_masks")  # Of a mask in an observation or in `info`.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array inside a possibly nested observation or action.

    Attributes:
        path: Dict keys and tuple positions from the root; empty if the root is the array.
        kind: A `vector` is any array of quantities, a `discrete` one an array of choices. An
            `image` is [H, W], [H, W, C] or [C, H, W], or a stack of those such as [K, H, W, C] or
            [H, W, C, K]. Only uint8 images are scaled as pixels.
        shape: As the environment gives it.
        dtype: As the environment gives it.
        low: Flat, inclusive, per element. Set for actions and for discrete observations.
        high: Likewise.
        channels_first: Whether an image is [..., C, H, W].
        pixel_range: The lowest and highest value that a uint8 image declares.
        elements: What a log calls each element. Leaves are equal whatever these are.
        categories: The text of each choice from `low` on, where a dataset has them. Likewise.
    """

    path: tuple[str | int, ...]
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    channels_first: bool = False
    pixel_range: tuple[int, int] = (0, 255)
    elements: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    categories: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def height_axis(self) -> int:
        """Where an image has its height. Its width follows, and every other axis is channels."""
        if self.channels_first:
            return len(self.shape) - 2
        return 0 if len(self.shape) <= 3 or is_stacked_last(self.shape) else len(self.shape) - 3

    @property
    def resolution(self) -> tuple[int, int]:
        """An image's height and width."""
        return self.shape[self.height_axis], self.shape[self.height_axis + 1]

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each element of a discrete leaf can take."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def label(self) -> str:
        """The name that users know it by, as in `arm/joints`; empty for the root."""
        return "/".join(map(str, self.path))

    @property
    def stored_dtype(self) -> str:
        """Its type in rows and in exports."""
        if self.kind == "image" and self.dtype == "uint8":
            return "uint8"
        return "int32" if self.kind == "discrete" else "float32"

    def key(self, prefix: str) -> str:
        """Its name in rows and in exports. The prefix keeps users' keys apart from ours."""
        return re.sub(r"[^A-Za-z0-9]", "_", "_".join([prefix, *map(str, self.path)]))

    def outside(self, values: Array) -> Array:
        """Those of `values` [..., *shape] that a choice or a pixel cannot be."""
        if self.kind == "discrete":
            low, high = np.reshape(self.low, self.shape), np.reshape(self.high, self.shape)
        elif self.stored_dtype == "uint8":
            low, high = np.array(self.pixel_range, np.uint8)
        else:
            return np.zeros(0)
        wrong = (values < low) | (values > high)
        return values[wrong | (values % 1 != 0) if values.dtype.kind == "f" else wrong]

    @property
    def allowed(self) -> str:
        """What `outside` lets through, in words."""
        ends = self.low + self.high or self.pixel_range
        return f"{self.dtype} values from {min(ends):g} to {max(ends):g}"

    def pick(self, nest: Any) -> Any:
        for part in self.path:
            nest = nest[part]
        return nest

    def __str__(self) -> str:
        return f"{self.label} {self.kind} {list(self.shape)}".strip()


@dataclasses.dataclass(frozen=True)
class Spaces:
    """A task's observation and action leaves, each sorted by path.

    Rows hold an action as one float32 vector: its leaves flattened and joined, in the
    environment's units, with a choice stored as its number.

    Attributes:
        episode_length: The most decisions in an episode, where that is known.
        action_repeat: The frames in a decision, where that is known.
        rewarded: False for an agent that has only a world model, from data without rewards.
        from_data: True for an agent that was made from recorded data, with no task.
        signals: Which of `action_mask` and `cost` are recorded from the environment.
        mask_order: The action's leaves, by index, as its space lists them. Empty if by path.
        bounds_from_data: Whether the action's bounds were read off a dataset, and no environment
            has given them.
        disturbances: How many of the last entries of a flat action are measured inputs that are
            not ours to set. If any are, `action` is a dict of the real `action` and the vector
            `disturbance`. That one's bounds are only the range of the data, so never clip to them.
    """

    observation: tuple[Leaf, ...]
    action: tuple[Leaf, ...]
    episode_length: int | None = None
    action_repeat: int | None = None
    rewarded: bool = True
    signals: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    mask_order: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    bounds_from_data: bool = dataclasses.field(default=False, compare=False)
    disturbances: int = 0
    from_data: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        for name, prefix in (("observation", "obs"), ("action", "action")):
            leaves = sorted(getattr(self, name), key=lambda leaf: leaf.path)
            object.__setattr__(self, name, tuple(leaves))
            _check_names(leaves, name, prefix)

    @property
    def observations(self) -> dict[str, Leaf]:
        """The observation's leaves by their key in rows."""
        return {leaf.key("obs"): leaf for leaf in self.observation}

    @property
    def action_size(self) -> int:
        return sum(leaf.size for leaf in self.action)

    @property
    def disturbance(self) -> Leaf | None:
        """The vector of disturbances, with their columns' names as its `elements`."""
        return self.action[-1] if self.disturbances else None

    def controls(self) -> "Spaces":
        """Without the disturbances: the action as users know it, and the start of a flat one."""
        if not self.disturbances:
            return self
        action = tuple(dataclasses.replace(x, path=x.path[1:]) for x in self.action[:-1])
        return dataclasses.replace(self, action=action, disturbances=0)

    def with_disturbance(self, leaf: Leaf) -> "Spaces":
        """The inverse of `controls`."""
        action = [dataclasses.replace(x, path=("action", *x.path)) for x in self.action]
        action.append(dataclasses.replace(leaf, path=("disturbance",)))  # It sorts last.
        return dataclasses.replace(self, action=tuple(action), disturbances=leaf.size)

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each discrete entry of the action can take."""
        return tuple(n for leaf in self.action if leaf.kind == "discrete" for n in leaf.choices)

    @property
    def is_choice(self) -> Array:
        """bool [action_size]: which entries of a flat action are discrete."""
        return np.array([leaf.kind == "discrete" for leaf in self.action for _ in leaf.low])

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.observation)

    @property
    def columns(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each column of one row."""
        return {
            **{key: (leaf.shape, leaf.stored_dtype) for key, leaf in self.observations.items()},
            "action": ((self.action_size,), "float32"),
            "reward": ((), "float32"),
            **dict.fromkeys(FLAGS, ((), "bool")),
        }

    @property
    def recorded_columns(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """With the signals, which environments and replays have and datasets do not."""
        layouts = {"action_mask": ((sum(self.choices),), "bool"), "cost": ((), "float32")}
        return self.columns | {name: layouts[name] for name in self.signals}

    def blank_rows(self, *leading: int) -> Rows:
        """Zeros [*leading, ...] in every recorded column."""
        layouts = self.recorded_columns.items()
        return {key: np.zeros([*leading, *shape], dtype) for key, (shape, dtype) in layouts}

    def recording(self, *, masks: bool, costs: bool) -> "Spaces":
        """These spaces with just those signals, and with masks only if the task has any."""
        observed = any(leaf.path and leaf.path[0] in MASK_KEYS for leaf in self.observation)
        has_masks = self.choices and (observed or "action_mask" in self.signals)
        wanted = {"action_mask": masks and has_masks, "cost": costs}
        return dataclasses.replace(self, signals=tuple(name for name in wanted if wanted[name]))

    def with_signals(self, rows: Rows) -> Rows:
        """`rows`, with zeros for each signal that it lacks. A mask of zeros is unknown."""
        key, leaf = next(iter(self.observations.items()))
        leading = rows[key].shape[: rows[key].ndim - len(leaf.shape)]
        layouts = self.recorded_columns
        return {x: np.zeros(leading + layouts[x][0], layouts[x][1]) for x in self.signals} | rows

    @property
    def row_bytes(self) -> int:
        return sum(
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.columns.values()
        )

    def flatten_observation(self, observation: Any) -> Rows:
        """Copies a native observation into columns. Leading axes are kept."""
        return {
            key: _read(leaf, observation, "observation", leaf.stored_dtype)
            for key, leaf in self.observations.items()
        }

    def nest_observation(self, rows: Rows) -> Any:
        """The native observation in `rows`. Leading axes are kept."""
        return _nest(self.observation, [rows[key] for key in self.observations])

    def flatten_action(self, action: Any) -> Array:
        """A native action as float32 [..., A]."""
        parts = []
        for leaf in self.action:
            value = _read(leaf, action, "action", "float32")
            parts.append(value.reshape(*value.shape[: value.ndim - len(leaf.shape)], leaf.size))
        return np.concatenate(parts, axis=-1)

    def nest_action(self, action: Array, *, clip: bool = True) -> Any:
        """The native action in float32 [..., A], with all but disturbances inside their bounds."""
        edges = np.cumsum([leaf.size for leaf in self.action])[:-1]
        values = []
        for leaf, part in zip(self.action, np.split(action, edges, axis=-1), strict=True):
            whole = not np.issubdtype(leaf.dtype, np.floating)
            part = np.rint(part) if whole else part
            if clip and leaf is not self.disturbance:
                part = np.clip(part, leaf.low, leaf.high)
            values.append(part.reshape(action.shape[:-1] + leaf.shape))
        return _nest(self.action, values)

    def require_same(self, other: "Spaces", name: str, other_name: str) -> None:
        """Refuses spaces whose arrays differ from these in name, kind or shape."""
        if bool(self.disturbances) != bool(other.disturbances):
            has, lacks = (name, other_name) if self.disturbances else (other_name, name)
            raise UsageError(
                f"There are measured disturbances in {has}, and none in {lacks}. Name the same "
                "ones in every dataset. An environment cannot give any: step it yourself with "
                "predict(..., forecast=), or make them part of the log's observation."
            )
        for part in ("observation", "action"):
            ours, theirs = (_outline(getattr(spaces, part)) for spaces in (self, other))
            if ours != theirs:
                raise UsageError(
                    f"The {part} of {name} is ({ours}), but that of {other_name} is "
                    f"({theirs}). Use a task, dataset and agent that belong together."
                )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Spaces":
        leaves = {
            part: [_restore(Leaf, leaf) for leaf in stored[part]]
            for part in ("observation", "action")
        }
        return _restore(cls, stored | leaves)


def _restore(cls: Any, stored: dict[str, Any]) -> Any:
    values = (stored[field.name] for field in dataclasses.fields(cls))
    return cls(*(tuple(value) if isinstance(value, list) else value for value in values))


def bounds(leaves: Sequence[Leaf]) -> tuple[Array, Array]:
    """The lowest and highest action, float32 [A] each."""
    return (
        np.concatenate([leaf.low for leaf in leaves], dtype=np.float32),
        np.concatenate([leaf.high for leaf in leaves], dtype=np.float32),
    )


def is_stacked_last(shape: Sequence[int]) -> bool:
    """Whether a shape reads as [H, W, C, K], with the frames behind the channels."""
    return len(shape) > 3 and min(shape[:2]) >= SMALLEST_IMAGE > max(shape[2:])


def _check_names(leaves: Sequence[Leaf], name: str, prefix: str) -> None:
    if not leaves:
        raise UsageError(f"The {name} has no numeric field left to use.")
    labels: dict[str, str] = {}
    for leaf in leaves:
        if labels.setdefault(leaf.key(prefix), leaf.label) != leaf.label:
            raise UsageError(
                f"The {name} fields '{labels[leaf.key(prefix)]}' and '{leaf.label}' would both "
                f"be stored as '{leaf.key(prefix)}'. Rename one, using ASCII letters and digits."
            )


def _outline(leaves: Sequence[Leaf]) -> str:
    def outline(leaf: Leaf) -> str:
        if leaf.kind == "discrete":
            ranges = (f"{low:g}..{high:g}" for low, high in zip(leaf.low, leaf.high, strict=True))
            return f"{leaf} of {' '.join(ranges)}"
        # A table of floats is stored alike as either kind, and a dataset cannot tell which it is.
        is_table = len(leaf.shape) == 2 and leaf.stored_dtype == "float32"
        return str(dataclasses.replace(leaf, kind="vector") if is_table else leaf)

    return ", ".join(map(outline, leaves))


def _read(leaf: Leaf, nest: Any, name: str, dtype: str) -> Array:
    where = f"{name} '{leaf.label}'" if leaf.path else name
    try:
        with np.errstate(over="ignore"):
            value = np.array(leaf.pick(nest), dtype=dtype)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise UsageError(
            f"Expected the {where} to hold numbers of shape {list(leaf.shape)}, "
            f"but could not read them: {error!r}."
        ) from error
    if leaf.shape and value.shape[-len(leaf.shape) :] != leaf.shape:
        raise UsageError(
            f"Expected the {where} to have shape {list(leaf.shape)}, "
            f"but received {list(value.shape)}."
        )
    return value


def _nest(leaves: Sequence[Leaf], values: Sequence[Array]) -> Any:
    pairs = zip(leaves, values, strict=True)
    return nest(leaves, [np.asarray(value).astype(leaf.dtype)[()] for leaf, value in pairs])


def nest(leaves: Sequence[Leaf], values: Sequence[Any], depth: int = 0) -> Any:
    """One value for each leaf, in the dicts and tuples of their paths."""
    if len(leaves[0].path) == depth:
        return values[0]
    children: dict[str | int, tuple[list[Leaf], list[Array]]] = {}
    for leaf, value in zip(leaves, values, strict=True):
        child = children.setdefault(leaf.path[depth], ([], []))
        child[0].append(leaf)
        child[1].append(value)
    nested = {part: nest(*child, depth + 1) for part, child in children.items()}
    if isinstance(leaves[0].path[depth], str):
        return nested
    # An excluded member leaves a gap, so that the others keep their positions.
    return tuple(nested.get(index) for index in range(int(leaves[-1].path[depth]) + 1))
