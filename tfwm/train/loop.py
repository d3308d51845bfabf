"""The training loop: updates on a dataset, then collection interleaved with updates."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Sequence

import numpy as np

from tfwm.agents.policy import Policy
from tfwm.agents.snapshot import Snapshot
from tfwm.config.auto import warm_up
from tfwm.config.validation import can_decode
from tfwm.contracts import Mode
from tfwm.core.errors import RunError
from tfwm.datasets.dataset import Dataset
from tfwm.datasets.excitation import shows_effects
from tfwm.replay.buffer import Replay
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.directory import RunDirectory, find_worker
from tfwm.storage.metrics import Record, read_metrics
from tfwm.train import signals
from tfwm.train.collector import Collector, Step
from tfwm.train.listeners import Listener
from tfwm.train.reporter import Reporter
from tfwm.train.sources import Sources, is_live
from tfwm.train.state import TrainingState
from tfwm.train.stopping import AVERAGE_EVERY, EarlyStopping
from tfwm.train.updates import UpdateQueue

LOG_EVERY = 200  # Steps.
MOST_FAILURES = 50  # Non-finite updates in a row; float16's loss scale settles within 25.
_SAMPLING, _COLLECTING = 0, 1  # Random streams.

log = logging.getLogger("tfwm")


class Stop(BaseException):
    """Leaves the loop at a point where everything is consistent and can be saved."""


class Loop:
    """One call's training: decides when to collect, update, report and save `state`."""

    def __init__(
        self,
        state: TrainingState,
        sources: Sources,
        run: RunDirectory | None,
        listeners: Sequence[Listener],
    ) -> None:
        self.state, self.sources, self.run, self.listeners = state, sources, run, listeners
        assembly, progress, config = state.assembly, state.progress, state.assembly.config
        self.assembly, self.config = assembly, config
        self.progress, self.replays = progress, state.replays
        self.reporter = Reporter(assembly, sources, progress, run, listeners)
        self.worker = find_worker(config)
        self.prefill, self.pretrain = warm_up(config, assembly.tasks)
        self._snapshot: Snapshot | None = None
        self._policies: dict[tuple[Mode, int], Policy] = {}
        if sources.collection:
            self._policies, self._snapshot = assembly.collection_policies(lagged=self._overlaps)
        lock = self._snapshot.lock if self._snapshot else contextlib.nullcontext()
        self.collectors = [
            Collector(group, self._rng(_COLLECTING, progress.rounds, task), config.expl_hold, lock)
            for task, group in enumerate(sources.collection)
        ]
        self._queue = UpdateQueue(assembly)
        self._watchers = [listener for listener in listeners if listener.watches_updates]
        self._total = assembly.execution.total_over_workers()
        self._started = time.perf_counter() - progress.seconds
        self._saved_at = time.perf_counter()
        self._saved: tuple[int, ...] = ()
        self._in_period = self._is_offline = self._is_traced = False
        self._failing = 0.0  # The latest updates in a row that were skipped.
        self._horizon = 0.0
        self._lock = threading.RLock()  # Over the replays, the counters and the run's files.
        # Weights may have been copied or loaded, which leaves the run's own counters at zero.
        self._came_trained = bool(config.init_from) or any(
            optimizer.iterations.numpy() for optimizer in assembly.optimizers
        )
        lines = read_metrics(run.path) if run and config.cost_limit != "none" else []
        self._least_cost = min(map(_cost, lines), default=math.inf)

    def train(self, offline_updates: int, frames: int, *, stops_early: bool = False) -> None:
        """Runs until the counters reach these totals or it is asked to stop, and saves."""
        progress = self.progress
        if progress.frames < frames < self.prefill:
            log.warning("Nothing is learned before frame %d, the end of the prefill.", self.prefill)
        try:
            with contextlib.suppress(Stop):
                can_stop = self.sources.held_out and can_decode(self.config)
                if stops_early and can_stop and progress.offline_updates < offline_updates:
                    self._train_until_best(offline_updates)
                else:
                    while progress.offline_updates < offline_updates:
                        self._update(offline=True, background=True)
                        self._report(final=progress.offline_updates == offline_updates)
                self._train_online(frames)
                if progress.evaluated < progress.step:
                    self._report(final=True)  # The last evaluation was interrupted.
            self._save_steps()
            self._wind_down()
            self._save()
            self._end_training()
        except BaseException:
            self.rescue()
            raise

    def rescue(self) -> None:
        """Saves the steps after a failure, and then the weights if they are whole."""
        try:
            self._save_steps()
        except RunError as error:
            log.warning("The latest steps are not on the disk. %s", error)
        with contextlib.suppress(RunError):  # The first failure is the one to report.
            self._wind_down()
            # Several workers can only save together.
            if not (self.run and self._is_worth_resuming) or self.worker.count > 1:
                return
            weights = self.assembly.get_weights().values()
            if self._failing < MOST_FAILURES and all(np.isfinite(x).all() for x in weights):
                self._save()
                log.warning("Saved at step %s.", f"{self.progress.step:,}")

    @property
    def _is_worth_resuming(self) -> bool:
        """A simulator's run that fails before it learns may start again with other settings."""
        is_wanted = is_live(self.config) or signals.received()
        return bool(self.progress.step if is_wanted else self.progress.updates)

    def _end_training(self) -> None:
        """A callback may bring back earlier weights now, which the run must then hold too."""
        before = self.assembly.get_weights() if self.run else {}
        for listener in self.listeners:
            listener.end_training()
        after = self.assembly.get_weights() if self.run else {}
        if self._total([any(before[name].tobytes() != after[name].tobytes() for name in after)])[0]:
            self._saved = ()
            self._save()

    @property
    def _overlaps(self) -> bool:
        """Whether collection goes on during updates, with the weights from before them."""
        if self.config.overlap == "auto":
            return any(len(group) > 1 for group in self.sources.collection)
        return self.config.overlap

    def _train_until_best(self, most: int) -> None:
        progress = self.progress
        stopping = EarlyStopping(self.assembly, self.sources.held_out, progress)
        try:
            while not (stopping.is_done or progress.offline_updates >= most):
                self._update(offline=True, background=True)
                is_last = progress.offline_updates == most
                if is_last or progress.updates % AVERAGE_EVERY == 0:
                    self._settle()
                    self.reporter.add(stopping.observe(is_last=is_last))
                progress.converged = stopping.is_done
                self._report(final=stopping.is_done or is_last)
        except Stop:  # A resumed run then goes on from the best.
            self._wind_down()
            stopping.keep_best(calibrated=False)
            raise
        finally:
            stopping.close()

    def _train_online(self, frames: int) -> None:
        progress = self.progress
        if self._snapshot:
            self._snapshot.refresh()
        self._catch_up()
        while progress.frames < frames:
            self._begin_period()
            self._queue.pass_barrier()
            self._store(self._step(progress.frames))
            # A line waits for the queue, which is at its shortest now.
            is_plain = progress.frames < frames and not self._ends_period()
            if self._snapshot and is_plain and self._ends_line():
                self._log({})
            self._catch_up()
            self._report(final=progress.frames >= frames)

    def _step(self, frames: int) -> list[Step]:
        """Steps each task's environments once, with the policy that is due after `frames`."""
        config = self.config
        is_random = frames < self.prefill and not (self.progress.updates or self._came_trained)
        explores = config.expl_behavior != "greedy" and frames < (config.expl_until or math.inf)
        mode: Mode = "explore" if explores else "sample"
        return [
            collector.step(None if is_random else self._policies[mode, task])
            for task, collector in enumerate(self.collectors)
        ]

    def _store(self, steps: Sequence[Step]) -> None:
        self._record(steps)
        for task, step in enumerate(steps):
            self.reporter.add(step.figures)
            for episode in step.episodes:
                self.reporter.add_episode(task, *episode)

    def _record(self, steps: Sequence[Step]) -> None:
        progress, learning = self.progress, self._can_learn()
        for replay, step in zip(self.replays, steps, strict=True):
            replay.add(step.rows)
        used = [sum(step.frames for step in steps), sum(step.decisions for step in steps)]
        frames, decisions = self._total(used)
        progress.rounds += 1
        progress.frames += frames
        progress.decisions += decisions
        if learning:
            progress.earning += decisions
        if self.run and any(store.must_flush for store in self.run.stores):
            self._save_steps()

    def _can_learn(self) -> bool:
        """After the prefill; and after as much again, if the replay was lost."""
        if not self.collectors or self.progress.frames < self.prefill:
            return False
        shares = self.worker.count * len(self.replays)
        rows = self.prefill // self.config.action_repeat // shares
        enough = all(len(r) >= max(1, min(rows, r.capacity)) for r in self.replays)
        return self._total([enough]) == [self.worker.count]

    def _owed(self) -> int:
        """How many updates are missing from pretrain + floor(earning / train_every)."""
        progress = self.progress
        due = self.pretrain + math.floor(progress.earning / self.config.train_every + 1e-9)
        missing = due - (progress.updates - progress.offline_updates)
        return missing if missing > 0 and self._can_learn() else 0

    def _catch_up(self) -> None:
        if not (owed := self._owed()):
            return
        first = not self.progress.updates
        if self._snapshot:
            # Until the next updates are owed, collection has the weights from before these.
            self._queue.put_barrier(self._snapshot.refresh)
        for left in reversed(range(owed)):
            self._update(offline=False, background=bool(self._snapshot))
            if left:
                self._safe_point()
        if first:
            self._settle()
            self.reporter.film_model(self._data()[0][-1])

    def _update(self, *, offline: bool, background: bool = False) -> None:
        """Queues one. The counters include it at once."""
        self._begin_period()
        for listener in self._watchers:
            listener.begin_update()
        if not self._is_traced:
            self.state.provenance.unshown_effects |= self.sources.verdict
        draw = self.assembly.draw(self._data(), self._rng(_SAMPLING, self.progress.updates))
        # Tracing stays where it can be interrupted, and replicas' collectives in one order.
        at_once = bool(self._watchers) or not self._is_traced
        self._queue.background = background and not at_once and self.assembly.can_run_beside
        self._queue.put(draw)
        self._is_offline, self._is_traced = offline, True
        self.progress.updates += 1
        if offline:
            self.progress.offline_updates += 1
        self.state.note_starts(draw.batches[0])
        if at_once or len(self._queue) >= LOG_EVERY:
            self._settle()

    def _settle(self) -> None:
        """Waits for the queued updates and reads their metrics. Call it before using weights."""
        for metrics in self._queue.take():
            streaks = {x: metrics.pop(x) for x in list(metrics) if x.endswith("/failing")}
            # What fails together with the model most likely fails because of it.
            worst = max(streaks, key=lambda name: (streaks[name], name == "model/failing"))
            self._failing = streaks[worst]
            self.reporter.add(metrics)
            if streaks[worst] >= MOST_FAILURES:
                self._log({})  # So that the run's report can say why it stopped.
                raise RunError(
                    f"The last {MOST_FAILURES} updates of {worst.removesuffix('/failing')} were "
                    "not finite, so training stops; the last checkpoint is untouched. Look for "
                    "huge values in the data, or try precision float32 or, in a new logdir, lower "
                    "rates."
                )
            self._announce(metrics.get("discount"))
            for listener in self._watchers:
                listener.end_update(metrics)

    def _wind_down(self) -> None:
        """Leaves nothing running. Updates that had not begun are owed again."""
        dropped = self._queue.close()
        self.progress.updates -= dropped
        if self._is_offline:
            self.progress.offline_updates -= dropped
        self._settle()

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
        if final or self._ends_period():
            self._end_period()
        elif self._ends_line():
            self._log({})
        self._safe_point()

    def _ends_period(self) -> bool:
        every = self.config.eval_every
        return self.progress.step // every > self.progress.evaluated // every

    def _ends_line(self) -> bool:
        return self.progress.step // LOG_EVERY > self.reporter.logged_step // LOG_EVERY

    def _begin_period(self) -> None:
        if not self._in_period:
            self._in_period = True
            for listener in self.listeners:
                listener.begin_period()

    def _end_period(self) -> None:
        self._begin_period()
        self._settle()
        self._review_verdict()
        progress = self.progress
        # A lone worker can give up a long evaluation at once; several must stop together.
        scores = self.reporter.score(self._poll if self.worker.count == 1 else lambda: None)
        data = self._data()
        if all(data):
            self.reporter.film_model(data[0][-1])
        progress.evaluated, self._in_period = progress.step, False
        progress.epochs += 1
        self._log(scores)
        if self._total([self._note_if_best(scores)])[0]:
            self._save(best=True)
        if all(data) and not self.assembly.metric_names:  # Still in the prefill.
            self.assembly.trace_update(self.assembly.sample(data, self._rng()))
        record = self.reporter.close_period(scores)
        for listener in self.listeners:
            listener.end_period(record)

    def _review_verdict(self) -> None:
        """A verdict goes only once the model has learned from data that shows the effect."""
        provenance = self.state.provenance
        if not (provenance.unshown_effects and self._is_traced):
            return
        if self._is_offline and self.sources.is_judged:
            provenance.unshown_effects = dict(self.sources.verdict)
        elif not self._is_offline and all(map(shows_effects, self.replays)):
            log.info("The steps in the task show each action's effect, which lifts the verdict.")
            provenance.unshown_effects = {}

    def _note_if_best(self, scores: Record) -> bool:
        """The best has the highest return within `cost_limit`, or the least cost while none is."""
        if "eval_return" not in scores:
            return False
        progress, limit, cost = self.progress, self.config.cost_limit, _cost(scores)
        if limit != "none" and cost > limit:
            is_cheapest, self._least_cost = cost < self._least_cost, min(cost, self._least_cost)
            return is_cheapest and progress.best_return is None
        if progress.best_return is not None and scores["eval_return"] <= progress.best_return:
            return False
        progress.best_return = scores["eval_return"]
        return True

    def _log(self, scores: Record) -> Record:
        self._settle()
        self.progress.seconds = time.perf_counter() - self._started
        record = self.reporter.log(scores)
        for listener in self.listeners:
            listener.logged(record)
        return record

    def _safe_point(self, *, may_save: bool = True) -> None:
        for listener in self.listeners:
            listener.advanced(self.progress)
        overdue = time.perf_counter() - self._saved_at >= self.config.save_every
        stop, save = self._total([self._wants_stop(), overdue])
        if stop:
            raise Stop
        if save and may_save:
            self._settle()
            if not self._failing:
                self._save()

    def _poll(self) -> None:
        if self._wants_stop():
            raise Stop

    def _wants_stop(self) -> bool:
        return bool(signals.received()) or any(listener.wants_stop() for listener in self.listeners)

    def _save_steps(self) -> None:
        """Quick, and waits for no update. A resume takes in steps that no checkpoint counts."""
        if self.run:
            with signals.saving(), self._lock:
                position = self.run.flush_replays(self.progress.replay_position)
                self.progress.replay_position = position

    def _save(self, *, best: bool = False) -> None:
        progress = self.progress
        with signals.saving(), self._lock:
            state = (progress.step, progress.updates, progress.epochs)
            if self.run is None or state == self._saved:
                return
            progress.seconds = time.perf_counter() - self._started
            self._save_steps()  # First, so that a checkpoint never points past what is on the disk.
            self._total([0])
            if self.worker.is_chief:
                self.run.save(self._checkpoint(), best=best)
            self.run.saved = (progress.step, progress.updates)
            self._saved, self._saved_at = state, time.perf_counter()

    def _checkpoint(self) -> Checkpoint:
        return self.state.checkpoint()

    def _rng(self, *labels: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, self.worker.index, *labels])


def _cost(record: Record) -> float:
    """Of an evaluation's episodes, in the task where they cost the most."""
    costs = (x for key, x in record.items() if key.split("/")[:2] == ["eval_info", "cost"])
    return max(costs, default=math.inf)
