"""`tfwm train`. Everything that can be refused is, before TensorFlow loads or a file is written."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfwm.agents.pairing import check_behaviors, check_tasks
from tfwm.cli.startup import load_tensorflow
from tfwm.core.config.loading import load_config
from tfwm.core.config.schema import Config
from tfwm.envs.summary import replay_footprint, summarize
from tfwm.run.checkpoints import read_agent, read_latest
from tfwm.run.cluster import find_worker
from tfwm.run.directory import require_usable
from tfwm.run.settings import default_logdir, resume_config
from tfwm.run.sources import Sources, open_configured

log = logging.getLogger("tfwm")


def train(presets: Sequence[str], overrides: Mapping[str, Any]) -> int:
    config = check_behaviors(load_config(presets, overrides))
    path = Path(config.logdir).expanduser() if config.logdir else default_logdir(config, presets)
    require_usable(path)
    if stored := resume_config(path, presets, overrides):
        config, presets = stored
    worker = find_worker(config)
    with open_configured(config) as sources:
        if not stored and sources.tasks[0].spaces.has_images:
            config = check_behaviors(load_config(presets, overrides, pixels=True))
        config = dataclasses.replace(config, logdir=str(path))
        check_tasks(config, sources.tasks)
        if config.init_from and not stored:
            read_agent(config.init_from)
        _introduce(config, sources)

        load_tensorflow()
        from tfwm.nn.hardware import describe
        from tfwm.run.trainer import Trainer

        # A resumed run has weights of its own, and what it began from may be gone.
        start = read_latest(path) if config.init_from else None
        trainer = Trainer(config, sources.tasks, start)
        run = sources.enter_context(trainer.open_run(path, presets))
        progress = trainer.progress
        log.info("Running on %s", describe(trainer.assembly.execution))
        log.info(
            "%s %s",
            f"Resuming at step {progress.step:,} in" if progress.step else "Writing to",
            path,
        )
        updates = config.updates if sources.datasets else 0
        frames = config.steps if sources.collection else 0
        signal = trainer.train(sources, updates, frames, run=run, show_bar=worker.is_chief)
    if signal:
        log.info("Saved at step %s. The same command resumes.", f"{progress.step:,}")
        return 128 + signal
    log.info("Finished at step %s. Score it with: tfwm eval %s", f"{progress.step:,}", path)
    return 0


def _introduce(config: Config, sources: Sources) -> None:
    for name, spaces in sources.tasks:
        lines = summarize(spaces, config.observation.image_size)
        log.info("%s", "\n  ".join([name, *lines]))
    for dataset in sources.datasets:
        log.info("%s", dataset)
    if sources.collection:
        widest = max((task.spaces for task in sources.tasks), key=lambda spaces: spaces.row_bytes)
        line, fits = replay_footprint(widest, config)
        log.log(logging.INFO if fits else logging.WARNING, "%s", line)
