"""Joins an agent's state to its sources and its run directory, for the CLI and `fit` alike."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfwm.agents.context import require_context
from tfwm.config.auto import warm_up
from tfwm.config.keys import to_settings
from tfwm.config.schema import Config
from tfwm.core.errors import RunError, UsageError
from tfwm.execution import program_cache
from tfwm.replay.buffer import Replay
from tfwm.replay.hindsight import Hindsight, has_goals
from tfwm.replay.store import copy_rows
from tfwm.storage.checkpoints import list_checkpoints
from tfwm.storage.directory import RunDirectory, Worker, find_worker, require_usable
from tfwm.storage.provenance import describe_code
from tfwm.storage.resuming import Request, StoredRun
from tfwm.storage.settings import learning_changes, listing, require_same_learning
from tfwm.storage.trust import remember
from tfwm.train import signals
from tfwm.train.listeners import Listener, ProgressBar
from tfwm.train.live import EpisodicLoop, RealTimeLoop
from tfwm.train.loop import Loop
from tfwm.train.sources import Sources, is_live
from tfwm.train.state import TrainingState

log = logging.getLogger("tfwm")


class Trainer(TrainingState):
    """Readies the run directory, the replay and the listeners, and starts a loop on them."""

    _run: RunDirectory | None = None

    def train(
        self,
        sources: Sources,
        updates: int,
        frames: int,
        *,
        more: bool,
        stops_early: bool = False,
        path: Path | None,
        request: Request | None,
        listeners: Sequence[Listener] = (),
        show_bar: bool = True,
    ) -> None:
        """Makes `updates` on the datasets and then collects `frames`, or stops on a signal.

        Args:
            more: Whether those add to what has been done. If not, they are totals.
            stops_early: Whether held-out data may end the updates sooner.
            path: A run directory. A run that is there is resumed, if this agent can be its own.
        """
        config = self.assembly.config
        collects, evaluates = bool(sources.collection), bool(sources.evaluation)
        require_context(config, sources.tasks[0].spaces, collects=collects, evaluates=evaluates)
        self.take_tasks(sources.tasks)
        sources.prepare_training(config)
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(self._open_run(path, request, sources)) if path else None
            is_resumed = bool(path and list_checkpoints(path))
            self._prepare_replays(sources, run)
            known = self.provenance.data
            if sources.datasets and not (known and (is_resumed or known == sources.fingerprints)):
                self.provenance = sources.provenance(self.provenance)
            self.provenance.code |= describe_code(config)
            remember(config)
            if not config.task:
                groups = sources.collection or sources.evaluation
                self.provenance.note_environments([group.first for group in groups])
            progress, every = self.progress, config.eval_every
            updates, frames = updates if sources.datasets else 0, frames if collects else 0
            if more:
                updates, frames = progress.offline_updates + updates, progress.frames + frames
            elif stops_early and progress.converged:
                updates = progress.offline_updates
            if run and collects:
                _announce_pruning(config, run, frames)
            epochs = max(math.ceil((updates + frames) / every) - progress.step // every, 0)
            stack.callback(program_cache.publish)
            if show_bar:
                bar = ProgressBar(
                    progress.step, updates + frames, "frames" if collects else "updates"
                )
                listeners = [*listeners, stack.enter_context(contextlib.closing(bar))]
            loop = _choose_loop(config, sources)(self, sources, run, listeners)
            stack.enter_context(_explaining_failures(loop.worker))
            with signals.deferred(), signals.last_resort(loop.rescue), sources.driving():
                for listener in listeners:
                    listener.begin_training(progress.epochs if is_resumed else 0, epochs)
                loop.train(updates, frames, stops_early=stops_early)

    @contextlib.contextmanager
    def _open_run(
        self, path: Path, request: Request | None, sources: Sources
    ) -> Iterator[RunDirectory]:
        config = dataclasses.replace(self.assembly.config, logdir=str(path))
        self.assembly.require_trainable()
        require_usable(path)
        if self._run is None or self._run.path != path:
            self._run = RunDirectory(path, find_worker(config))
        with self._run as run:
            presets, chosen = (request.presets, list(request.chosen)) if request else ((), [])
            if stored := StoredRun.read(path):
                self._join(stored, config, run)
                self.take_tasks(sources.tasks)
                presets, chosen = stored.stored.presets, stored.chosen
            run.begin(config, presets, chosen, self.progress)
            step = self.progress.step
            log.info("%s %s", f"Resuming at step {step:,} in" if step else "Writing to", path)
            yield run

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
            if self.progress.frames and not (self.replays or run):
                log.warning("The replay starts empty, so learning waits until it has a prefill.")
            shares = len(sources.collection) * find_worker(config).count
            capacity = max(config.replay_capacity // shares, streams)
            replays = [Replay(task.spaces, capacity, streams) for task in self.assembly.tasks]
            for old, new in zip(self.replays, replays, strict=False):
                copy_rows(old, new)
                for store in run.stores if run else ():
                    if store.replay is old:
                        store.switch_to(new)
            self.replays = replays
        for replay, group in zip(self.replays, sources.collection, strict=True):
            wanted = config.hindsight and has_goals(replay.spaces) and not config.reward
            reward = group.goal_reward() if wanted else None
            replay.hindsight = Hindsight.if_possible(reward, config.hindsight, replay.spaces)
        if run:
            self._keep_replays(run)

    def _keep_replays(self, run: RunDirectory) -> None:
        """Has `run` store the replays, and counts the steps that it has beyond its checkpoint."""
        if [store.replay for store in run.stores] == self.replays:
            return
        config, progress, worker = self.assembly.config, self.progress, run.worker
        was_empty = not len(self.replays[0])
        run.keep_replays(self.replays, progress.replay_position, prunes=not is_live(config))
        if not was_empty:
            return
        # After a crash, the tasks and the workers may have got different steps onto the disk.
        positions = [0] * worker.count
        positions[worker.index] = max(store.position for store in run.stores)
        recovered = sum(store.recovered for store in run.stores)
        decisions, *positions = self.assembly.execution.total_over_workers()(
            [recovered, *positions]
        )
        for store in run.stores:
            store.position = max(positions)
        progress.rounds += max(positions) - progress.replay_position
        progress.replay_position = max(positions)
        progress.decisions += decisions
        progress.frames += decisions * config.action_repeat
        past_prefill = max(progress.frames - warm_up(config, self.assembly.tasks)[0], 0)
        progress.earning += min(decisions, past_prefill // config.action_repeat)
        if decisions:
            log.info("Taking in the %s steps that came after the checkpoint.", f"{decisions:,}")


def _announce_pruning(config: Config, run: RunDirectory, frames: int) -> None:
    most_rows = 2 * frames // config.action_repeat  # An episode has a row more than decisions.
    if not is_live(config) and most_rows > config.replay_capacity:
        log.warning(
            "Once the replay is full, with %s rows, its oldest steps are also deleted from %s. "
            "Raise replay_capacity to keep them.",
            f"{config.replay_capacity:,}",
            run.path / "episodes",
        )


@contextlib.contextmanager
def _explaining_failures(worker: Worker) -> Iterator[None]:
    try:
        yield
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        raise RunError(
            f"Memory ran out ({type(error).__name__}). Lower "
            "replay_capacity or, in a new logdir, batch_size or the networks' sizes."
        ) from error
    except tf.errors.OpError as error:
        if worker.count == 1:
            raise
        raise RunError(
            f"Lost contact with another worker ({type(error).__name__}). "
            "Start every worker again, and the job resumes from its last checkpoint."
        ) from error


def _choose_loop(config: Config, sources: Sources) -> type[Loop]:
    if sources.collection and config.train_at == "episode_end":
        return EpisodicLoop
    return RealTimeLoop if sources.collection and config.control_hz else Loop
