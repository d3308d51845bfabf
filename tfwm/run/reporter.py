"""Measures a run: averages its metrics, evaluates it, and films it."""

import collections
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.core.rows import Array
from tfwm.data.dataset import Dataset
from tfwm.data.replay import Replay
from tfwm.envs.info import Info
from tfwm.run.directory import RunDirectory
from tfwm.run.evaluation import evaluate
from tfwm.run.listeners import Record
from tfwm.run.progress import Progress
from tfwm.run.sources import Sources
from tfwm.run.videos import Camera, encode_gif, open_loop_video

EVALUATION_SEED = 1_000_000  # Far from the seeds that people pass to `tfwm eval`.
ERROR_BATCHES = 20

log = logging.getLogger("tfwm")


class Means:
    """Averages the values added under each name. Counts of skipped updates keep their latest."""

    def __init__(self) -> None:
        self._totals: Record = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)

    def add(self, record: Record) -> None:
        for name, value in record.items():
            if not math.isfinite(value):  # From an update that was skipped.
                continue
            keep = not name.endswith("/skipped")
            self._totals[name] = value + self._totals[name] if keep else value
            self._counts[name] = self._counts[name] * keep + 1

    def take(self) -> Record:
        means = {name: total / self._counts[name] for name, total in self._totals.items()}
        self._totals.clear()
        self._counts.clear()
        return means


class Reporter:
    """Nothing here changes the weights, or draws from the training's random streams."""

    def __init__(
        self, assembly: Assembly, sources: Sources, progress: Progress, run: RunDirectory | None
    ) -> None:
        self.assembly, self.sources, self.progress, self.run = assembly, sources, progress, run
        self.logged_step = progress.step
        self._line, self._period = Means(), Means()
        self._episodes = 0  # Since the last line.
        self._since = (time.perf_counter(), progress.frames)
        self._is_chief = run is None or run.worker.is_chief
        self._films = bool(run and self._is_chief and assembly.config.video)
        self._films &= assembly.tasks[0].spaces.has_images

    def add(self, record: Record) -> None:
        self._line.add(record)
        self._period.add(record)

    def add_episode(self, task: int, total: float, length: int, info: Info) -> None:
        self.add({"train_return": total, "train_length": length})
        self._line.add(self._name_info("train", task, info))
        self._episodes += 1
        if len(self.assembly.tasks) > 1:
            self.add({f"train_return/{self.assembly.tasks[task].name}": total})

    def log(self, scores: Record) -> Record:
        """Writes a line with the means since the last one."""
        record = self._counters() | scores | self._line.take()
        if self._episodes:
            record["train_episodes"], self._episodes = self._episodes, 0
        now = (time.perf_counter(), self.progress.frames)
        if now[1] > self._since[1]:
            record["fps"] = (now[1] - self._since[1]) / (now[0] - self._since[0])
        self._since, self.logged_step = now, self.progress.step
        if self.run and self.run.metrics:
            self.run.metrics.write(record)
        return record

    def close_period(self, scores: Record) -> Record:
        """Every period has the same keys, NaN where nothing happened, as tables need."""
        names = ["train_return", "train_length"] * bool(self.sources.collection)
        names += [name for name in self.assembly.metric_names if not name.endswith("/failing")]
        return self._counters() | scores | dict.fromkeys(names, math.nan) | self._period.take()

    def score(self, poll: Callable[[], None]) -> Record:
        """Evaluates in the environments, or else on held-out data. `poll` may raise to stop it."""
        assembly, scores = self.assembly, {}
        if self.sources.held_out:
            scores["held_out_error"] = self._error(self.sources.held_out)
        if self.sources.held_out and self.sources.datasets:
            scores["train_error"] = self._error(self.sources.datasets)
        if not (assembly.config.eval_eps and self.sources.evaluation and self._is_chief):
            return scores
        returns = {}
        for index, task in enumerate(assembly.tasks):
            result = self._evaluate(index, poll)
            returns[f"eval_return/{task.name}"] = result["mean_return"]
            scores |= self._name_info("eval", index, result.get("info", {}))
        scores["eval_return"] = float(np.mean(list(returns.values())))
        return scores | (returns if len(returns) > 1 else {})

    def film_model(self, data: Dataset | Replay) -> None:
        if (dreams := self.assembly.dreams) and self.progress.updates:
            rng = np.random.default_rng(self.progress.step)
            self._film("open_loop", lambda: open_loop_video(dreams, data, rng))

    def _evaluate(self, task: int, poll: Callable[[], None]) -> dict[str, Any]:
        group, episodes = self.sources.evaluation[task], self.assembly.config.eval_eps
        camera = Camera(group, on=self._films)

        def watch(episode: int) -> None:
            poll()
            camera(episode)

        policy = self.assembly.policy("evaluate", task)
        result = evaluate(policy, group, episodes, EVALUATION_SEED, watch)
        self._film("policy", lambda: camera.frames)
        return result

    def _name_info(self, phase: str, task: int, info: Info) -> Record:
        tasks = self.assembly.tasks
        suffix = f"/{tasks[task].name}" if len(tasks) > 1 else ""
        return {f"{phase}_info/{key}{suffix}": value for key, value in info.items()}

    def _film(self, name: str, make_frames: Callable[[], Array | list[Array]]) -> None:
        if not (self._films and self.run):
            return
        try:
            self.run.write_gif(name, self.progress.step, encode_gif(make_frames()))
        except Exception as error:  # No video is worth a run.
            self._films = False
            log.warning("Training goes on without videos, which failed: %s", error)

    def _error(self, datasets: Sequence[Dataset]) -> float:
        rng, sources = np.random.default_rng(0), [[dataset] for dataset in datasets]
        batches = (self.assembly.sample(sources, rng) for _ in range(ERROR_BATCHES))
        return float(np.mean(list(map(self.assembly.error, batches))))

    def _counters(self) -> Record:
        names = ("step", "frames", "decisions", "updates", "seconds")
        return {name: getattr(self.progress, name) for name in names}
