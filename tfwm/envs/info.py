"""What an environment reports in `info`: figures about an episode, and overridden actions."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

Info = dict[str, float]


def read_info(info: Any) -> Info:
    """The finite numbers under `is_success` and under keys that start with `log_`."""
    return {
        key: float(value)
        for key, value in (info.items() if isinstance(info, Mapping) else ())
        if key == "is_success" or str(key).startswith("log_")
        if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
    }


def read_cost(info: Any) -> float | None:
    """The one finite number under `cost`, if there is one."""
    given = info.get("cost") if isinstance(info, Mapping) else None
    if not isinstance(given, numbers.Real | np.generic | np.ndarray):
        return None
    cost = np.asarray(given)
    is_number = cost.size == 1 and cost.dtype.kind in "biuf" and np.isfinite(cost).all()
    return float(cost.item()) if is_number else None


def intervention(info: Any) -> Any:
    """The action that a person or a safety filter executed in place of ours, or None."""
    return info.get("intervene_action") if isinstance(info, Mapping) else None


def member_info(info: Any, member: int) -> dict[str, Any]:
    """One member's part of a vector environment's `info`, where `_key` says who has `key`."""
    if isinstance(info, list):  # From Gymnasium's DictInfoToList.
        return info[member]
    return {
        key: member_info(values, member) if isinstance(values, Mapping) else values[member]
        for key, values in info.items()
        if isinstance(values, Mapping) or (isinstance(values, np.ndarray) and values.ndim)
        if f"_{key}" not in info or info[f"_{key}"][member]
    }


def final_step(info: Any, member: int) -> tuple[Any, Any]:
    """What a same-step autoreset replaced: the member's observation, and everyone's `info`."""
    if isinstance(info, list):
        return info[member]["final_obs"], [each.get("final_info", {}) for each in info]
    return info["final_obs"][member], info.get("final_info", {})
