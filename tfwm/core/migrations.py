"""The one door for stored files: brings what any release wrote to today's format.

Every reader upgrades before it validates anything, and no other module knows a format's number.
A step holds literal values only, so that a change of a default never changes an old file.

    1   release 0.1.0
    2   release 0.2.0
    3   since then: fewer config keys, complete spaces, optimiser moments by weight
"""

import copy
import json
import logging
import math
import numbers
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tfwm.core.errors import UsageError

Json: TypeAlias = dict[str, Any]
Array: TypeAlias = Any  # NumPy is imported late, since every config passes through here.

FORMAT_VERSION = 3

_VERSION_MARK = "format_version"  # Among old weights, until `complete_weights` meets the agent.

log = logging.getLogger("tfwm")


def upgrade_header(header: Json, path: Path) -> Json:
    """A checkpoint's: `config` by dotted key, `tasks`, `progress` and `provenance`."""
    version, header = _checked(header["format_version"], path), copy.deepcopy(header)
    if version < 2:
        header["provenance"] = {"code": {}, "data": [], "version": "0.1.0"}
        header["provenance"] |= {"files": [], "is_split": False}
    for task in header["tasks"]:
        task["spaces"] = upgrade_spaces(task["spaces"], version, path)
    if version < 3:
        _upgrade_settings(header["config"], version, header["tasks"][0]["spaces"])
        header["provenance"]["environments"] = []
        periods = header["progress"]["evaluated"] / header["config"]["eval_every"]
        header["progress"] |= {"epochs": math.ceil(periods), "converged": False}
    return header


def upgrade_run_config(content: Json, path: Path) -> tuple[Json, list[str]]:
    """A run's config.yaml by dotted key, and the training rules of its own that are gone."""
    version, content = _checked(content["format_version"], path), copy.deepcopy(content)
    if version >= 3:
        return content, []
    retired = _upgrade_settings(content, version, _spaces_of_run(path.parent))
    # Format 1 did not record what its user chose.
    content["chosen"] = [key for key in content.get("chosen", ()) if key in content]
    return content, retired


def upgrade_spaces(spaces: Json, version: int, path: Path) -> Json:
    _checked(version, path)
    added: Json = {"rewarded": True, "signals": [], "mask_order": [], "bounds_from_data": False}
    spaces = added | {"disturbances": 0, "from_data": False} | spaces
    unset = {"elements": [], "categories": [], "pixel_range": [0, 255]}
    for part in ("observation", "action"):
        spaces[part] = [unset | leaf for leaf in spaces[part]]
    return spaces


def upgrade_weights(
    weights: dict[str, Array], version: int, path: Path, tasks: Sequence[Json] = ()
) -> dict[str, Array]:
    """`tasks` are those of a checkpoint's header. A weight file has none."""
    if _checked(version, path) >= 3:
        return weights
    import numpy as np

    added = {_VERSION_MARK: np.array(version)}
    for index, task in enumerate(tasks):
        leaves = [leaf for leaf in task["spaces"]["action"] if leaf["kind"] != "discrete"]
        for edge in ("low", "high") if leaves else ():
            added[f"inputs/{index}/action/{edge}"] = np.concatenate([x[edge] for x in leaves])
    return weights | added


def complete_weights(
    weights: Mapping[str, Array], fresh: Mapping[str, Array], adopted: Mapping[str, Any]
) -> Mapping[str, Array]:
    """Old `weights` with those that their release did not store, which only the agent can name.

    Args:
        fresh: The first values of the agent's preprocessing.
        adopted: The variables that a user's part made without a scope.
    """
    if _VERSION_MARK not in weights:
        return weights
    added = {}
    for name, value in fresh.items():
        # An unmeasured discount assumed 500 decisions, as the variable's first value does. A weight
        # file was loaded into an agent with the same bounds.
        if name.endswith(("/episodes/discount", "/action/low", "/action/high")):
            added[name] = value
        elif name.endswith("/episodes/longest"):
            added[name] = 500.0
    if weights[_VERSION_MARK] == 1 and adopted:
        log.warning("tfwm 0.1.0 did not store %s, which keep their values.", sorted(adopted))
        added |= {name: variable.numpy() for name, variable in adopted.items()}
    return {**added, **weights}


def advice_on_misfit(weights: Mapping[str, Array]) -> str:
    """What to try when weights that came without their config do not fit an agent."""
    if weights.get(_VERSION_MARK) == 1:
        return " They are from tfwm 0.1.0: for its defaults, add the preset release_0_1."
    return ""


