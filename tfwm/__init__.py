"""Agents that learn a model of their world, in TensorFlow 2."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tfwm.core.errors import RunError, UsageError

if TYPE_CHECKING:
    from tfwm.api import Agent, load
    from tfwm.api.conformance import check_agent
    from tfwm.behaviors.actor_critic import Rollout
    from tfwm.behaviors.explorer import Explorer
    from tfwm.contracts import (
        Batch,
        Behavior,
        Controller,
        Decoder,
        Dynamics,
        Encoder,
        Experience,
        Feedback,
        Guide,
        Head,
        Learner,
        Shapes,
        SmallUpdates,
        Trajectory,
        Update,
        Views,
        Window,
        WorldModel,
    )
    from tfwm.core.registry import register_behavior, register_method
    from tfwm.data.dataset import Dataset
    from tfwm.data.load import load_dataset
    from tfwm.data.selectors import RowSource, Selector
    from tfwm.nn.distributions import draw, one_hot
    from tfwm.nn.encoders import make_encoder
    from tfwm.nn.heads import ActionHead, ScalarHead
    from tfwm.nn.layers import MLP, Dense, Style
    from tfwm.nn.optimizer import Optimizer
    from tfwm.nn.scope import Scope
    from tfwm.ops.noise import Noise

__version__ = "0.2.0"
__all__ = [
    "MLP",
    "ActionHead",
    "Agent",
    "Batch",
    "Behavior",
    "Controller",
    "Dataset",
    "Decoder",
    "Dense",
    "Dynamics",
    "Encoder",
    "Experience",
    "Explorer",
    "Feedback",
    "Guide",
    "Head",
    "Learner",
    "Noise",
    "Optimizer",
    "Rollout",
    "RowSource",
    "RunError",
    "ScalarHead",
    "Scope",
    "Selector",
    "Shapes",
    "SmallUpdates",
    "Style",
    "Trajectory",
    "Update",
    "UsageError",
    "Views",
    "Window",
    "WorldModel",
    "check_agent",
    "draw",
    "load",
    "load_dataset",
    "make_encoder",
    "one_hot",
    "register_behavior",
    "register_method",
]

# TensorFlow reads this at import. It leaves oneDNN off on some CPUs where it doubles the speed.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
# Unlike `set_memory_growth`, this also holds if a user's file starts the devices at its import.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# XLA would use only half of each AVX-512 register, and keep more buffers alive than it needs.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_prefer_vector_width=512 --xla_cpu_enable_concurrency_optimized_scheduler=false",
)

# Imported on first use, so that `tfwm --help` and simulator workers never wait for TensorFlow.
_HOMES = {
    "contracts": "Batch Behavior Controller Decoder Dynamics Encoder Experience Feedback Guide "
    "Head Learner Shapes SmallUpdates Trajectory Update Views Window WorldModel",
    "api": "Agent load",
    "api.conformance": "check_agent",
    "data.dataset": "Dataset",
    "data.load": "load_dataset",
    "data.selectors": "RowSource Selector",
    "core.registry": "register_behavior register_method",
    "behaviors.explorer": "Explorer",
    "behaviors.actor_critic": "Rollout",
    "nn.distributions": "draw one_hot",
    "nn.encoders": "make_encoder",
    "nn.heads": "ActionHead ScalarHead",
    "nn.layers": "MLP Dense Style",
    "nn.optimizer": "Optimizer",
    "nn.scope": "Scope",
    "ops.noise": "Noise",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"tfwm.{home}"), name)
    raise AttributeError(f"module 'tfwm' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
