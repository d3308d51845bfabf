"""An agent in training: its networks, counters and replay. The CLI and `fit` both use it."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfwm.agents.assembly import Assembly
from tfwm.agents.transfer import transfer
from tfwm.core.config.keys import flatten, override, to_settings
from tfwm.core.config.schema import Config
from tfwm.core.errors import RunError, UsageError
from tfwm.core.registry import method_of
from tfwm.core.tasks import Task
from tfwm.data.replay import Replay
from tfwm.nn.optimizer import cosine_decay
from tfwm.offline.trained import decay_steps
from tfwm.run.checkpoints import Checkpoint, read_agent
from tfwm.run.cluster import find_worker
from tfwm.run.directory import RunDirectory, require_usable
from tfwm.run.listeners import Listener, ProgressBar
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
    def __init__(self, config: Config, tasks: Sequence[Task], start: Checkpoint | None) -> None:
        """A new agent, or with `start` one that goes on from there under `config`."""
        super().__init__(Assembly(config, tasks))
        self._run: RunDirectory | None = None
        if start:
            self.restore(start)
            return
        self.assembly.require_trainable()
        if config.init_from:
            other = read_agent(config.init_from)
            same_reward = (other.config.reward, other.tasks) == (config.reward, tuple(tasks))
            transfer(self.assembly, other.weights, config.init_from, same_reward=same_reward)
        self.provenance.code = describe_code(config)

    @classmethod
    def load(cls, checkpoint: Checkpoint, changes: Mapping[str, Any]) -> "Trainer":
        """For use away from its run: it writes nowhere, and needs no other worker."""
        strategy = "single" if checkpoint.config.strategy == "single" else "auto"
        config = override(
            checkpoint.config,
            {"logdir": "", "callbacks": [], "strategy": strategy} | flatten(changes),
        )
        trainer = cls(config, checkpoint.tasks, checkpoint)
        trainer._take_rates(flatten(changes))
        return trainer

    def restore(self, checkpoint: Checkpoint) -> None:
        """Goes on from `checkpoint` under this agent's own config."""
        super().restore(checkpoint)
        config, count = self.assembly.config, float(self.progress.updates)
        self._take_rates(learning_changes(to_settings(checkpoint.config), to_settings(config)))
        shares = [float(cosine_decay(count, decay_steps(c))) for c in (checkpoint.config, config)]
        if method_of(config).reads("offline") and shares[1] > shares[0]:
            log.warning(
                "The learning rates had decayed to %.0f%%, and under the new budget they go back "
                "up to %.0f%%. A new run with that budget decays them only once.",
                *(100 * share for share in shares),
            )

    def rebuild(self, config: Config) -> None:
        """Goes on under other execution settings."""
        weights = self.assembly.get_weights()
        self.assembly = Assembly(config, self.assembly.tasks)
        self.assembly.set_weights(weights, "the agent")

    def take_tasks(self, tasks: Sequence[Task]) -> None:
        """Goes on with the same tasks, which may have gained or lost their rewards."""
        if tasks[0].spaces.rewarded == self.assembly.tasks[0].spaces.rewarded:
            return
        if self.progress.updates and not tasks[0].spaces.rewarded:
            raise UsageError(
                "The data has no rewards, and this agent's policy would go stale without them. Set "
                "reward to path.py:name, or start a new agent on the data with init_from."
            )
        self.assembly.tasks = tuple(tasks)
        self.rebuild(self.assembly.config)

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
            signals = stack.enter_context(StopSignals(lambda: loop.rescue()))
            listeners = [signals, *listeners]
            if show_bar:
                unit = "frames" if sources.collection else "updates"
                bar = ProgressBar(self.progress.step, offline_updates + frames, unit)
                listeners.append(stack.enter_context(contextlib.closing(bar)))
            loop = Loop(self, sources, run, listeners)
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

    def _take_rates(self, changed: Iterable[str]) -> None:
        """The optimisers hold the checkpoint's rates, which a change of a rate's key replaces."""
        if any(key.endswith((".lr", "_lr")) for key in changed):
            for optimizer in self.assembly.optimizers:
                optimizer.learning_rate = optimizer.configured_rate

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
