"""Loops for a plant that cannot wait: learning between its episodes, or beside it in real time."""

import abc
import concurrent.futures
import contextlib
import dataclasses
import gc
import logging
import queue
import threading

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.data.dataset import Dataset
from tfwm.data.replay import Replay
from tfwm.run.checkpoints import read_latest
from tfwm.run.collector import Step, rehearse
from tfwm.run.loop import Loop
from tfwm.run.metrics import Record
from tfwm.run.signals import environment_call

_TOO_OFTEN = 0.05  # The share of late steps that is warned of.
_IDLE_SECONDS = 0.05  # How often a learner with nothing to do looks whether it should stop.

log = logging.getLogger("tfwm")


class LiveLoop(Loop, abc.ABC):
    """Compiles everything before the first step, and closes the plant first if it stops early."""

    _warned = False

    @abc.abstractmethod
    def _drive(self, frames: int) -> None:
        """Steps the plant and learns, until there are `frames` in all."""

    def rescue(self) -> None:
        """A plant's steps are dear. If the weights are spoilt, they join the last good ones."""
        super().rescue()
        run, progress = self.run, self.progress
        if not (run and progress.frames) or run.saved == (progress.step, progress.updates):
            return
        with contextlib.suppress(RunError, UsageError):  # The first failure is the one to report.
            position = run.flush_replays(progress.replay_position)
            if last := read_latest(run.path):
                last.progress = dataclasses.replace(
                    progress, updates=last.progress.updates, replay_position=position
                )
                run.save(last, best=False)
            log.warning("Every step of the plant is saved in %s.", run.path / "episodes")

    @property
    def _has_something_to_lose(self) -> bool:
        return bool(self.progress.step)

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
            with environment_call():
                self.sources.close_plants(lent_too=True)
            raise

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
        weights = assembly.get_weights()
        try:
            assembly.update(assembly.draw(data, np.random.default_rng(0)))
        finally:
            assembly.set_weights(weights, "the agent")
        self._poll()
        self.reporter.rehearse(blanks[0])
        for (_, task), policy in self._policies.items():
            rehearse(policy, sources.collection[task])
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
                with environment_call():  # Or it would keep its last action through the updates.
                    self.sources.close_plants(lent_too=False)
            if final or any(step.episodes for step in steps):
                self._catch_up()
                self._report(final=final)
            else:
                self._safe_point(may_save=False)


class RealTimeLoop(LiveLoop):
    """The calling thread only steps the plant. Another does all the rest, at its own pace.

    The two share a queue of steps and a snapshot of the weights. The replay, the counters, the
    files and the listeners belong to the learner's thread until it has ended.
    """

    _thread: concurrent.futures.ThreadPoolExecutor | None = None

    @property
    def _overlaps(self) -> bool:
        return True

    def _drive(self, frames: int) -> None:
        self._arrivals: queue.SimpleQueue[list[Step]] = queue.SimpleQueue()
        self._halted, self._counted = threading.Event(), self.progress.updates
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tfwm-learner")
        taken = self.progress.frames
        learner = self._thread.submit(self._learn, frames)
        while taken < frames and not learner.done():
            self._poll()
            steps = self._step(taken)
            self._arrivals.put(steps)
            taken += sum(step.frames for step in steps)
        with environment_call():
            self.sources.close_plants(lent_too=False)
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
                with contextlib.suppress(queue.Empty):
                    self._receive(self._arrivals.get(timeout=_IDLE_SECONDS))
            self._receive_all()
            self._report(final=progress.frames >= frames)

    def _receive_all(self) -> None:
        for _ in range(self._arrivals.qsize()):
            self._receive(self._arrivals.get())

    def _receive(self, steps: list[Step]) -> None:
        self._store(steps)
        if decisions := sum(step.decisions for step in steps):
            self.reporter.add({"update_ratio": (self.progress.updates - self._counted) / decisions})
            self._counted = self.progress.updates

    def _wants_stop(self) -> bool:
        return bool(self._thread and self._halted.is_set()) or super()._wants_stop()

    def _wind_down(self) -> None:
        if self._thread:
            self._halted.set()
            self._thread.shutdown()
            self._receive_all()
        super()._wind_down()
