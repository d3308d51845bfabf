"""An agent in training: its networks, counters and replay. The CLI and `fit` both use it."""

import contextlib
import logging
from collections.abc import Sequence

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.agents.transfer import transfer
from tfwm.core.config.schema import Config
from tfwm.core.errors import RunError
from tfwm.core.tasks import Task
from tfwm.data.replay import Replay
from tfwm.run.checkpoints import Checkpoint, read_agent
from tfwm.run.cluster import find_worker
from tfwm.run.directory import RunDirectory
from tfwm.run.listeners import Listener, ProgressBar
from tfwm.run.loop import Loop
from tfwm.run.progress import Progress
from tfwm.run.signals import StopSignals
from tfwm.run.sources import Sources

log = logging.getLogger("tfwm")


class Trainer:
    def __init__(self, config: Config, tasks: Sequence[Task], start: Checkpoint | None) -> None:
        """A new agent, or with `start` one that goes on from there under `config`."""
        self.assembly = Assembly(config, tasks)
        self.progress = Progress()
        self.replays: list[Replay] = []
        if start:
            self.restore(start)
        elif config.init_from:
            other = read_agent(config.init_from)
            same_reward = other.config.reward == config.reward
            transfer(self.assembly, other.weights, config.init_from, same_reward=same_reward)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.assembly.set_weights(checkpoint.weights, "the checkpoint")
        self.progress, self.replays = checkpoint.progress, []

    def checkpoint(self) -> Checkpoint:
        assembly = self.assembly
        return Checkpoint(assembly.config, assembly.tasks, self.progress, assembly.get_weights())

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
            loop = Loop(self.assembly, self.progress, sources, self.replays, run, listeners)
            try:
                loop.train(offline_updates, frames)
            except tf.errors.OpError as error:
                if loop.worker.count == 1:
                    raise
                raise RunError(
                    f"Lost contact with another worker ({error.message.splitlines()[0][:200]}). "
                    "Start every worker again, and the job resumes from its last checkpoint."
                ) from error
        return signals.received

    def _prepare_replays(self, sources: Sources, run: RunDirectory | None) -> None:
        if not sources.collection:
            return
        config, streams = self.assembly.config, len(sources.collection[0])
        if not self.replays or self.replays[0].streams != streams:
            if self.replays:
                log.warning("The number of environments has changed, so the replay starts again.")
            shares = len(sources.collection) * find_worker(config).count
            capacity = max(config.replay_capacity // shares, streams)
            self.replays = [Replay(task.spaces, capacity, streams) for task in self.assembly.tasks]
        if run:
            run.keep_replays(self.replays, self.progress.replay_position)
