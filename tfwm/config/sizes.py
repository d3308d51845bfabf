"""Refuses sizes that are each in range, and together cannot fit in memory. No TensorFlow."""

import math

from tfwm.config.imports import value_of
from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.core.errors import require_memory

# Each has the keys whose product is the size of one tensor. It counts if their sections are read.
_ACTING = (
    "mppi.samples mppi.particles mppi.horizon",
    "mppi.samples mppi.particles rssm.deter",
    "mppi.samples mppi.particles tdmpc2.units",
    "envs mppi.samples mppi.horizon",
    "envs idql.samples idql.units",
    "envs q_chunking.samples q_chunking.units",
    "envs ibc.samples ibc.units",
)
_TRAINING = (
    "batch_size batch_length rssm.stoch rssm.classes",
    "batch_size batch_length plan2explore.members network.units",
    "batch_size batch_length tdmpc2.critics tdmpc2.units",
    "batch_size actor_critic.horizon rssm.deter",
    "batch_size q_chunking.target_samples q_chunking.units",
    "batch_size ibc.counter_examples ibc.units",
)


def check_sizes(config: Config, *, training: bool = False) -> None:
    read = {"", *(method_of(config).sections or ()), config.behavior, config.expl_behavior}
    for keys in map(str.split, _TRAINING if training else _ACTING):
        if all(key.rpartition(".")[0] in read for key in keys):
            sizes = {key: size for key in keys if (size := value_of(config, key)) != "auto"}
            what = " times ".join(f"{key} {size:,}" for key, size in sizes.items())
            require_memory(4 * math.prod(sizes.values()), what, "Lower one of them.")
