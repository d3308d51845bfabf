"""Agents that learn a model of their world, in TensorFlow 2."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tfwm.core.errors import RunError, UsageError

if TYPE_CHECKING:
    from tfwm.agents.registry import register_behavior
    from tfwm.api import Agent, load
    from tfwm.data.dataset import Dataset
    from tfwm.data.load import load_dataset
    from tfwm.nn.contracts import Behavior, Experience, Feedback, WorldModel
    from tfwm.nn.scope import Scope
    from tfwm.ops.noise import Noise

__version__ = "0.1.0"
__all__ = [
    "Agent",
    "Behavior",
    "Dataset",
    "Experience",
    "Feedback",
    "Noise",
    "RunError",
    "Scope",
    "UsageError",
    "WorldModel",
    "load",
    "load_dataset",
    "register_behavior",
]

# TensorFlow reads this at import. It leaves oneDNN off on some CPUs where it doubles the speed.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# XLA would use only half of each AVX-512 register, and keep more buffers alive than it needs.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_prefer_vector_width=512 --xla_cpu_enable_concurrency_optimized_scheduler=false",
)

# Imported on first use, so that `tfwm --help` and simulator workers never wait for TensorFlow.
_HOMES = {
    "Agent": "api",
    "load": "api",
    "Dataset": "data.dataset",
    "load_dataset": "data.load",
    "register_behavior": "agents.registry",
    "Scope": "nn.scope",
    "Noise": "ops.noise",
    **dict.fromkeys(("Behavior", "Experience", "Feedback", "WorldModel"), "nn.contracts"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfwm' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tfwm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
