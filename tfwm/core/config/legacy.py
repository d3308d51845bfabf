"""Settings as runs store them, and what those of an earlier release mean today."""

import logging
from collections.abc import Mapping
from typing import Any

from tfwm.core.config.keys import Settings, flatten, to_settings
from tfwm.core.config.schema import Config
from tfwm.core.literals import decode, encode

ADDED: Settings = {
    "dataset_args": {},
    "observation.frame_stacks": False,
    "expl_hold": 1,
    "cost_limit": "none",
    "smoothness": 0,
    "hindsight": 0,
    "action_masks": False,
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.999,
    "offline.latency": 0,
    "offline.relative": False,
    "offline.observation_noise": 0,
    "offline.reward_shift": 0,
    "idql.loss": "expectile",
    "idql.sharpness": 1,
    "idql.resample_weight": "auto",
    "ibc.acting_noise": "auto",
    "ibc.polish_noise": 0,
    "flow.predict": "velocity",
    "flow.steps": 10,
    "flow.units": 128,
    "flow.blocks": 2,
    "flow.expansion": 2,
    "flow.dropout": 0,
    "flow.average": 0.995,
    "flow.lr": 2e-3,
    "q_chunking.samples": 32,
    "q_chunking.target_samples": 4,
    "q_chunking.units": 128,
    "q_chunking.layers": 2,
    "q_chunking.target_rate": 0.02,
    "q_chunking.lr": 1e-3,
    "proposal.components": 8,
    "proposal.units": 128,
    "proposal.blocks": 2,
    "proposal.lr": 3e-3,
    "train_at": "step",
    "control_hz": 0,
    "overlap": False,
    "dataset_share": 0.5,
    "top_up": 0,
    "method_args": {},
    "callbacks": [],
    "callback_args": {},
    "network.encoder": "auto",
    "network.encoder_args": {},
    "network.freeze_encoder": False,
    "network.share_encoder": False,
    "world_model.dynamics": "rssm",
    "world_model.dynamics_args": {},
    "mppi.guide": "actor_critic",
    "mppi.objective": "",
    "mppi.constraint": "",
    "mppi.context": [],
    "mppi.correlation": 0,
    "auto_discount.lookahead": 20,
    "auto_discount.measure": False,
    "rssm.act_on": "sample",
    "world_model.vector_weights": "count",
    "world_model.reward_from": "state",
    "world_model.reward_gradient": "full",
    "actor_critic.returns_from": "every_step",
    "actor_critic.lead": 0,
    "actor_critic.commit": False,
}
"""Each key that 0.1.0 lacks, with the value under which an older run behaves as it did."""

RETUNED: dict[str, dict[str, tuple[Any, ...]]] = {
    "defaults": {
        "normalize_reward": ("scale",),
        "ibc.optimizer": ("auto",),
        "world_model.reward_head": ("twohot",),
        "world_model.reward_scale": (1,),
        "actor_critic.critic_head": ("twohot",),
        "actor_critic.slow_critic": ("none",),
        "actor_critic.slow_rate": (0.02,),
    },
    "r2dreamer": {
        "action_repeat": (1,),
        "train_every": (1, 4),
        "replay_capacity": (5_000_000,),
        "network.units": (64, 1024),
        "network.cnn_depth": (4, 64),
        "rssm.deter": (512, 8192),
        "rssm.hidden": (64, 1024),
        "rssm.classes": (4, 64),
    },
}
"""By preset, the values that 0.1.0 gave to keys which have another value today.

That release did not record which keys a user chose, so these are what tells the two apart.
"""

log = logging.getLogger("tfwm")


def storable(config: Config) -> Settings:
    """Every key, as data that JSON and YAML can hold."""

    def store(key: str, value: Any) -> Any:
        def warn(lost: Any) -> None:
            log.warning("%s holds a %s, which is stored as its text.", key, type(lost).__name__)

        return list(value) if isinstance(value, tuple) else encode(value, warn)

    return {key: store(key, value) for key, value in to_settings(config).items()}


def stored_settings(content: Mapping[str, Any], source: str) -> Settings:
    """The inverse of `storable`. A key that was added since takes its legacy value."""
    return {
        key: decode(value) for key, value in (flatten(ADDED) | flatten(content, source)).items()
    }
