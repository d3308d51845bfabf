"""Translates between Gymnasium's spaces and our leaves."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import DTypeLike

from tfwm.core.errors import UsageError, choose, suggest
from tfwm.core.rows import Array
from tfwm.core.spaces import SMALLEST_IMAGE, Leaf, Spaces, is_stacked_last
from tfwm.envs.options import EnvOptions

LeafPath: TypeAlias = tuple[str | int, ...]

ROOT = "obs"  # The label of an observation that is a single array.
FRAME = "image"  # The key of a rendered frame.
STATE = "state"  # The key, beside a rendered frame, of an observation that is not a Dict.
LAYOUTS = ("vector", "channels_first", "channels_last")
NUMERIC = (Box, Discrete, MultiDiscrete, MultiBinary)

_UNBOUNDED = 1e30  # Some environments write the largest float32 to mean infinity.
_SMALLEST_MAP = 32  # The least side at which two axes of floats are taken for an image.


def describe_spaces(
    observation_space: gymnasium.Space,
    action_space: gymnasium.Space,
    options: EnvOptions,
    episode_length: int | None = None,
) -> Spaces:
    """What the agent sees of an environment, the rendered frame included, and what it may do.

    Masks are recorded wherever there are choices, since only a reset shows whether any are given.
    """
    spaces = Spaces(
        observation_leaves(observation_space, options),
        action_leaves(action_space),
        episode_length,
        options.action_repeat,
        signals=("action_mask",),
        mask_order=mask_order(action_space),
    )
    return spaces.recording(masks=options.action_masks, costs=options.costs)


def observation_leaves(space: gymnasium.Space, options: EnvOptions) -> tuple[Leaf, ...]:
    """The leaves of an observation space that the options keep or add."""
    fields = dict(walk(space))
    leaves = []
    for path in _not_excluded(fields, options):
        if isinstance(fields[path], NUMERIC):
            leaves.append(_observed(path, fields[path], options))
        elif options.inputs in ("auto", "both"):
            raise UsageError(
                f"The observation '{label(path)}' is a {type(fields[path]).__name__} space, which "
                f"the agent cannot read. Leave it out with --observation.exclude {label(path)}, "
                "or wrap the environment so that it gives numbers."
            )
    if needs_frame(space, options):
        leaves = _beside_frame(leaves if options.inputs == "both" else [], options.image_size)
    return _of_inputs(leaves, options.inputs)


def observation_leaf(
    path: LeafPath,
    shape: Sequence[int],
    dtype: DTypeLike,
    options: EnvOptions,
    declared: tuple[Array, Array] | None = None,
) -> Leaf:
    """An array of quantities as an image or a vector, by `options.layouts` or else by a guess.

    Args:
        declared: The lowest and highest value of each element, where a space says so.
    """
    name, sides, dtype = label(path), tuple(map(int, shape)), np.dtype(dtype).name
    is_table = len(sides) == 2 and dtype not in ("uint8", "bool") and not _is_map(sides, declared)
    guess = "vector" if is_table else _guess_layout(sides)
    layout = choose(str(options.layouts.get(name, guess)), LAYOUTS, "layout")
    if layout == "vector":
        return Leaf(path, "vector", sides, dtype)
    if len(sides) < 2:
        raise UsageError(
            f"observation.layouts calls '{name}' {layout}, but its shape is {list(sides)}. "
            "An image has at least two axes."
        )
    channels_first = layout == "channels_first" and len(sides) > 2
    leaf = Leaf(path, "image", sides, dtype, channels_first=channels_first)
    if declared is None or dtype != "uint8":
        return leaf
    return dataclasses.replace(leaf, pixel_range=(int(declared[0].min()), int(declared[1].max())))


def select_leaves(leaves: Iterable[Leaf], options: EnvOptions) -> tuple[Leaf, ...]:
    """The leaves that `options.exclude` and `options.inputs` let through."""
    by_path = {leaf.path: leaf for leaf in leaves}
    return _of_inputs([by_path[path] for path in _not_excluded(by_path, options)], options.inputs)


def action_leaves(space: gymnasium.Space) -> tuple[Leaf, ...]:
    """The leaves of an action space, sorted by path, each with finite bounds."""
    leaves = (_action_leaf(path, part) for path, part in walk(space))
    return tuple(sorted(leaves, key=lambda leaf: leaf.path))


def mask_order(space: gymnasium.Space) -> tuple[int, ...]:
    """The index in `action_leaves` of each leaf, in the order of the space."""
    paths = [path for path, _ in walk(space)]
    return tuple(map(sorted(paths).index, paths))


def to_gymnasium(leaves: Sequence[Leaf]) -> gymnasium.Space:
    """The space that `leaves` describe. A leaf without bounds gets the widest of its type."""
    if not leaves[0].path:
        return _leaf_space(leaves[0])
    branches: dict[Any, list[Leaf]] = {}
    for leaf in leaves:
        branches.setdefault(leaf.path[0], []).append(dataclasses.replace(leaf, path=leaf.path[1:]))
    children = {key: to_gymnasium(branch) for key, branch in branches.items()}
    if isinstance(leaves[0].path[0], str):
        return Dict(children)
    # An excluded member leaves a gap, so that the others keep their positions.
    return Tuple(children.get(index, Tuple(())) for index in range(max(children) + 1))


def needs_frame(observation_space: gymnasium.Space, options: EnvOptions) -> bool:
    """Whether the options ask for an image that only rendering can supply."""
    return options.wants_images and not any(
        _observed(path, space, options).kind == "image"
        for path, space in walk(observation_space)
        if isinstance(space, NUMERIC)
    )


def add_frame(observation: Any, frame: Array) -> dict[str, Any]:
    """A native observation and its rendered frame, nested as `describe_spaces` says."""
    fields = observation if isinstance(observation, Mapping) else {STATE: observation}
    return {**fields, FRAME: frame}


def walk(space: gymnasium.Space, path: LeafPath = ()) -> Iterator[tuple[LeafPath, gymnasium.Space]]:
    """Every space inside nested Dicts and Tuples, with its path."""
    if isinstance(space, Dict):
        for key, child in space.items():
            if not isinstance(key, str):
                raise UsageError(f"A Dict space has the key {key!r}. Use strings, or a Tuple.")
            yield from walk(child, (*path, key))
    elif isinstance(space, Tuple):
        for index, child in enumerate(space):
            yield from walk(child, (*path, index))
    else:
        yield path, space


def label(path: LeafPath) -> str:
    """What `exclude` and `layouts` call the observation at `path`."""
    return "/".join(map(str, path)) or ROOT


def is_excluded(path: LeafPath, options: EnvOptions) -> bool:
    return not _names(path).isdisjoint(options.exclude)


def bounds(space: Any) -> tuple[Array, Array]:
    """The lowest and highest value of each element of a `NUMERIC` space."""
    if isinstance(space, Box):
        return space.low, space.high
    if isinstance(space, MultiBinary):
        return np.zeros(space.shape, int), np.ones(space.shape, int)
    low = np.asarray(space.start, int)
    return low, np.asarray(low + (space.n if isinstance(space, Discrete) else space.nvec) - 1)


def _is_map(shape: tuple[int, ...], declared: tuple[Array, Array] | None) -> bool:
    """Depths and brightnesses share one range that is never negative. Sensors' readings do not."""
    if declared is None or min(shape) < _SMALLEST_MAP:
        return False
    return declared[0].min() >= 0 and all(bound.min() == bound.max() for bound in declared)


