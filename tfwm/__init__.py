"""Agents that learn a model of their world, in TensorFlow 2."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tfwm.core.errors import RunError as RunError
from tfwm.core.errors import UsageError as UsageError

if TYPE_CHECKING:
    from tfwm.api import Agent as Agent
    from tfwm.api import load as load
    from tfwm.api.conformance import check_agent as check_agent
    from tfwm.behaviors.actor import Rollout as Rollout
    from tfwm.behaviors.explorer import Explorer as Explorer
    from tfwm.config.registry import register_behavior as register_behavior
    from tfwm.config.registry import register_method as register_method
    from tfwm.contracts import Batch as Batch
    from tfwm.contracts import Behavior as Behavior
    from tfwm.contracts import Controller as Controller
    from tfwm.contracts import Decoder as Decoder
    from tfwm.contracts import Dynamics as Dynamics
    from tfwm.contracts import Encoder as Encoder
    from tfwm.contracts import Experience as Experience
    from tfwm.contracts import Feedback as Feedback
    from tfwm.contracts import Guide as Guide
    from tfwm.contracts import Head as Head
    from tfwm.contracts import Learner as Learner
    from tfwm.contracts import Shapes as Shapes
    from tfwm.contracts import SmallUpdates as SmallUpdates
    from tfwm.contracts import Trajectory as Trajectory
    from tfwm.contracts import Update as Update
    from tfwm.contracts import Views as Views
    from tfwm.contracts import Window as Window
    from tfwm.contracts import WorldModel as WorldModel
    from tfwm.datasets.dataset import Dataset as Dataset
    from tfwm.datasets.load import load_dataset as load_dataset
    from tfwm.nn.distributions import draw as draw
    from tfwm.nn.distributions import one_hot as one_hot
    from tfwm.nn.encoders import make_encoder as make_encoder
    from tfwm.nn.heads import ActionHead as ActionHead
    from tfwm.nn.heads import ScalarHead as ScalarHead
    from tfwm.nn.layers import MLP as MLP
    from tfwm.nn.layers import Dense as Dense
    from tfwm.nn.layers import Style as Style
    from tfwm.nn.optimizer import Optimizer as Optimizer
    from tfwm.nn.scope import Scope as Scope
    from tfwm.ops.noise import Noise as Noise
    from tfwm.replay.selectors import RowSource as RowSource
    from tfwm.replay.selectors import Selector as Selector

__version__ = "0.3.0.dev0"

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
    "datasets.dataset": "Dataset",
    "datasets.load": "load_dataset",
    "replay.selectors": "RowSource Selector",
    "config.registry": "register_behavior register_method",
    "behaviors.explorer": "Explorer",
    "behaviors.actor": "Rollout",
    "nn.distributions": "draw one_hot",
    "nn.encoders": "make_encoder",
    "nn.heads": "ActionHead ScalarHead",
    "nn.layers": "MLP Dense Style",
    "nn.optimizer": "Optimizer",
    "nn.scope": "Scope",
    "ops.noise": "Noise",
}
__all__ = ["RunError", "UsageError"]
__all__ += [name for names in _HOMES.values() for name in names.split()]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"tfwm.{home}"), name)
    raise AttributeError(f"module 'tfwm' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