def advice_on_key(key: str) -> str:
    """What to do about a key that an earlier release had. Empty for any other."""
    if key not in _REMOVED_KEYS:
        return ""
    return f"It was removed after tfwm 0.2.0. Delete it, and if need be use {_REMOVED_KEYS[key]}."


def _checked(version: Any, path: Path) -> int:
    if not isinstance(version, numbers.Integral) or int(version) < 1:
        raise UsageError(f"{path} has the format version {version!r}, which tfwm never wrote.")
    if int(version) > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this tfwm reads up to version "
            f"{FORMAT_VERSION}. Upgrade tfwm to open it."
        )
    return int(version)


def _spaces_of_run(run: Path) -> Json | None:
    """Those of its first task, which only its checkpoints record."""
    import numpy as np

    for path in sorted(run.glob("checkpoints/*.npz")):
        try:
            with np.load(path, allow_pickle=False) as archive:
                return json.loads(str(archive["header"]))["tasks"][0]["spaces"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            continue  # Whoever opens that checkpoint reports the damage.
    return None


def _upgrade_settings(settings: Json, version: int, spaces: Json | None) -> list[str]:
    if version < 2:
        settings.update(copy.deepcopy(_ADDED_IN_2) | settings)
    return _settings_2_to_3(settings, spaces["observation"] if spaces else [])


def _settings_2_to_3(settings: Json, leaves: list[Json]) -> list[str]:
    settings.update(copy.deepcopy(_ADDED_IN_3) | settings)
    retired = []
    if settings.pop("top_up", 0) and settings.get("dataset"):
        retired.append("top_up no longer lengthens a short log without rewards")
    if not settings.pop("auto_discount.measure", True) and settings.get("discount") == "auto":
        retired.append("with no time limit, discount auto now follows the longest episode")
    if settings.get("actor_critic.gradient") == "both":
        settings["actor_critic.gradient"] = "auto"
        retired.append("actor_critic.gradient is auto in place of both")

    by_count = settings.pop("world_model.vector_weights", None) == "count"
    entries = sum(_entries(leaf) for leaf in leaves if leaf["kind"] != "image")
    if by_count and entries and settings.get("world_model.vector_scale") == "auto":
        settings["world_model.vector_scale"] = min(250.0, max(2.0, 6000 / entries**2))

    # Where today's guess at an array's layout may differ, the stored one is written down.
    stacks, layouts = settings.pop("observation.frame_stacks", True), {}
    for leaf in leaves:
        axes = len(leaf["shape"])
        if leaf["kind"] == "vector" and axes > 3 and not stacks:
            layouts[_label(leaf, settings)] = "vector"
        elif leaf["kind"] == "image" and axes == 2 and leaf["dtype"] != "uint8":
            layouts[_label(leaf, settings)] = "channels_last"
    settings["observation.layouts"] = layouts | settings.get("observation.layouts", {})
    return retired


def _label(leaf: Json, settings: Json) -> str:
    path = leaf["path"]
    # Beside a rendered frame, an observation that is no dict is stored under `state`.
    is_wrapped = path[:1] == ["state"] and all(isinstance(part, int) for part in path[1:2])
    if is_wrapped and settings.get("observation.inputs") == "both":
        path = path[1:]
    return "/".join(map(str, path)) or "obs"


def _entries(leaf: Json) -> int:
    if leaf["kind"] == "discrete":
        return sum(int(high - low) + 1 for low, high in zip(leaf["low"], leaf["high"], strict=True))
    return math.prod(leaf["shape"])


_REMOVED_KEYS = {
    "top_up": "updates auto for a short log",
    "auto_discount.measure": "a number for discount",
    "observation.frame_stacks": "observation.layouts",
    "world_model.vector_weights": "a number for world_model.vector_scale",
}

# Each key that a format added, with the value under which an older agent behaves as it did.
_ADDED_IN_3: Json = {
    "actor_critic.critic": "v",
    "rssm.memory": 32,
    "rssm.context": 96,
    "rssm.rollout": "auto",
    "rssm.members": 5,
    "rssm.modes": 3,
    "world_model.rollout_scale": 1,
    "selector": "uniform",
    "selector_args": {},
    "world_model.stored_states": False,
    "world_model.decoder": "auto",
    "world_model.decoder_args": {},
    "world_model.heads": [],
    "world_model.head_args": {},
    "world_model.scales": {},
    "mppi.preview": False,
    "mppi.move_cost": [],
    "mppi.max_move": [],
    "mppi.caution": 0,
    "mppi.offset_rate": 0,
    "mppi.gauss_newton": False,
}
_ADDED_IN_2: Json = {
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