def _guess_layout(shape: tuple[int, ...]) -> str:
    if len(shape) > 3:
        return "channels_last" if is_stacked_last(shape) else _guess_layout(shape[-3:])
    if len(shape) == 2 and min(shape) >= SMALLEST_IMAGE:
        return "channels_last"
    if len(shape) == 3 and min(shape[:2]) >= max(SMALLEST_IMAGE, shape[2]):
        return "channels_last"
    if len(shape) == 3 and min(shape[1:]) >= max(SMALLEST_IMAGE, shape[0]):
        return "channels_first"
    return "vector"


def _observed(path: LeafPath, space: Any, options: EnvOptions) -> Leaf:
    if isinstance(space, Discrete | MultiDiscrete):
        return _choices(path, space)
    if isinstance(space, MultiBinary) and label(path) not in options.layouts:
        return Leaf(path, "vector", tuple(map(int, space.shape)), "int8")
    return observation_leaf(path, space.shape, space.dtype, options, bounds(space))


def _not_excluded(paths: Collection[LeafPath], options: EnvOptions) -> list[LeafPath]:
    _require_known(options.exclude, set().union(*map(_names, paths)), "exclude")
    _require_known(options.layouts, set(map(label, paths)), "layouts")
    return [path for path in paths if not is_excluded(path, options)]


