"""Tiny agents, data and command lines for the tests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfwm
from tfwm.cli.main import main
from tfwm.config.loading import _is_method, load_config, preset_names
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
from tfwm.replay.buffer import Replay
from tfwm.train.collector import Collector

ROOT = Path(__file__).parents[1]
TOYS = ROOT / "tests" / "toy_envs.py"
TOY = f"{TOYS}:Toy"
METHOD_PRESETS = list(filter(_is_method, preset_names()))
RESIDUAL = {"world_model.dynamics": "residual"}
RSSM = {"world_model.dynamics": "rssm"}  # For tests of its insides, whatever the default is.


def quick_first(count, cases):
    """Parameters of which only the first `count` run under `make test`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    marks = [(), pytest.mark.slow]
    return [pytest.param(*row, marks=marks[index >= count]) for index, row in enumerate(rows)]


def tiny_agent(source, *presets, **settings):
    size = 64 if {"dreamer_v1", "dreamer_v2"} & set(presets) else 16
    defaults = {"precision": "float32", "observation.image_size": size, "eval_eps": 0}
    return tfwm.Agent(source, [*presets, "debug"], **{**defaults, **settings})


def whole_recipe(env):
    """Settings that undo what `debug` switches off in the default recipe, at a tiny size."""
    with open_group(env, EnvOptions()) as group:
        recipe = load_config(pixels=group.spaces.has_images)
    return {
        "actor_critic.lead": min(recipe.actor_critic.lead, 2),
        "rssm.classes": min(recipe.rssm.classes, 4),
    }


def random_replay(env, rows=200, seed=0):
    with open_group(env, EnvOptions()) as group:
        replay = Replay(group.spaces, rows, 1)
        collector = Collector(group, np.random.default_rng(seed))
        for _ in range(rows):
            replay.add(collector.step(None).rows)
    return replay


def train_on(agent, replay, updates):
    """Updates on a fixed replay. Returns the last metrics."""
    assembly, rng = agent._assembly, np.random.default_rng(0)
    for _ in range(updates):
        metrics = assembly.update(assembly.sample([[replay]], rng))
    return metrics


def toy_dataset(steps=200, rewards=True):
    """Fits `Toy()`."""
    rng = np.random.default_rng(0)
    return tfwm.Dataset.from_arrays(
        rng.uniform(-1, 1, (steps, 3)).astype(np.float32),
        rng.uniform(-1, 1, (steps, 2)).astype(np.float32),
        rng.uniform(0, 1, steps) if rewards else None,
        timeouts=np.arange(1, steps + 1) % 20 == 0,
    )


def named_weights(agent):
    return agent._assembly.get_weights()


def same_weights(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def train_words(logdir, *words, task=TOY):
    common = ["--configs", "debug", "--precision", "float32", "--task", task, "--logdir", logdir]
    return [str(word) for word in ("train", *common, *words)]


def cli(*words):
    """Runs a command in this process, and returns its exit status."""
    return main([str(word) for word in words])


def python(*words, **options):
    """Runs Python in a new process, and returns what it printed."""
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
