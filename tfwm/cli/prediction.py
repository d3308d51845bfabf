"""`tfwm eval` on recorded data: the error of the world model's predictions."""

import argparse
import json
from typing import Any

from tfwm.analysis.prediction_error import FIGURES, error_table, prediction_error
from tfwm.analysis.run_data import find_data
from tfwm.cli.startup import load_tensorflow
from tfwm.config.validation import can_decode
from tfwm.core.errors import UsageError
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.provenance import Provenance


def report(args: argparse.Namespace, checkpoint: Checkpoint, changes: dict[str, Any]) -> int:
    if not can_decode(checkpoint.config):
        raise UsageError(f"{args.run} has no world model with a decoder, so it predicts nothing.")
    if args.task or args.video:
        raise UsageError("--task and --video are for scoring a policy, and not for recorded data.")
    if args.seed < 0:
        raise UsageError(f"seed is {args.seed}; it must be 0 or more.")
    training, held_out = find_data(checkpoint, args.dataset)
    if held_out is None:
        raise _no_held_out_data(args.run, checkpoint.provenance)

    load_tensorflow()
    from tfwm.api.agent import from_checkpoint

    imagine = from_checkpoint(checkpoint, changes).imagine
    result = prediction_error(imagine, held_out, training, args.horizon, args.seed)
    print(json.dumps(result) if args.json else _text(result))
    return 0


def _no_held_out_data(run: str, stored: Provenance) -> UsageError:
    if not stored.is_split:
        return UsageError(
            f"{run} has no held-out data to measure its predictions on. Give data that it "
            "has not seen with --dataset, or an environment to act in with --task."
        )
    paths = [path if isinstance(path, str) else ", ".join(path) for path, _ in stored.files]
    return UsageError(
        f"The data that {run} learned from ({', '.join(paths) or 'arrays in memory'}) is gone or "
        "has changed. Give it or other data with --dataset, or an environment to act in with "
        "--task."
    )


def _text(result: dict[str, Any]) -> str:
    table = error_table(result)
    width = max(map(len, table))
    lines = [
        f"Root-mean-square error in each field's units, on {result['windows']:,} held-out windows, "
        f"after seeing {result['context']} steps,",
        "and the share of readings that the model's 90% interval covers:",
        f"{'':<{width}}  steps ahead" + "".join(f"{x.replace('_', ' '):>14}" for x in FIGURES),
    ]
    for name, by_step in table.items():
        for step, values in by_step.items():
            cells = "".join(f"{'-' if x is None else format(x, '.4g'):>14}" for x in values)
            lines.append(f"{name if step == 1 else '':<{width}}  {step:>11}{cells}")
    return "\n".join(lines)
