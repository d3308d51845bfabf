"""What users call each number of an observation or an action."""

import numpy as np

from tfwm.core.spaces import Leaf, Spaces


def entry_names(leaf: Leaf, root: str) -> list[str]:
    """A log's columns, or else the field's name, or `root`, with each index."""
    name = leaf.label or root
    if leaf.elements or leaf.size == 1:
        return list(leaf.elements or [name])
    return [f"{name}[{', '.join(map(str, index))}]" for index in np.ndindex(leaf.shape)]


def input_names(spaces: Spaces) -> list[str]:
    """Of each entry of a flat action: the actions, and then any disturbances."""
    leaves = (*spaces.controls().action, *filter(None, [spaces.disturbance]))
    return [name for leaf in leaves for name in entry_names(leaf, "action")]
