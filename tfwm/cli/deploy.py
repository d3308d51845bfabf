"""`tfwm eval` and `tfwm export`: the commands that use a trained agent."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfwm.cli import prediction
from tfwm.cli.flags import parse_flags
from tfwm.cli.startup import load_tensorflow
from tfwm.config.keys import flatten, override
from tfwm.config.unused_keys import warn_of_unused
from tfwm.config.validation import PLANNER_KEYS, can_decode, check_behaviors, with_implied
from tfwm.core.errors import UsageError, choose
from tfwm.core.rows import Array
from tfwm.core.tasks import find_task
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.resuming import open_agent
from tfwm.train.sources import open_sources
from tfwm.train.videos import Camera, require_writable, write_video

log = logging.getLogger("tfwm")


def evaluate(args: argparse.Namespace, task_flags: Sequence[str]) -> int:
    """`task_flags` are `--task_args` and its dotted forms, which add to the run's own."""
    plant = flatten(parse_flags(task_flags)[1])
    plant |= {"control_hz": args.control_hz} if args.control_hz else {}
    checkpoint, changes = _read(args, unused=["task"] if args.task else [])
    config, video = override(checkpoint.config, plant), args.video and Path(args.video).expanduser()
    if video:
        require_writable(video)
    names = [args.task] if args.task else config.task
    aimed = any(getattr(args, key, None) for key in PLANNER_KEYS)
    if args.dataset or (not names and can_decode(config) and not aimed):
        return prediction.report(args, checkpoint, changes)
    if not names:
        raise UsageError(
            f"{args.run} names no task to evaluate in. Give one with --task, and any --task_args."
        )
    indices = [find_task(checkpoint.tasks, args.task)] if args.task else range(len(names))
    tasks = [checkpoint.tasks[index] for index in indices]
    with open_sources(config, evaluate=names, tasks=tasks) as sources:
        load_tensorflow()
        from tfwm.train import evaluation
        from tfwm.train.trainer import Trainer

        assembly = Trainer.load(checkpoint, changes).assembly
        results = {}
        frames: list[Array] = []
        for name, index, group in zip(names, indices, sources.evaluation, strict=True):
            camera = Camera(group, on=bool(video) and not frames)
            policy = assembly.policy("evaluate", index)
            results[name] = evaluation.evaluate(policy, group, args.episodes, args.seed, camera)
            frames += camera.frames
    if args.json and len(results) == 1:
        print(json.dumps(results[names[0]]))
    elif args.json:
        pooled = evaluation.score([x for result in results.values() for x in result["returns"]])
        print(json.dumps(pooled | {"tasks": results}))
    else:
        for name, result in results.items():
            score = f"{result['mean_return']:.2f} ± {result['std_return']:.2f}"
            print(f"{name}: mean return {score} over {result['episodes']} episodes")
            for key, mean in result.get("info", {}).items():
                print(f"  {key}: {mean:.3g}")
    if video and not frames:
        raise UsageError(
            f"{names[0]} cannot render, so there is no video. Give it a render method."
        )
    if video:
        write_video(video, frames)
        log.info("Wrote %s", video)
    return 0


def export(args: argparse.Namespace) -> int:
    checkpoint, changes = _read(args, unused=["task", "reward"])
    format = choose(args.format, ("savedmodel", "litert", "onnx"), "format")
    choose(args.part, ("policy", "model"), "part")
    find_task(checkpoint.tasks, args.task)

    load_tensorflow()
    from tfwm.api.agent import from_checkpoint

    agent = from_checkpoint(checkpoint, changes)
    agent.export(args.out, format, task=args.task, part=args.part, force=args.force)  # type: ignore[arg-type]
    log.info("Wrote %s, and checked it against the agent.", args.out)
    return 0


def _read(args: argparse.Namespace, unused: list[str]) -> tuple[Checkpoint, dict[str, Any]]:
    """`unused` are the keys whose stored code the command will not run."""
    flags = {key: value for key, value in vars(args).items() if key.startswith("mppi.")}
    typed = flatten(flags | ({"behavior": args.behavior} if args.behavior else {}))
    checkpoint = open_agent(args.run, args.checkpoint, [*unused, *typed], trust=args.trust)
    changes = {"strategy": "single"} | with_implied(checkpoint.config, typed)
    config = check_behaviors(override(checkpoint.config, changes))
    warn_of_unused(config, flags, checkpoint.tasks[0].spaces)
    return checkpoint, changes
