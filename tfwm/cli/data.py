"""`tfwm data info`: what a dataset holds."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tfwm.cli.flags import parse_flags
from tfwm.config.loading import load_config
from tfwm.core.errors import UsageError, suggest
from tfwm.core.spaces import Leaf
from tfwm.datasets.action_fitting import outline
from tfwm.datasets.dataset import Dataset
from tfwm.datasets.excitation import unshown_effects
from tfwm.datasets.load import load_tasks
from tfwm.datasets.readers.logs.names import KEYS


def parse_columns(words: Sequence[str]) -> dict[str, Any]:
    """The `dataset_args` that flags and config files give, as they would to `tfwm train`."""
    if words and not words[0].startswith("--"):
        raise UsageError(f"Unknown argument '{words[0]}'. Give one dataset, before any flags.")
    presets, overrides = parse_flags(words)
    for key in overrides:
        if key.partition(".")[0] != "dataset_args":
            flags = ["--json", "--configs", *(f"--dataset_args.{name}" for name in KEYS)]
            hint = suggest(f"--dataset_args.{key}" if key in KEYS else f"--{key}", flags)
            raise UsageError(f"Unknown argument '--{key}'. {hint}")
    return load_config(presets, overrides).dataset_args if words else {}


def info(path: str, as_json: bool, arguments: Mapping[str, Any] | None = None) -> int:
    """Prints a summary of the dataset at `path`, and returns the exit status."""
    tasks = load_tasks(path, pixels=False, arguments=arguments)
    if as_json:
        print(json.dumps(_summary(tasks)))
    elif len(tasks) == 1:
        print(_text(tasks[0]))
    else:
        print("\n\n".join(f"task {index}\n{_text(task)}" for index, task in enumerate(tasks)))
    return 0


def _summary(tasks: list[Dataset]) -> dict[str, Any]:
    """The totals. Several tasks have no one space, so each is described under `tasks`."""
    first, alone = tasks[0], len(tasks) == 1
    episodes = sum(task.episodes for task in tasks)
    rewards = sum((task.mean_return or 0.0) * task.episodes for task in tasks)
    unshown = unshown_effects(first)
    verdict = {"shows_effects": not unshown, "unshown_effects": unshown}
    return {
        "format": first.format,
        "episodes": episodes,
        "steps": sum(task.steps for task in tasks),
        "mean_return": first.mean_return if alone else rewards / episodes,
        "observation": _leaves(first.spaces.observation, "obs") if alone else None,
        "action": _leaves(first.spaces.controls().action, "action") if alone else None,
        **(_leaves(first.spaces.action[-1:], "") if first.spaces.disturbances else {}),
        "episode_length": first.spaces.episode_length if alone else None,
        **({} if unshown is None else {"verdict": verdict}),
        **({} if alone else {"tasks": [_summary([task]) for task in tasks]}),
    }


def _leaves(leaves: Sequence[Leaf], root: str) -> dict[str, Any]:
    return {
        leaf.label or root: {
            "kind": leaf.kind,
            "shape": leaf.shape,
            "dtype": leaf.dtype,
            **({"low": leaf.low, "high": leaf.high} if leaf.low else {}),
            **({"columns": leaf.elements} if leaf.elements else {}),
        }
        for leaf in leaves
    }


def _text(dataset: Dataset) -> str:
    spaces = dataset.spaces.controls()
    low = min(min(leaf.low) for leaf in spaces.action)
    high = max(max(leaf.high) for leaf in spaces.action)
    continuous = any(leaf.kind != "discrete" for leaf in spaces.action)
    lines = {
        "format": dataset.format,
        "episodes": f"{dataset.episodes:,}",
        "steps": f"{dataset.steps:,}",
        "mean return": f"{dataset.mean_return:.6g}" if dataset.has_rewards else "no rewards",
        "time limit": spaces.episode_length or "none seen",
        "observation": outline(spaces.observation) + _columns(spaces.observation),
        "action": outline(spaces.action) + (f" within [{low:g}, {high:g}]" if continuous else ""),
    }
    lines["action"] = f"{lines['action']}{_columns(spaces.action)}"
    if leaf := dataset.spaces.disturbance:
        lines["disturbance"] = f"vector {list(leaf.shape)}{_columns([leaf])}"
    if (unshown := unshown_effects(dataset)) is not None:
        texts = unshown.values() or ["The actions vary enough to show the effect of each."]
        lines["verdict"] = f"\n{'':13}".join(x for text in texts for x in textwrap.wrap(text, 87))
    return "\n".join(f"{name:<13}{value}" for name, value in lines.items())


def _columns(leaves: Sequence[Leaf]) -> str:
    names = [name for leaf in leaves for name in leaf.elements]
    return f": {', '.join(names)}" if names else ""
