"""Gathers what a report shows. Whatever cannot be had becomes a note, and the rest goes on."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from tfwm.analysis.prediction_error import prediction_error
from tfwm.analysis.report import probes, verdicts
from tfwm.analysis.run_data import find_data
from tfwm.analysis.runs import Run
from tfwm.analysis.step_response import StepTest, step_test
from tfwm.config.validation import can_decode
from tfwm.core.errors import RunError, UsageError
from tfwm.core.tasks import Task
from tfwm.datasets import excitation
from tfwm.datasets.dataset import Dataset, merge
from tfwm.datasets.load import load_dataset
from tfwm.datasets.readers.run import find_tasks
from tfwm.datasets.table import Period
from tfwm.storage.checkpoints import Checkpoint
from tfwm.storage.resuming import open_agent
from tfwm.train.findings import Finding, History, diagnose

if TYPE_CHECKING:
    from tfwm.api import Agent

_MOST_CHUNKS = 8  # Of the replay, spread over the run.
_NOT_LOADED = "The agent was not loaded, so its model and actor were not checked."
_BAD_SCORES = ("below_random", "like_random", "collapsed")


class Examination:
    """The log's findings at once, and after `probe_agent` the agent's too.

    Attributes:
        notes: What is missing, each with the error that caused it, which may quote an argument.
        is_complete: Whether every check was made.
        videos: GIFs by their captions.
        checkpoint: The one that is probed, if it can be opened.
        verdict: What `unshown_effects` says of the log that it learned from, if that was judged.
        errors: What `prediction_error` says of a log's held-out part.
        is_held_out: Whether `forecast` is of steps that the model has not trained on.
        period: Of the steps that it was probed on.
    """

    def __init__(self, run: Run, which: Any, *, trust: bool, film: bool | None) -> None:
        self.run, self.history, self._films = run, History(run.records, run.settings), film
        self.verdict = run.provenance.unshown_effects or None
        self._findings = diagnose(self.history)
        self.notes: list[tuple[str, str]] = []
        self.is_complete = True
        self.forecast: probes.Forecast | None = None
        self.is_held_out, self.period = False, Period()
        self.actions: probes.Actions | None = None
        self.steps: StepTest | None = None
        self.errors: dict[str, Any] | None = None
        self.videos: dict[str, bytes] = {}
        self.checkpoint: Checkpoint | None = None
        # One's own task may drive a machine, and its frames and a dataset's may be private.
        self._is_built_in = bool(run.tasks) and not any(":" in task for task in run.tasks)
        self._has_policy_video = False
        if film or (film is None and self._is_built_in and not run.settings["dataset"]):
            self._has_policy_video = self._add_stored_video("policy", "The policy")
            self._add_stored_video("open_loop", "Truth, open-loop prediction and their difference")
        if not self.history.had_a_chance:
            self._skip("The run is too young for most checks.")
        elif self.history.frames and not self.history.random_level:
            self._skip("No random episode was logged, so there is no random level.")
        with self._noting(_NOT_LOADED):
            self.checkpoint = open_agent(run.path, which, (), trust=trust)
            self.verdict = self.checkpoint.provenance.unshown_effects or None

    @property
    def findings(self) -> list[Finding]:
        """A verdict against the log comes first, since nothing else matters until it is lifted."""
        return list(filter(None, [verdicts.judge_log(self.verdict or {}), *self._findings]))

    def probe_agent(
        self, checkpoint: Checkpoint, dataset: str | None, columns: dict[str, Any]
    ) -> None:
        """`dataset` and `columns` are as for `find_data`."""
        from tfwm.api.agent import from_checkpoint

        # These few calls take less time than XLA would to compile them.
        execution = {"jit": False, "precision": "float32", "strategy": "single"}
        with self._noting(_NOT_LOADED):
            agent = from_checkpoint(checkpoint, execution)
            with self._noting("The model and actor were not checked, for want of recorded steps."):
                self._probe(agent, checkpoint.tasks, *self._data(checkpoint, dataset, columns))
            lacks_video = self._films is None and self.run.tasks and not self._has_policy_video
            if self._films or (lacks_video and self._is_built_in):
                self._film(agent, checkpoint)
            elif lacks_video:
                self.notes.append(
                    ("For a video, add --video. It plays one episode of the task.", "")
                )

    def _probe(
        self, agent: "Agent", tasks: Sequence[Task], data: Dataset | None, held_out: Dataset | None
    ) -> None:
        if (steps := held_out or data) is None:
            raise UsageError(
                "The run has no episodes, and no data that is still in its files. Give a log with "
                "--dataset, and for a run from arrays or a DataFrame its --dataset_args."
            )
        (name, spaces), history = tasks[0], self.history
        if len(tasks) > 1:
            self._skip(f"The actions and the video are those of the first task, {name}.")
        self.period = (steps._table.period or self.period).readable()
        is_log = excitation.is_log(steps)
        if is_log and can_decode(agent.config):
            self._probe_plant(agent, data, held_out)
        windows = probes.sample_windows(steps, longer=is_log)
        self.is_held_out = held_out is not None
        with self._noting("There are no open-loop predictions."):
            self.forecast = probes.forecast(agent, spaces, windows)
        if spaces.rewarded and not spaces.disturbances:  # Otherwise, it has no actor.
            with self._noting("The actor was not checked."):
                self.actions = probes.try_actions(agent, spaces, windows, name)
        if not history.had_a_chance:
            return
        logged = history.records[-1].keys()
        if self.errors:
            self._add(verdicts.judge_errors(self.errors))
        elif self.forecast:
            self._add(verdicts.judge_model(self.forecast))
        if self.actions and "actor/entropy" in logged and agent.config.behavior == "actor_critic":
            bad = any(finding.name in _BAD_SCORES for finding in self.findings)
            self._add(verdicts.judge_actor(self.actions, scores_badly=bad))
        if history.frames and not self.run.curve("step", "train_return").size:
            count = min(4 * len(steps), 2**27 // spaces.row_bytes)
            self._add(verdicts.judge_rewards(steps.sample(count, 1, np.random.default_rng(0))))

    def _probe_plant(self, agent: "Agent", data: Dataset | None, held_out: Dataset | None) -> None:
        """What an engineer asks of a model that was identified from a log."""
        if data:
            self.verdict = self.verdict or excitation.unshown_effects(data)
            with self._noting("There are no step responses."):
                self.steps = step_test(agent.imagine, data)
                self._add(verdicts.judge_effects(self.steps))
        else:
            self._skip("The run's own log is not at hand, so there are no step responses.")
        if held_out:
            with self._noting("There are no held-out errors."):
                self.errors = prediction_error(agent.imagine, held_out, data)
        else:
            self._skip("None of the log was held out. For held-out errors, give --dataset.")

    def _data(
        self, checkpoint: Checkpoint, dataset: str | None, columns: dict[str, Any]
    ) -> tuple[Dataset | None, Dataset | None]:
        """Steps that it learned from, and any that were held out."""
        if not dataset and (stored := find_tasks(self.run.path)):
            places = np.unique(np.linspace(0, len(stored[0]) - 1, _MOST_CHUNKS).round().astype(int))
            parts = []
            for place in places:
                # A chunk may hold only a reset, or be evicted by a run that is going on.
                with contextlib.suppress(UsageError):
                    parts.append(load_dataset(stored[0][place].path))
            if parts:
                return merge(parts), None
        return find_data(checkpoint, dataset, columns)

    def _film(self, agent: "Agent", checkpoint: Checkpoint) -> None:
        caption = f"A new episode of the policy of step {checkpoint.progress.step:,}"
        with self._noting("There is no video.", is_check=False), TemporaryDirectory() as folder:
            video = Path(folder, "policy.gif")
            agent.evaluate(episodes=1, task=checkpoint.tasks[0].name, video=video)
            self.videos[caption] = video.read_bytes()

    def _add_stored_video(self, name: str, caption: str) -> bool:
        latest = max((self.run.path / "videos").glob(f"{name}-{'[0-9]' * 9}*.gif"), default=None)
        if latest:
            step = latest.stem.partition("-")[2].lstrip("0") or "0"
            self.videos[f"{caption}, at step {step}"] = latest.read_bytes()
        return latest is not None

    def _add(self, finding: Finding | None) -> None:
        self._findings += [finding] if finding else []

    def _skip(self, consequence: str) -> None:
        self.notes.append((consequence, ""))
        self.is_complete = False

    @contextlib.contextmanager
    def _noting(self, consequence: str, *, is_check: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A broken run is the one that most needs its report.
            explained = isinstance(error, UsageError | RunError)
            self.notes.append((consequence, str(error) if explained else repr(error)))
            self.is_complete &= not is_check
