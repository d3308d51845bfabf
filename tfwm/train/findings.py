"""What a run's log says has gone wrong, in plain words. No TensorFlow."""

import dataclasses
import functools
import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from tfwm.config.auto import LEAST_PREFILL
from tfwm.config.keys import to_settings
from tfwm.config.schema import Config
from tfwm.core.rows import Array
from tfwm.storage.metrics import read_metrics, series

_RELIABLE_EPISODES = 10  # An evaluation of fewer is believed only if its neighbour agrees.
_SEGMENTS = 10  # Into which training episodes are pooled, to stand in for evaluations.
_LOSS_SCALE_SKIPS = 25  # float16 skips up to these while its loss scale settles.
_COUNTERS = ("step", "frames", "updates", "train_episodes")
_ENDINGS = ("_return", "_error", "/skipped")

log = logging.getLogger("tfwm")


@dataclasses.dataclass(frozen=True)
class Finding:
    """`name` stays the same as the figures change. An `urgent` one is said during training."""

    name: str
    title: str
    evidence: str
    advice: tuple[str, ...]
    urgent: bool = False


class RandomLevel(NamedTuple):
    """The prefill's mean return, and the range within which most of its logged means lie."""

    mean: float
    low: float
    high: float
    episodes: int
    frames: int


class History:
    """A run's lines of metrics, with its settings by dotted key."""

    def __init__(self, records: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> None:
        self.records, self.settings = records, settings
        self.frames, self.updates = (
            records[-1].get(name, 0) if records else 0 for name in ("frames", "updates")
        )

    @functools.cached_property
    def random_level(self) -> RandomLevel | None:
        """None if no episode ended in the prefill, or if learning from a dataset replaced it."""
        if (prefill := self.settings["prefill"]) == "auto":
            prefill = LEAST_PREFILL * self.settings["action_repeat"]
        lines = [
            line
            for line in self._episodes
            if not line["updates"] or line["step"] == line["frames"] <= prefill
        ]
        if not lines:
            return None
        means, counts = _returns_and_counts(lines)
        mean = float(np.average(means, weights=counts))
        low, high = np.quantile(means, [0.1, 0.9])
        if len(lines) < 3:  # Too few to show how much they vary.
            low = min(low, mean - abs(mean) / 4)
        return RandomLevel(mean, min(low, mean), max(high, mean), counts.sum(), lines[-1]["frames"])

    @functools.cached_property
    def evaluations(self) -> Array:
        """[2, T]: steps and returns, since learning began."""
        return series([x for x in self.records if x.get("updates")], "step", "eval_return")

    @functools.cached_property
    def training(self) -> Array:
        """[2, T]: the same for segments of the episodes that the task behaviour collected."""
        start: float = self.random_level.frames if self.random_level else 0
        if self.settings["expl_behavior"] != "greedy":
            start = max(start, self.settings["expl_until"] or np.inf)
        lines = [line for line in self._episodes if line["frames"] > start and line["updates"]]
        means, counts = _returns_and_counts(lines)
        parts = np.array_split(np.arange(len(lines)), _SEGMENTS)
        points = [
            (lines[part[-1]]["step"], np.average(means[part], weights=counts[part]))
            for part in parts
            if part.size
        ]
        return np.reshape(points, (-1, 2)).T

    @property
    def had_a_chance(self) -> bool:
        """Whether it has learned for as long as its prefill took, or has made many updates."""
        start = next((line.get("frames", 0) for line in self.records if line.get("updates")), 0)
        return self.updates >= 1000 or (self.updates > 0 and self.frames >= 2 * start > 0)

    @property
    def _episodes(self) -> list[Mapping[str, Any]]:
        return [line for line in self.records if line.get("train_return") is not None]


def diagnose(history: History) -> list[Finding]:
    """The worst first."""
    findings = [_skipped_updates(history)]
    if history.had_a_chance and history.settings["behavior"] != "random":
        constant = _constant_return(history)
        findings += [constant] if constant else [_collapse(history), _against_random(history)]
        findings.append(_overfitting(history))
    return sorted(filter(None, findings), key=lambda finding: not finding.urgent)


def reward_never_seen(evidence: str, *, urgent: bool) -> Finding:
    advice = (
        "Check that the environment can pay another reward at all: step it by hand to its goal.",
        "If the reward is sparse, explore with --configs plan2explore and expl_until, start from "
        "demonstrations with --dataset and --online, or shape it with --reward.",
    )
    return Finding("no_reward", "No reward has been seen", evidence, advice, urgent)


def figure(value: float) -> str:
    """Four significant digits, without an exponent for the sizes that returns have."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def _against_random(history: History) -> Finding | None:
    level, evaluated, trained = history.random_level, history.evaluations, history.training
    recent, collected = (evaluated if evaluated.size else trained)[1, -2:], trained[1, -3:]
    if level is None or not recent.size:
        return None
    # Where the training episodes are the same policy's, they have to agree.
    second = collected.mean() if collected.size else -np.inf
    if recent[-1] > level.high or max(recent.mean(), second) > level.high:
        return None
    evidence = (
        f"Its latest return is {figure(recent[-1])}, and random actions scored "
        f"{figure(level.mean)} in the {level.episodes:,} episode(s) of the prefill."
    )
    advice: tuple[str, ...]
    if recent.max() < level.low and second < level.mean:
        advice = (
            "If its episodes have become shorter, ending one may pay: rewards are negative and "
            "stop at a failure. Penalise the failure, or pay for staying alive.",
            "Check that the environment reports a time limit as truncated, not terminated.",
            "If it cannot look far enough ahead to see the harm, raise discount.",
            "Otherwise lower the learning rates.",
        )
        lasted = len(recent) > 1  # One lucky episode of the prefill can beat a first evaluation.
        return Finding("below_random", "It scores below random", evidence, advice, lasted)
    advice = (
        "Deal with any other finding first. With none, it may only need more steps.",
        "Check that the observation holds what the reward depends on, with tfwm check.",
        "If one action changes little, raise action_repeat.",
    )
    return Finding("like_random", "It scores no better than random", evidence, advice)


def _collapse(history: History) -> Finding | None:
    level, evaluated = history.random_level, bool(history.evaluations.size)
    steps, scores = history.evaluations if evaluated else history.training
    reliable = evaluated and level and history.settings["eval_eps"] >= _RELIABLE_EPISODES
    width = 1 if reliable else 2
    if len(scores) < 2 * width:
        return None
    held = np.lib.stride_tricks.sliding_window_view(scores, width).min(-1)
    peak = held.max()
    if level:
        halfway, had_learned = (peak + level.mean) / 2, peak > 2 * level.high - level.mean
    else:
        gain = peak - scores[: held.argmax() + 1].min()
        halfway, had_learned = peak - max(gain, abs(peak)) / 2, True
    if not had_learned or scores[-width:].max() >= halfway:
        return None
    evidence = (
        f"The return was {figure(scores.max())} at step {steps[scores.argmax()]:,.0f}, and is "
        f"{figure(scores[-1])} at step {steps[-1]:,.0f}."
    )
    advice: tuple[str, ...] = (
        "Lower the learning rates, or raise batch_size.",
        "If replay_capacity is below the run's length, raise it, so that old failures are kept.",
    )
    if evaluated:
        advice = ("Use the best checkpoint, with --checkpoint best.", *advice)
    lasted = bool(scores[-2:].max() < halfway)
    return Finding("collapsed", "It collapsed after its best", evidence, advice, lasted)


def _constant_return(history: History) -> Finding | None:
    trained, evaluated = (
        series(history.records, "step", key)[1] for key in ("train_return", "eval_return")
    )
    returns = np.concatenate([trained, evaluated])
    episodes = sum(line.get("train_episodes", 0) for line in history.records)
    if episodes < 5 or not trained.size or not np.allclose(returns, returns[0], 1e-9, 0):
        return None
    evidence = f"All {episodes:,} episodes returned {figure(returns[0])}, whatever the actions."
    # An explorer is meant to go without.
    return reward_never_seen(evidence, urgent=history.settings["expl_behavior"] == "greedy")


def _skipped_updates(history: History) -> Finding | None:
    names = {name for line in history.records for name in line if name.endswith("/skipped")}
    may_scale = history.settings["precision"] in ("auto", "mixed_float16")
    counts = {}
    for name in sorted(names):
        skipped = series(history.records, "step", name)[1]
        # The loss scale also skips one update each time that it has grown too far.
        usual = min(skipped[0], _LOSS_SCALE_SKIPS) + history.updates // 1000 if may_scale else 0
        if skipped[-1] > usual:
            counts[name.removesuffix("/skipped")] = int(skipped[-1])
    if not counts:
        return None
    listed = ", ".join(f"{count:,} of the {name}" for name, count in counts.items())
    evidence = f"Of {history.updates:,} updates, some were not finite: {listed}."
    advice = (
        "Look for huge observations or rewards, with tfwm check.",
        "Try --precision float32, or lower learning rates.",
    )
    many = max(counts.values()) > history.updates / 100
    return Finding("skipped", "Updates were skipped", evidence, advice, many)


def _overfitting(history: History) -> Finding | None:
    steps, errors = series(history.records, "step", "held_out_error")
    trained = series(history.records, "step", "train_error")[1]
    if len(errors) < 3 or not trained.size or min(errors.min(), trained[-1]) <= 0:
        return None
    if errors[-2:].min() < 1.25 * errors.min() or errors[-1] < 1.5 * trained[-1]:
        return None
    evidence = (
        f"The held-out error rose from {figure(errors.min())} at step "
        f"{steps[errors.argmin()]:,.0f} to {figure(errors[-1])}, and the training error is "
        f"{figure(trained[-1])}."
    )
    advice = (
        "Score it in the task if you can: a policy can improve while this error rises.",
        "Otherwise use fewer updates, a smaller network or more episodes.",
    )
    return Finding("overfit", "It over-fits the dataset", evidence, advice)


def _returns_and_counts(lines: Sequence[Mapping[str, Any]]) -> tuple[Array, Array]:
    counts = np.array([line.get("train_episodes", 1) for line in lines], int)
    return np.array([line["train_return"] for line in lines], float), counts


class Alerts:
    """Says the worst findings during training, once each, and none that `run`'s log shows."""

    def __init__(self, config: Config, run: Path | None) -> None:
        self._settings, self._run = to_settings(config), run
        self._records: list[dict[str, Any]] = []
        for record in read_metrics(run) if run else ():
            self.add(record)
        self._said = {finding.name for finding in self._urgent()}

    def add(self, record: Mapping[str, Any]) -> None:
        kept = (key for key in record if key in _COUNTERS or key.endswith(_ENDINGS))
        self._records.append({key: record[key] for key in kept})

    def check(self) -> None:
        for finding in self._urgent():
            if finding.name in self._said:
                continue
            self._said.add(finding.name)
            advice = finding.advice[0]
            if self._run:
                advice += f" For more, run: {shlex.join(['tfwm', 'report', str(self._run)])}"
            with tqdm.external_write_mode():
                log.warning("%s. %s %s", finding.title, finding.evidence, advice)

    def _urgent(self) -> list[Finding]:
        return [x for x in diagnose(History(self._records, self._settings)) if x.urgent]
