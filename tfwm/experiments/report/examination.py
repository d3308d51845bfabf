"""Gathers what a report shows. Whatever cannot be had becomes a note, and the rest goes on."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfwm.core.errors import RunError, UsageError
from tfwm.core.tasks import Task
from tfwm.data.dataset import Dataset, merge
from tfwm.data.load import load_dataset
from tfwm.data.readers.run import find_tasks
from tfwm.experiments.report import probes, verdicts
from tfwm.experiments.runs import Run
from tfwm.run.findings import Finding, History, diagnose
from tfwm.run.resuming import open_agent
from tfwm.run.sources import open_sources

if TYPE_CHECKING:
    from tfwm.api import Agent

_MOST_CHUNKS = 8  # Of the replay, spread over the run.
_NOT_LOADED = "The agent was not loaded, so its model and actor were not checked"
_BAD_SCORES = ("below_random", "like_random", "collapsed")


class Examination:
    """The log's findings at once, and after `probe_agent` the agent's too.

    Attributes:
        videos: GIFs by their captions.
        step: That of the checkpoint that was probed.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.history = run, History(run.records, run.settings)
        self.findings = diagnose(self.history)
        self.notes: list[str] = []
        self.forecast: probes.Forecast | None = None
        self.actions: probes.Actions | None = None
        self.step: int | None = None
        self.videos: dict[str, bytes] = {}
        self._tasks: tuple[Task, ...] = ()
        self._has_policy_video = self._add_stored_video("policy", "The policy")
        self._add_stored_video("open_loop", "Truth, open-loop prediction and their difference")
        if not self.history.had_a_chance:
            self.notes.append("The run is too young for most checks.")
        elif self.history.frames and not self.history.random_level:
            self.notes.append("No random episode was logged, so there is no random level.")

    def can_open(self, which: Any, *, trust: bool) -> bool:
        """Reads the checkpoint, which needs no TensorFlow."""
        with self._noting(_NOT_LOADED):
            checkpoint = open_agent(self.run.path, which, (), trust=trust)
            self._tasks, self.step = checkpoint.tasks, checkpoint.progress.step
        return self.step is not None

    def probe_agent(self, which: Any, *, trust: bool, film: bool | None) -> None:
        """By default only a built-in simulator is filmed: one's own task may drive a machine."""
        from tfwm.api import load

        # These few calls take less time than XLA would to compile them.
        execution = {"jit": False, "precision": "float32", "strategy": "single"}
        with self._noting(_NOT_LOADED):
            agent = load(self.run.path, which, trust=trust, **execution)
            with self._noting("The model and actor were not checked, for want of recorded steps"):
                self._probe(agent, self._data(agent))
            own_code = any(":" in task for task in self.run.tasks)
            lacks_video = film is None and self.run.tasks and not self._has_policy_video
            if film or (lacks_video and not own_code):
                self._film(agent)
            elif lacks_video:
                self.notes.append("For a video, add --video. It plays one episode of the task.")

    def _probe(self, agent: "Agent", data: Dataset) -> None:
        (name, spaces), history = self._tasks[0], self.history
        windows = probes.sample_windows(data)
        if len(self._tasks) > 1:
            self.notes.append(f"The actions and the video are those of the first task, {name}.")
        with self._noting("There are no open-loop predictions"):
            self.forecast = probes.forecast(agent, spaces, windows)
        with self._noting("The actor was not checked"):
            self.actions = probes.try_actions(agent, spaces, windows, name)
        if not history.had_a_chance:
            return
        logged = history.records[-1].keys()
        if self.forecast:
            self._add(verdicts.judge_model(self.forecast))
        if self.actions and "actor/entropy" in logged and agent.config.behavior == "actor_critic":
            bad = any(finding.name in _BAD_SCORES for finding in self.findings)
            self._add(verdicts.judge_actor(self.actions, scores_badly=bad))
        if history.frames and not self.run.curve("step", "train_return").size:
            count = min(4 * len(data), 2**27 // spaces.row_bytes)
            self._add(verdicts.judge_rewards(data.sample(count, 1, np.random.default_rng(0))))

    def _data(self, agent: "Agent") -> Dataset:
        if stored := find_tasks(self.run.path):
            places = np.unique(np.linspace(0, len(stored[0]) - 1, _MOST_CHUNKS).round().astype(int))
            parts = []
            for place in places:
                # A chunk may hold only a reset, or be evicted by a run that is going on.
                with contextlib.suppress(UsageError):
                    parts.append(load_dataset(stored[0][place].path))
            if parts:
                return merge(parts)
        if not agent.config.dataset:
            raise UsageError("The run has stored no episodes, and names no dataset.")
        with open_sources(agent.config, data=agent.config.dataset, tasks=self._tasks) as sources:
            return sources.datasets[0]

    def _film(self, agent: "Agent") -> None:
        with self._noting("There is no video"), tempfile.TemporaryDirectory() as folder:
            video = Path(folder, "policy.gif")
            agent.evaluate(episodes=1, task=self._tasks[0].name, video=video)
            self.videos[f"A new episode of the policy of step {self.step:,}"] = video.read_bytes()

    def _add_stored_video(self, name: str, caption: str) -> bool:
        latest = max((self.run.path / "videos").glob(f"{name}-{'[0-9]' * 9}*.gif"), default=None)
        if latest:
            step = latest.stem.partition("-")[2].lstrip("0") or "0"
            self.videos[f"{caption}, at step {step}"] = latest.read_bytes()
        return latest is not None

    def _add(self, finding: Finding | None) -> None:
        self.findings += [finding] if finding else []

    @contextlib.contextmanager
    def _noting(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A broken run is the one that most needs its report.
            explained = isinstance(error, UsageError | RunError)
            self.notes.append(f"{consequence}. {error if explained else repr(error)}")
