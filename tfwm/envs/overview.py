"""Tells the user what the agent makes of a task."""

import psutil

from tfwm.config.schema import Config
from tfwm.core.spaces import Leaf, Spaces
from tfwm.envs.gym_spaces import label

_MOST_RANGES = 6  # More distinct ranges than this are summarised by their extremes.


def summarize(spaces: Spaces, image_size: int) -> list[str]:
    """A line for each observation with its encoder, each action, and the episode's length."""
    lines = [
        f"Observation {label(leaf.path)}: {_outline(leaf)} -> {_encoder(leaf, image_size)}"
        for leaf in spaces.observation
    ]
    for leaf in spaces.controls().action:
        name = f"Action {leaf.label}".strip()
        kind = "discrete" if leaf.kind == "discrete" else "continuous"
        lines.append(f"{name}: {kind} {list(leaf.shape)} {leaf.dtype}, {_ranges(leaf)}")
    if measured := spaces.disturbance:
        lines.append(f"Disturbance: {_outline(measured)}, {_ranges(measured)} in the data")
    if "action_mask" in spaces.signals:
        lines.append("Action masks: no choice that they forbid is taken")
    length = spaces.episode_length
    lines.append(f"Episode: at most {length:,} decisions" if length else "Episode: no known limit")
    return lines


def replay_footprint(spaces: Spaces, config: Config) -> tuple[str, bool]:
    """A line on the memory that a run's replay will take, and whether this machine has it."""
    decisions = config.steps // config.action_repeat
    resets = decisions // spaces.episode_length if spaces.episode_length else 0
    rows = min(config.replay_capacity, decisions + resets)
    needed, total = rows * spaces.row_bytes, psutil.virtual_memory().total
    line = f"Replay: {_size(needed)} for {rows:,} rows"
    if needed <= total:
        return line, True
    return f"{line}, but this machine has {_size(total)} of memory. Lower replay_capacity.", False


def _outline(leaf: Leaf) -> str:
    outline = f"{leaf.kind} {list(leaf.shape)} {leaf.dtype}"
    return f"{outline}, {_ranges(leaf)}" if leaf.kind == "discrete" else outline


def _encoder(leaf: Leaf, image_size: int) -> str:
    if leaf.kind == "discrete":
        return "MLP, one-hot"
    if leaf.kind == "vector":
        return f"MLP, flattened to {leaf.size:,}" if len(leaf.shape) > 1 else "MLP"
    notes = ["CNN"]
    height, width = leaf.resolution
    if len(leaf.shape) > 3:
        notes.append(f"frames joined into {leaf.size // (height * width)} channels")
    elif leaf.channels_first:
        notes.append("transposed from channels first")
    if (height, width) != (image_size, image_size):
        notes.append(f"resized from {height}x{width} to {image_size}x{image_size}")
    if leaf.stored_dtype != "uint8":
        notes.append("not scaled as pixels")
    elif leaf.pixel_range != (0, 255):
        notes.append(f"scaled from {leaf.pixel_range[0]} to {leaf.pixel_range[1]}")
    return ", ".join(notes)


def _ranges(leaf: Leaf) -> str:
    ranges = [f"{low:g} to {high:g}" for low, high in zip(leaf.low, leaf.high, strict=True)]
    if len(set(ranges)) == 1:
        return ranges[0]
    if len(ranges) > _MOST_RANGES:
        return f"various ranges within {min(leaf.low):g} to {max(leaf.high):g}"
    return ", ".join(ranges)


def _size(count: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"
