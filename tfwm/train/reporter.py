"""Measures a run: averages its metrics, evaluates it, and films it."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfwm.agents.assembly import Assembly
from tfwm.core.rows import Array
from tfwm.datasets.dataset import Dataset
from tfwm.envs.info import Info
from tfwm.replay.buffer import Replay
from tfwm.storage.checkpoints import Progress
from tfwm.storage.directory import RunDirectory
from tfwm.storage.metrics import Means, Record
from tfwm.train.collector import precompile
from tfwm.train.evaluation import evaluate
from tfwm.train.findings import Alerts
from tfwm.train.listeners import Listener
from tfwm.train.sources import Sources
from tfwm.train.videos import Camera, encode_gif, open_loop_video

EVALUATION_SEED = 1_000_000  # Far from the seeds that people pass to `tfwm eval`.
ERROR_BATCHES = 20

log = logging.getLogger("tfwm")


class Reporter:
    """Nothing here changes the weights, or draws from the training's random streams."""

    def __init__(
        self,
        assembly: Assembly,
        sources: Sources,
        progress: Progress,
        run: RunDirectory | None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self.assembly, self.sources, self.progress, self.run = assembly, sources, progress, run
        self.logged_step = progress.step
        self._line, self._period = Means(), Means()
        self._episodes = 0  # Since the last line.
        self._since = (time.perf_counter(), progress.frames)
        self._is_chief = run is None or run.worker.is_chief
        self._viewers = [listener for listener in listeners if listener.wants_videos]
        self._films = bool((run or self._viewers) and self._is_chief and assembly.config.video)
        self._films &= assembly.tasks[0].spaces.has_images
        self._alerts = Alerts(assembly.config, run.path if run and self._is_chief else None)

    def add(self, record: Record) -> None:
        self._line.add(record)
        self._period.add(record)

    def add_episode(self, task: int, total: float, length: int, info: Info) -> None:
        self.add({"train_return": total, "train_length": length})
        self._line.add(self._of_task(task, info, "train_info/"))
        self._episodes += 1
        if len(self.assembly.tasks) > 1:
            self.add(self._of_task(task, {"train_return": total}))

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
        self._alerts.add(record)
        return record

    def close_period(self, scores: Record) -> Record:
        """Every period has the same keys, NaN where nothing happened, as tables need."""
        if self._is_chief:
            self._alerts.check()
        config = self.assembly.config
        names = ["train_return", "train_length"] if self.sources.collection else []
        if self.sources.collection and config.control_hz:
            names += ["lateness_ms", "lateness_max_ms", "late_share"]
            if config.train_at == "step":
                names.append("update_ratio")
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
        returns: Record = {}
        for task in range(len(assembly.tasks)):
            result = self._evaluate(task, poll)
            returns |= self._of_task(task, {"eval_return": result["mean_return"]})
            scores |= self._of_task(task, result.get("info", {}), "eval_info/")
        return scores | {"eval_return": float(np.mean(list(returns.values())))} | returns

    def film_model(self, data: Dataset | Replay) -> None:
        if (imagination := self.assembly.imagination) and self.progress.updates:
            rng = np.random.default_rng(self.progress.step)
            self._film("open_loop", lambda: open_loop_video(imagination, data, rng))

    def precompile(self, data: Replay) -> None:
        """Compiles what `score` and `film_model` will run."""
        assembly, sources = self.assembly, self.sources
        for task, group in enumerate(sources.evaluation if assembly.config.eval_eps else ()):
            precompile(assembly.policy("evaluate", task), group)
        if sources.held_out:
            self._error(sources.held_out)
        if self._films and assembly.imagination:
            encode_gif(open_loop_video(assembly.imagination, data, np.random.default_rng(0))[:2])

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

    def _of_task(self, task: int, figures: Record, prefix: str = "") -> Record:
        """Among several tasks, a figure's name ends in its task's."""
        tasks = self.assembly.tasks
        suffix = f"/{tasks[task].name}" if len(tasks) > 1 else ""
        return {prefix + key + suffix: value for key, value in figures.items()}

    def _film(self, name: str, make_frames: Callable[[], Array | list[Array]]) -> None:
        if not self._films:
            return
        try:
            frames = np.asarray(make_frames())
            if self.run:
                self.run.write_gif(name, self.progress.step, encode_gif(frames))
            for viewer in self._viewers:
                viewer.filmed(name, self.progress.step, frames)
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
