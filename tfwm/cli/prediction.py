"""`tfwm eval` on recorded data: the error of the world model's predictions."""

import argparse
import json
import logging
from typing import Any

from tfwm.analysis.prediction_error import FIGURES, prediction_error
from tfwm.cli.startup import load_tensorflow
from tfwm.config.validation import can_decode
from tfwm.core.errors import UsageError
from tfwm.datasets.dataset import Dataset, conform, fingerprint
from tfwm.datasets.load import load_tasks
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.provenance import recorded_data
from tfwm.train.sources import open_sources

log = logging.getLogger("tfwm")


def report(args: argparse.Namespace, checkpoint: Checkpoint, changes: dict[str, Any]) -> int:
    if not can_decode(checkpoint.config):
        raise UsageError(f"{args.run} has no world model with a decoder, so it predicts nothing.")
    if args.task or args.video:
        raise UsageError("--task and --video are for scoring a policy, and not for recorded data.")
    if args.seed < 0:
        raise UsageError(f"seed is {args.seed}; it must be 0 or more.")
    training, held_out = _find_data(args, checkpoint)

    load_tensorflow()
    from tfwm.api.agent import from_checkpoint

    imagine = from_checkpoint(checkpoint, changes).imagine
    result = prediction_error(imagine, held_out, training, args.horizon, args.seed)
    print(json.dumps(result) if args.json else _text(result))
    return 0


def _find_data(args: argparse.Namespace, run: Checkpoint) -> tuple[Dataset | None, Dataset]:
    """What the run learned from, if that is at hand, and data that it has never seen."""
    config, stored = run.config, run.provenance
    arguments = stored.files[0][1] if stored.files else config.dataset_args
    given = load_tasks(args.dataset, arguments=arguments) if args.dataset else []
    is_same = bool(given) and list(map(fingerprint, given)) == stored.data
    recorded, training = given if is_same else recorded_data(stored, config), None
    if recorded:
        with open_sources(config, data=recorded, tasks=run.tasks) as sources:
            training = sources.datasets[0]
            if (is_same or not given) and stored.is_split and sources.held_out:
                return training, sources.held_out[0]
    if given and not is_same:
        if not recorded:
            log.warning("The run's own data is not at hand, so there is no linear model.")
        return training, conform(given[0], run.tasks[0].spaces, args.dataset, "the agent")
    if not stored.is_split:
        raise UsageError(
            f"{args.run} has no held-out data to measure its predictions on. Give data that it "
            "has not seen with --dataset, or an environment to act in with --task."
        )
    places = ", ".join(path for path, _ in stored.files) or "arrays in memory"
    raise UsageError(
        f"The data that {args.run} learned from ({places}) is gone or has changed. Give it or "
        "other data with --dataset, or an environment to act in with --task."
    )


def _text(result: dict[str, Any]) -> str:
    errors, horizon = result["prediction_error"], result["horizon"]
    width = max(map(len, errors))
    lines = [
        f"Root-mean-square error in each field's units, on {result['windows']:,} held-out windows, "
        f"after seeing {result['context']} steps,",
        "and the share of readings that the model's 90% interval covers:",
        f"{'':<{width}}  steps ahead" + "".join(f"{x.replace('_', ' '):>14}" for x in FIGURES),
    ]
    for name, error in errors.items():
        for step in sorted({1, min(10, horizon), horizon}):
            values = [error["by_step"].get(x, [None] * horizon)[step - 1] for x in FIGURES]
            cells = "".join(f"{'-' if x is None else format(x, '.4g'):>14}" for x in values)
            lines.append(f"{name if step == 1 else '':<{width}}  {step:>11}{cells}")
    return "\n".join(lines)
