"""Loops for a plant that cannot wait: learning between its episodes, or beside it in real time."""

import abc
import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import logging
import threading
from typing import Any

import numpy as np

from tfwm.core.errors import RunError
from tfwm.datasets.dataset import Dataset
from tfwm.replay.buffer import Replay
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.metrics import Record
from tfwm.train import signals
from tfwm.train.collector import Step, precompile
from tfwm.train.loop import Loop

_TOO_OFTEN = 0.05  # The share of late steps that is warned of.
_HEAD_START = 0.5  # Seconds for which `close` has the machine to itself.
_IDLE_SECONDS = 0.05  # How often a learner with nothing to do looks whether it should stop.

log = logging.getLogger("tfwm")


class LiveLoop(Loop, abc.ABC):
    """Compiles everything before the first step, and closes the plant first if it stops early."""

    _warned = False
    _last_good: Checkpoint | None = None  # Whole weights that need no wait for the learner.

    @abc.abstractmethod
    def _drive(self, frames: int) -> None:
        """Steps the plant and learns, until there are `frames` in all."""

    @property
    def _overlaps(self) -> bool:
        return False

    def _train_online(self, frames: int) -> None:
        if self.progress.frames >= frames:
            return
        try:
            self._prepare(frames)
            self._drive(frames)
        except BaseException:
            try:
                self._close(lent_too=True)
            finally:
                self._save_without_learner()
            raise

    def _close(self, *, lent_too: bool) -> None:
        """The steps do not wait for a slow `close`, which a kill may cut short."""
        saver = threading.Timer(_HEAD_START, self._save_without_learner)
        saver.start()
        try:
            self.sources.close_plants(lent_too=lent_too)
        finally:
            saver.cancel()
            saver.join()

    def _save_without_learner(self) -> None:
        """Saves every step with the last good weights, as the learner may be busy or spoilt."""
        run, progress = self.run, self.progress
        # A failure comes up again, and is reported, when the weights are saved.
        with signals.saving(), self._lock, contextlib.suppress(RunError):
            self._save_steps()
            if run and self._last_good and progress.frames > self._last_good.progress.frames:
                counters = dataclasses.replace(progress, updates=self._last_good.progress.updates)
                self._last_good = dataclasses.replace(self._last_good, progress=counters)
                run.save(self._last_good, best=False)
                run.saved = (counters.step, counters.updates)

    def _checkpoint(self) -> Checkpoint:
        self._last_good = super()._checkpoint()
        return self._last_good

    def _prepare(self, frames: int) -> None:
        """Runs every graph once, on zeros, and then takes back what that update changed."""
        assembly, sources = self.assembly, self.sources
        log.info("Compiling everything before the first step.")
        blanks = [Replay(task.spaces, 1, 1) for task in assembly.tasks]
        for blank in blanks:
            blank.add(blank.spaces.blank_rows(1))
        data: list[list[Dataset | Replay]] = [
            [*sources.datasets[task : task + 1], blank] for task, blank in enumerate(blanks)
        ]
        self._checkpoint()
        weights = assembly.get_weights()
        try:
            assembly.update(assembly.draw(data, np.random.default_rng(0)))
        finally:
            assembly.set_weights(weights, "the agent")
        self._poll()
        self.reporter.precompile(blanks[0])
        for (_, task), policy in self._policies.items():
            precompile(policy, sources.collection[task])
        if self._snapshot:
            self._snapshot.refresh()
        for replay in self.replays:
            # Growing takes a long call under the GIL. An episode has a row more than decisions.
            replay.reserve(len(replay) + 2 * (frames - self.progress.frames + replay.streams))
        gc.collect()
        self._poll()

    def _log(self, scores: Record) -> Record:
        record = super()._log(scores)
        if record.get("late_share", 0) > _TOO_OFTEN and not self._warned:
            self._warned = True
            log.warning(
                "%.0f%% of the latest steps were late, by up to %.0f ms. The policy and the "
                "plant's step must both fit in a period. Lower control_hz or free a core.",
                100 * record["late_share"],
                record["lateness_max_ms"],
            )
        return record


class EpisodicLoop(LiveLoop):
    """Updates, evaluations, logs and checkpoints all wait until an episode has ended."""

    def _drive(self, frames: int) -> None:
        self._catch_up()
        while self.progress.frames < frames:
            self._begin_period()
            steps = self._step(self.progress.frames)
            self._store(steps)
            final = self.progress.frames >= frames
            if final and self.sources.evaluation is not self.sources.collection:
                self._close(lent_too=False)  # Or it would keep its last action through the updates.
            if final or any(step.episodes for step in steps):
                self._catch_up()
                self._report(final=final)
            else:
                self._safe_point(may_save=False)


class RealTimeLoop(LiveLoop):
    """The calling thread only steps the plant. Another does all the rest, at its own pace.

    The two share a queue of steps and a snapshot of the weights. The replay, the counters, the
    files and the listeners belong to the learner's thread, except that a stop saves the steps.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arrivals: collections.deque[list[Step]] = collections.deque()
        self._arrived, self._halted = threading.Event(), threading.Event()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tfwm-learner")
        self._learner: concurrent.futures.Future[None] | None = None

    @property
    def _overlaps(self) -> bool:
        return True

    def _drive(self, frames: int) -> None:
        taken, self._counted = self.progress.frames, self.progress.updates
        self._learner = learner = self._thread.submit(self._learn, frames)
        while taken < frames and not learner.done():
            self._poll()
            steps = self._step(taken)
            self._arrivals.append(steps)
            self._arrived.set()
            taken += sum(step.frames for step in steps)
        self._close(lent_too=False)
        learner.result()
        if (owed := self._owed()) > 0.1 * self.progress.updates + 1:
            log.info(
                "The learner fell %s updates behind train_every. To keep up, raise that, or use "
                "train_at episode_end.",
                f"{owed:,}",
            )

    def _learn(self, frames: int) -> None:
        assert self._snapshot
        progress = self.progress
        while progress.frames < frames:
            self._begin_period()
            if self._owed():
                first = not progress.updates
                self._update(offline=False)
                self._settle()
                self._snapshot.refresh()
                if first:
                    self.reporter.film_model(self._data()[0][-1])
            else:
                self._arrived.wait(_IDLE_SECONDS)
                self._arrived.clear()
            with self._lock:
                for _ in range(len(self._arrivals)):
                    self._receive(self._arrivals.popleft())
            self._poll()
            self._report(final=progress.frames >= frames)

    def _receive(self, steps: list[Step]) -> None:
        self._store(steps)
        if decisions := sum(step.decisions for step in steps):
            self.reporter.add({"update_ratio": (self.progress.updates - self._counted) / decisions})
            self._counted = self.progress.updates

    def rescue(self) -> None:
        self._save_without_learner()
        super().rescue()

    def _save_without_learner(self) -> None:
        with signals.saving(), self._lock:
            while self._arrivals:
                with contextlib.suppress(RunError):
                    self._record(self._arrivals.popleft())
            super()._save_without_learner()

    def _wants_stop(self) -> bool:
        return self._halted.is_set() or super()._wants_stop()

    def _wind_down(self) -> None:
        self._halted.set()
        self._thread.shutdown(wait=False)
        if self._learner:
            self._learner.exception()  # Unlike a join, this wait can be interrupted and repeated.
        self._thread.shutdown()
        super()._wind_down()
