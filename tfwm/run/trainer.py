"""Joins an agent's state to its sources and its run directory, for the CLI and `fit` alike."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfwm.core import program_cache
from tfwm.core.config.keys import to_settings
from tfwm.core.config.schema import Config
from tfwm.core.errors import RunError, UsageError
from tfwm.data.hindsight import Hindsight, has_goals
from tfwm.data.replay import Replay
from tfwm.run.directory import RunDirectory, find_worker, require_usable
from tfwm.run.listeners import Listener, ProgressBar
from tfwm.run.live import EpisodicLoop, RealTimeLoop
from tfwm.run.loop import Loop
from tfwm.run.provenance import describe_code
from tfwm.run.resuming import Request, StoredRun
from tfwm.run.settings import learning_changes, listing, require_same_learning
from tfwm.run.signals import StopSignals
from tfwm.run.sources import Sources
from tfwm.run.state import TrainingState
from tfwm.run.trust import remember

log = logging.getLogger("tfwm")


class Trainer(TrainingState):
    """Readies the run directory, the replay and the listeners, and starts a loop on them."""

    _run: RunDirectory | None = None

    @contextlib.contextmanager
    def open_run(self, path: Path, request: Request | None) -> Iterator[RunDirectory]:
        """Locks a run directory. A run that is there is resumed, if this agent can be its own."""
        config = dataclasses.replace(self.assembly.config, logdir=str(path))
        self.assembly.require_trainable()
        require_usable(path)
        if self._run is None or self._run.path != path:
            self._run = RunDirectory(path, find_worker(config))
        with self._run as run:
            presets, chosen = (request.presets, list(request.chosen)) if request else ((), None)
            if stored := StoredRun.read(path):
                self._join(stored, config, run)
                presets, chosen = stored.stored.presets, stored.chosen
            self.provenance.code |= describe_code(config)
            remember(config, path)
            run.begin(config, presets, chosen, self.progress)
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
        if sources.datasets and not self.provenance.data:
            self.provenance = sources.provenance(self.provenance.code)
        with contextlib.ExitStack() as stack:
            stack.callback(program_cache.publish)
            signals = stack.enter_context(StopSignals(lambda: loop.rescue()))
            listeners = [signals, *listeners]
            if show_bar:
                unit = "frames" if sources.collection else "updates"
                bar = ProgressBar(self.progress.step, offline_updates + frames, unit)
                listeners.append(stack.enter_context(contextlib.closing(bar)))
            loop = _choose_loop(self.assembly.config, sources)(self, sources, run, listeners)
            try:
                for listener in listeners:
                    listener.begin_training()
                loop.train(offline_updates, frames)
                for listener in listeners:
                    listener.end_training()
            except (MemoryError, tf.errors.ResourceExhaustedError) as error:
                raise RunError(
                    f"Memory ran out ({type(error).__name__}). Lower "
                    "replay_capacity or, in a new logdir, batch_size or the networks' sizes."
                ) from error
            except tf.errors.OpError as error:
                if loop.worker.count == 1:
                    raise
                raise RunError(
                    f"Lost contact with another worker ({type(error).__name__}). "
                    "Start every worker again, and the job resumes from its last checkpoint."
                ) from error
        return signals.received

    def _join(self, stored: StoredRun, config: Config, run: RunDirectory) -> None:
        """Takes over the run's state, unless this agent already has it."""
        latest, settings = stored.checkpoint, stored.stored.settings
        require_same_learning(stored.path, settings, config, latest.provenance.code)
        reached = (latest.progress.step, latest.progress.updates)
        if not self.progress.step:
            self.restore(latest)
        elif reached not in (run.saved, (self.progress.step, self.progress.updates)):
            raise UsageError(
                f"{stored.path} holds a run that is not this agent's. "
                "Choose another logdir, or go on with that run from tfwm.load."
            )
        saved = to_settings(latest.config)
        if edited := learning_changes(saved, settings):
            changes = (f"{key} {settings[key]} in place of {saved[key]}" for key in edited)
            log.warning("config.yaml was edited. Training goes on with %s.", listing(changes))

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
        for replay, group in zip(self.replays, sources.collection, strict=True):
            wanted = config.hindsight and has_goals(replay.spaces) and not config.reward
            reward = group.goal_reward() if wanted else None
            replay.hindsight = reward and Hindsight.if_possible(
                reward, config.hindsight, replay.spaces
            )
        if run:
            run.keep_replays(self.replays, self.progress.replay_position)


def _choose_loop(config: Config, sources: Sources) -> type[Loop]:
    if sources.collection and config.train_at == "episode_end":
        return EpisodicLoop
    return RealTimeLoop if sources.collection and config.control_hz else Loop