def _names(path: LeafPath) -> set[str]:
    """A leaf answers to its own label and to that of every subtree that holds it."""
    return {label(path), *(label(path[:depth]) for depth in range(1, len(path)))}


def _require_known(names: Iterable[str], known: set[str], key: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(
                f"observation.{key} names '{name}', which the observation lacks. "
                f"{suggest(name, known)}"
            )


def _of_inputs(leaves: list[Leaf], inputs: str) -> tuple[Leaf, ...]:
    if inputs not in ("vector", "image"):
        return tuple(leaves)
    chosen = tuple(leaf for leaf in leaves if (leaf.kind == "image") == (inputs == "image"))
    if not chosen:
        raise UsageError(
            f"observation.inputs is {inputs}, but the observation has no {inputs} to use; it holds "
            f"({', '.join(map(str, leaves))}). Set observation.inputs to auto."
        )
    return chosen


def _beside_frame(leaves: list[Leaf], size: int) -> list[Leaf]:
    nested = [
        leaf
        if leaf.path and isinstance(leaf.path[0], str)
        else dataclasses.replace(leaf, path=(STATE, *leaf.path))
        for leaf in leaves
    ]
    if any(leaf.path[0] == FRAME for leaf in nested):
        raise UsageError(
            f"The rendered frame needs the key '{FRAME}', which the observation uses for a vector. "
            "Exclude that field, or call it an image in observation.layouts."
        )
    return [*nested, Leaf((FRAME,), "image", (size, size, 3), "uint8")]


def _action_leaf(path: LeafPath, space: gymnasium.Space) -> Leaf:
    name = f"The action '{label(path)}'" if path else "The action"
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return _choices(path, space)
    if not isinstance(space, Box):
        raise UsageError(
            f"{name} is a {type(space).__name__} space. Use Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Dict or Tuple of those."
        )
    low, high = _flat(space.low), _flat(space.high)
    if not space.is_bounded() or max(map(abs, low + high), default=0) > _UNBOUNDED:
        raise UsageError(
            f"{name} has infinite bounds ({space}), so there is no range to explore. Declare the "
            "range that is useful, as in env.action_space = gymnasium.spaces.Box(-1, 1, shape)."
        )
    return Leaf(path, "vector", space.shape, np.dtype(space.dtype).name, low, high)


def _choices(path: LeafPath, space: Discrete | MultiDiscrete | MultiBinary) -> Leaf:
    shape = tuple(map(int, space.shape or ()))
    low, high = map(_flat, bounds(space))
    return Leaf(path, "discrete", shape, np.dtype(space.dtype).name, low, high)


def _flat(values: Array) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())


def _leaf_space(leaf: Leaf) -> gymnasium.Space:
    dtype = np.dtype(leaf.dtype).type
    if leaf.stored_dtype == "uint8":
        return Box(*leaf.pixel_range, leaf.shape, dtype)
    if not leaf.low:
        return Box(*_widest(leaf.dtype), leaf.shape, dtype)
    low, high = (np.reshape(bound, leaf.shape) for bound in (leaf.low, leaf.high))
    if leaf.kind != "discrete":
        return Box(low.astype(dtype), high.astype(dtype), leaf.shape, dtype)
    if not leaf.shape:
        return Discrete(int(high - low) + 1, start=int(low), dtype=dtype)
    if leaf.dtype == "int8" and (low == 0).all() and (high == 1).all():
        return MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)
    return MultiDiscrete(high - low + 1, dtype, start=low)


def _widest(dtype: str) -> tuple[float, float]:
    if np.issubdtype(dtype, np.integer):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == "bool" else (-np.inf, np.inf)
