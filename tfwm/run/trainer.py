"""An agent in training: its networks, counters and replay. The CLI and `fit` both use it."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.agents.transfer import transfer
from tfwm.core.config.keys import flatten, override
from tfwm.core.config.schema import Config
from tfwm.core.errors import RunError, UsageError
from tfwm.core.tasks import Task
from tfwm.data.replay import Replay
from tfwm.run.checkpoints import Checkpoint, read_agent, read_latest
from tfwm.run.cluster import find_worker
from tfwm.run.directory import RunDirectory, require_usable
from tfwm.run.listeners import Listener, ProgressBar
from tfwm.run.loop import Loop
from tfwm.run.settings import read_settings, require_same_learning
from tfwm.run.signals import StopSignals
from tfwm.run.sources import Sources
from tfwm.run.state import TrainingState

log = logging.getLogger("tfwm")


class Trainer(TrainingState):
    def __init__(self, config: Config, tasks: Sequence[Task], start: Checkpoint | None) -> None:
        """A new agent, or with `start` one that goes on from there under `config`."""
        super().__init__(Assembly(config, tasks))
        self._run: RunDirectory | None = None
        if start:
            self.restore(start)
        elif config.init_from:
            other = read_agent(config.init_from)
            same_reward = (other.config.reward, other.tasks) == (config.reward, tuple(tasks))
            transfer(self.assembly, other.weights, config.init_from, same_reward=same_reward)

    @classmethod
    def load(cls, checkpoint: Checkpoint, changes: Mapping[str, Any]) -> "Trainer":
        """For use away from its run: it writes nowhere, and needs no other worker."""
        strategy = "single" if checkpoint.config.strategy == "single" else "auto"
        config = override(checkpoint.config, {"logdir": "", "strategy": strategy, **changes})
        trainer = cls(config, checkpoint.tasks, checkpoint)
        if any(key.endswith((".lr", "_lr")) for key in flatten(changes)):
            for optimizer in trainer.assembly.optimizers:  # They hold the checkpoint's rates.
                optimizer.learning_rate = optimizer.configured_rate
        return trainer

    def rebuild(self, config: Config) -> None:
        """Goes on under other execution settings."""
        weights = self.assembly.get_weights()
        self.assembly = Assembly(config, self.assembly.tasks)
        self.assembly.set_weights(weights, "the agent")

    @contextlib.contextmanager
    def open_run(self, path: Path, presets: Sequence[str]) -> Iterator[RunDirectory]:
        """Locks a run directory. A run that is there is resumed, if this agent can be its own."""
        config = dataclasses.replace(self.assembly.config, logdir=str(path))
        require_usable(path)
        if self._run is None or self._run.path != path:
            self._run = RunDirectory(path, find_worker(config))
        with self._run as run:
            stored, latest = read_settings(path), read_latest(path)
            if stored and latest:
                require_same_learning(path, stored[0], config)
                presets = stored[1]
            reached = latest and (latest.progress.step, latest.progress.updates)
            if latest and not self.progress.step:
                self.restore(latest)
            elif reached not in (None, run.saved, (self.progress.step, self.progress.updates)):
                raise UsageError(
                    f"{path} holds a run that is not this agent's. "
                    "Choose another logdir, or go on with that run from tfwm.load."
                )
            run.begin(config, presets, self.progress)
            yield run

    def train(
        self,
        sources: Sources,
        offline_updates: int,
        frames: int,
        *,
        run: RunDirectory | None,
        listeners: Sequence[Listener] = (),
        show_bar: bool = True,
    ) -> int | None:
        """Trains up to these totals. Returns the signal that stopped it early, if one did."""
        self._prepare_replays(sources, run)
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            listeners = [signals, *listeners]
            if show_bar:
                unit = "frames" if sources.collection else "updates"
                bar = ProgressBar(self.progress.step, offline_updates + frames, unit)
                listeners.append(stack.enter_context(contextlib.closing(bar)))
            loop = Loop(self, sources, run, listeners)
            try:
                loop.train(offline_updates, frames)
            except tf.errors.OpError as error:
                if loop.worker.count == 1:
                    raise
                raise RunError(
                    f"Lost contact with another worker ({type(error).__name__}). "
                    "Start every worker again, and the job resumes from its last checkpoint."
                ) from error
        return signals.received

    def _prepare_replays(self, sources: Sources, run: RunDirectory | None) -> None:
        if not sources.collection:
            return
        config, streams = self.assembly.config, len(sources.collection[0])
        if not self.replays or self.replays[0].streams != streams:
            if self.replays or (self.progress.frames and not run):
                log.warning("The replay starts empty, so learning waits until it has a prefill.")
            shares = len(sources.collection) * find_worker(config).count
            capacity = max(config.replay_capacity // shares, streams)
            self.replays = [Replay(task.spaces, capacity, streams) for task in self.assembly.tasks]
        if run:
            run.keep_replays(self.replays, self.progress.replay_position)
