"""`tfwm train`. Everything that can be refused is, before TensorFlow loads or a file is written."""

import dataclasses
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfwm.cli.startup import load_tensorflow
from tfwm.config.keys import flatten
from tfwm.config.loading import departures, load_config
from tfwm.config.registry import method_of
from tfwm.config.schema import Config
from tfwm.config.unused_keys import warn_of_unused
from tfwm.config.validation import can_decode, check_behaviors, check_tasks
from tfwm.envs.overview import replay_footprint, summarize
from tfwm.storage.checkpoints import read_agent
from tfwm.storage.directory import find_worker, require_usable
from tfwm.storage.resuming import Request, StoredRun, default_run
from tfwm.storage.trust import require_trusted_files
from tfwm.train import signals
from tfwm.train.sources import Sources, open_training

log = logging.getLogger("tfwm")


def train(presets: Sequence[str], overrides: Mapping[str, Any], *, trust: bool = False) -> int:
    config = check_behaviors(load_config(presets, overrides))
    if not trust:
        require_trusted_files(config, presets, flatten(overrides))
    request = Request.read(presets, overrides)
    if config.logdir:
        path = Path(config.logdir).expanduser()
        stored = StoredRun.read(path)
    else:
        path, stored = default_run(config, presets, request)
    require_usable(path)
    if stored:
        config = stored.resume(request, trust=trust)
    is_chief = find_worker(config).is_chief
    stops_early = config.updates == "auto"
    with open_training(config, stored, stops_early=stops_early) as sources:
        if sources.tasks[0].spaces.has_images and not stored:
            config = check_behaviors(load_config(presets, overrides, pixels=True))
        config = dataclasses.replace(config, logdir=str(path))
        check_tasks(config, sources.tasks)
        if config.init_from and not stored:
            read_agent(config.init_from)
        _introduce(config, sources)
        warn_of_unused(
            config, departures(presets, overrides), sources.tasks[0].spaces, fixed_sources=True
        )

        load_tensorflow()
        from tfwm.execution.hardware import describe
        from tfwm.train.trainer import Trainer

        trainer = Trainer(config, sources.tasks, stored.checkpoint if stored else None)
        listeners = []
        if config.callbacks and is_chief:
            from tfwm.api.agent import around
            from tfwm.api.callbacks import KerasCallbacks

            listeners.append(KerasCallbacks(around(trainer), (), verbose=0))
        log.info("Running on %s", describe(trainer.assembly.execution))
        trainer.train(
            sources,
            config.most_updates,
            config.steps,
            more=False,
            stops_early=stops_early,
            path=path,
            request=request,
            listeners=listeners,
            show_bar=is_chief,
        )
    step = f"{trainer.progress.step:,}"
    if signals.received():
        log.info("Saved at step %s. The same command resumes.", step)
    else:
        log.info("Finished at step %s. %s", step, _next_step(config, path, sources))
    return 0


def _introduce(config: Config, sources: Sources) -> None:
    for name, spaces in sources.tasks:
        lines = summarize(spaces, config.observation.image_size)
        log.info("%s", "\n  ".join([name, *lines]))
    for dataset in sources.datasets:
        log.info("%s", dataset)
    if not sources.tasks[0].spaces.rewarded:
        log.info("There are no rewards, so only the world model learns.")
    if sources.collection:
        widest = max((task.spaces for task in sources.tasks), key=lambda spaces: spaces.row_bytes)
        line, fits = replay_footprint(widest, config)
        log.log(logging.INFO if fits else logging.WARNING, "%s", line)


def _next_step(config: Config, path: Path, sources: Sources) -> str:
    if config.task:
        return f"Score it with: {shlex.join(['tfwm', 'eval', str(path)])}"
    if sources.is_split and can_decode(config):
        return f"See how well it predicts with: {shlex.join(['tfwm', 'eval', str(path)])}"
    words = ["tfwm", "export", str(path), str(path / "saved_model")]
    if len(config.dataset) > 1 and method_of(config).several_tasks:
        words += ["--task", Path(config.dataset[0]).name]
    return f"It has no task to be scored in. Export it with: {shlex.join(words)}"
