"""The one training loop: updates on a dataset, then collection interleaved with updates."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.contracts import Mode
from tfwm.core.errors import RunError
from tfwm.core.tasks import warm_up
from tfwm.data.dataset import Dataset
from tfwm.data.replay import Replay
from tfwm.run.collector import Collector
from tfwm.run.directory import RunDirectory, find_worker
from tfwm.run.listeners import Listener
from tfwm.run.metrics import Record
from tfwm.run.reporter import Reporter
from tfwm.run.signals import Stop
from tfwm.run.sources import Sources
from tfwm.run.state import TrainingState

LOG_EVERY = 200  # Steps.
MOST_FAILURES = 50  # Non-finite updates in a row; float16's loss scale settles within 25.
_SAMPLING, _COLLECTING = 0, 1  # Random streams.

log = logging.getLogger("tfwm")


class Loop:
    """One stretch of training, which advances `state` in place."""

    def __init__(
        self,
        state: TrainingState,
        sources: Sources,
        run: RunDirectory | None,
        listeners: Sequence[Listener],
    ) -> None:
        self.state, self.sources, self.run, self.listeners = state, sources, run, listeners
        assembly, progress, replays = state.assembly, state.progress, state.replays
        self.assembly, self.config = assembly, assembly.config
        self.progress, self.replays = progress, replays
        self.reporter = Reporter(assembly, sources, progress, run, listeners)
        self.worker = find_worker(self.config)
        self.prefill, self.pretrain = warm_up(self.config, assembly.tasks)
        self.collectors = [
            Collector(
                group,
                replays[task],
                self._rng(_COLLECTING, progress.rounds, task),
                self.config.expl_hold,
            )
            for task, group in enumerate(sources.collection)
        ]
        self._total = assembly.execution.total_over_workers()
        self._started = time.perf_counter() - progress.seconds
        self._saved_at = time.perf_counter()
        self._saved: tuple[int, ...] = ()
        self._in_period = self._failing = False
        self._horizon = 0.0

    def train(self, offline_updates: int, frames: int) -> None:
        """Runs until the counters reach these totals or a listener stops it, and saves."""
        progress = self.progress
        if progress.frames < frames < self.prefill:
            log.warning("Nothing is learned before frame %d, the end of the prefill.", self.prefill)
        try:
            while progress.offline_updates < offline_updates:
                self._update(offline=True)
                self._report(final=progress.offline_updates == offline_updates)
            self._catch_up()
            while progress.frames < frames:
                self._collect()
                self._catch_up()
                self._report(final=progress.frames >= frames)
            if progress.evaluated < progress.step:
                self._report(final=True)  # The last evaluation was interrupted.
        except Stop:
            pass
        except BaseException:
            self.rescue()
            raise
        self._save()

    def rescue(self) -> None:
        """Saves after a failure, if there is something learned and whole to save."""
        # Several workers can only save together.
        if not (self.run and self.progress.updates) or self._failing or self.worker.count > 1:
            return
        if all(np.isfinite(weight).all() for weight in self.assembly.get_weights().values()):
            with contextlib.suppress(RunError):  # The first failure is the one to report.
                self._save()
                log.warning("Saved at step %s.", f"{self.progress.step:,}")

    def _collect(self) -> None:
        self._begin_period()
        progress, frames, decisions, learning = self.progress, 0, 0, self._can_learn()
        for task, collector in enumerate(self.collectors):
            used = collector.step(self._collection_policy(task))
            frames, decisions = frames + used[0], decisions + used[1]
            while collector.finished:
                self.reporter.add_episode(task, *collector.finished.pop())
        frames, decisions = self._total([frames, decisions])
        progress.rounds += 1
        progress.frames += frames
        progress.decisions += decisions
        progress.earning += decisions * learning

    def _collection_policy(self, task: int) -> Policy | None:
        config, frames = self.config, self.progress.frames
        if frames < self.prefill and not self.progress.updates:
            return None
        explores = config.expl_behavior != "greedy" and frames < (config.expl_until or math.inf)
        mode: Mode = "explore" if explores else "sample"
        return self.assembly.policy(mode, task, config.expl_noise, config.expl_hold)

    def _can_learn(self) -> bool:
        """After the prefill; and after as much again, if the replay was lost."""
        if not self.collectors or self.progress.frames < self.prefill:
            return False
        shares = self.worker.count * len(self.replays)
        rows = self.prefill // self.config.action_repeat // shares
        enough = all(len(r) >= max(1, min(rows, r.capacity)) for r in self.replays)
        return self._total([enough]) == [self.worker.count]

    def _catch_up(self) -> None:
        """Makes the updates that are owed: pretrain + floor(earning / train_every) in all."""
        progress = self.progress
        due = self.pretrain + math.floor(progress.earning / self.config.train_every + 1e-9)
        if progress.updates - progress.offline_updates >= due or not self._can_learn():
            return
        first = not progress.updates
        while progress.updates - progress.offline_updates < due:
            self._update(offline=False)
            if progress.updates - progress.offline_updates < due:
                self._safe_point()
        if first:
            self.reporter.film_model(self._data()[0][-1])

    def _update(self, *, offline: bool) -> None:
        self._begin_period()
        for listener in self.listeners:
            listener.begin_update()
        rng = self._rng(_SAMPLING, self.progress.updates)
        batches = self.assembly.sample(self._data(), rng)
        metrics = self.assembly.update(batches)
        self.state.note_starts(batches[0])
        self.progress.updates += 1
        self.progress.offline_updates += offline
        streaks = {name: metrics.pop(name) for name in list(metrics) if name.endswith("/failing")}
        worst = max(streaks, key=streaks.__getitem__)
        self._failing = streaks[worst] > 0
        self.reporter.add(metrics)
        if streaks[worst] >= MOST_FAILURES:
            self._log({})  # So that the run's report can say why it stopped.
            raise RunError(
                f"The last {MOST_FAILURES} updates of {worst.removesuffix('/failing')} were not "
                "finite, so training stops; the last checkpoint is untouched. Look for huge "
                "values in the data, or try precision float32 or, in a new logdir, lower rates."
            )
        self._announce(metrics.get("discount"))
        for listener in self.listeners:
            listener.end_update(metrics)

    def _announce(self, discount: float | None) -> None:
        """Says what `discount: auto` has come to, at first and whenever its horizon has grown."""
        if discount and (horizon := 1 / (1 - discount)) > 1.5 * self._horizon:
            self._horizon = horizon
            log.info("discount is %.4g, a horizon of %.0f decisions.", discount, horizon)

    def _data(self) -> list[list[Dataset | Replay]]:
        """For each task: its dataset and its replay, whichever it has."""
        return [
            [
                data[task]
                for data in (self.sources.datasets, self.replays)
                if data and len(data[task])
            ]
            for task in range(len(self.assembly.tasks))
        ]

    def _report(self, *, final: bool) -> None:
        progress, every = self.progress, self.config.eval_every
        if final or progress.step // every > progress.evaluated // every:
            self._end_period()
        elif progress.step // LOG_EVERY > self.reporter.logged_step // LOG_EVERY:
            self._log({})
        self._safe_point()

    def _begin_period(self) -> None:
        if not self._in_period:
            self._in_period = True
            for listener in self.listeners:
                listener.begin_period()

    def _end_period(self) -> None:
        self._begin_period()
        progress = self.progress
        # A lone worker can give up a long evaluation at once; several must stop together.
        scores = self.reporter.score(self._poll if self.worker.count == 1 else lambda: None)
        data = self._data()
        if all(data):
            self.reporter.film_model(data[0][-1])
        progress.evaluated, self._in_period = progress.step, False
        self._log(scores)
        score = scores.get("eval_return", -math.inf)
        best = score > (-math.inf if progress.best_return is None else progress.best_return)
        if self._total([best])[0]:
            progress.best_return = score if best else progress.best_return
            self._save(best=True)
        if all(data) and not self.assembly.metric_names:  # Still in the prefill.
            self.assembly.trace_update(self.assembly.sample(data, self._rng()))
        record = self.reporter.close_period(scores)
        for listener in self.listeners:
            listener.end_period(record)

    def _log(self, scores: Record) -> None:
        self.progress.seconds = time.perf_counter() - self._started
        record = self.reporter.log(scores)
        for listener in self.listeners:
            listener.logged(record)

    def _safe_point(self) -> None:
        for listener in self.listeners:
            listener.advanced(self.progress)
        overdue = time.perf_counter() - self._saved_at >= self.config.save_every
        stop, save = self._total([self._wants_stop(), overdue])
        if stop:
            raise Stop
        if save and not self._failing:
            self._save()

    def _poll(self) -> None:
        if self._wants_stop():
            raise Stop

    def _wants_stop(self) -> bool:
        return any(listener.wants_stop() for listener in self.listeners)

    def _save(self, *, best: bool = False) -> None:
        progress = self.progress
        state = (progress.step, progress.updates, progress.evaluated)
        if self.run is None or state == self._saved:
            return
        progress.seconds = time.perf_counter() - self._started
        # The replay goes first, so that a checkpoint never points past what is on the disk.
        progress.replay_position = self.run.flush_replays(progress.replay_position)
        self._total([0])
        if self.worker.is_chief:
            self.run.save(self.state.checkpoint(), best=best)
        self.run.saved = (progress.step, progress.updates)
        self._saved, self._saved_at = state, time.perf_counter()

    def _rng(self, *labels: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, self.worker.index, *labels])
