"""A second agent with the same settings traces nothing, and computes the same."""

import re

import numpy as np
import pytest

from tests.helpers import (
    ROOT,
    python,
    random_replay,
    same_weights,
    tiny_agent,
    train_on,
)
from tests.toy_envs import Toy
from tfwm.agents import graph_cache
from tfwm.agents.assembly import Assembly
from tfwm.agents.policy import Policy
from tfwm.nn import optimizer


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The names of what has been traced, with a cache that starts empty."""
    seen, get = [], graph_cache.GraphCache.get

    def noting(self, label, trace, *rest):
        return get(self, label, lambda: seen.append(label) or trace(), *rest)

    monkeypatch.setattr(graph_cache, "graph_folder", lambda: tmp_path)
    monkeypatch.setattr(graph_cache.GraphCache, "get", noting)
    return seen


@pytest.mark.slow
def test_stored_graphs_learn_and_act_as_traced_ones(traces):
    view, jit = "image", "auto"  # Compiled in parts, so that functions call each other.
    replay, observation = random_replay(Toy(view), 30), Toy(view).reset(seed=0)[0]

    def outcome(*, cached):
        agent = tiny_agent(Toy(view), "tdmpc2", jit=jit, behavior="actor_critic")
        agent._assembly._cache = agent._assembly._cache if cached else None
        return train_on(agent, replay, 2), agent.predict(observation)[0], agent.get_weights()

    first = tiny_agent(Toy(view), "tdmpc2", jit=jit, behavior="actor_critic")._assembly
    first.trace_update(first.sample([[replay]], np.random.default_rng(0)))
    first.policy("evaluate").compiled.get_concrete_function()
    assert len(traces) == 2
    stored, plain = outcome(cached=True), outcome(cached=False)
    assert len(traces) == 2
    np.testing.assert_equal(stored[:2], plain[:2])
    assert same_weights(stored[2], plain[2])


def act(**settings):
    agent = tiny_agent(Toy, "tdmpc2", jit=True, behavior="actor_critic", **settings)
    return agent.predict(np.ones(3, np.float32))[0]


def test_an_entry_serves_other_budgets_but_no_other_settings_or_code(traces, tmp_path, monkeypatch):
    first = act()
    np.testing.assert_array_equal(act(steps=7, eval_every=3), first)
    assert len(traces) == 1
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    np.testing.assert_array_equal(act(), first)
    assert len(traces) == 2
    assert (act(observation={"normalize": "symlog"}) != first).any() and len(traces) == 3
    monkeypatch.setattr(Policy, "step", lambda self, columns, state, *_: (state[:, :2], state))
    assert not act().any()


def test_a_patched_constant_or_method_changes_its_modules_digest(monkeypatch):
    before = graph_cache._loaded_code()
    monkeypatch.setattr(optimizer, "_SCALE_GROWS_EVERY", 1)
    monkeypatch.setattr(Assembly, "trace", lambda self, batches: None)
    changed = {
        name for name, digest in graph_cache._loaded_code().items() if digest != before[name]
    }
    assert changed == {"tfwm.nn.optimizer", "tfwm.agents.assembly"}


def test_no_algorithm_reads_a_key_that_entries_ignore():
    pattern = re.compile(rf"config\.({'|'.join(graph_cache.OUTSIDE_GRAPHS)})\b")
    files = [x for name in graph_cache._TRACED for x in (ROOT / "tfwm" / name).rglob("*.py")]
    reads = {(x.stem, key) for x in files for key in pattern.findall(x.read_text())}
    assert {read for read in reads if read[0] != "relevance"} <= {
        ("hardware", "strategy"),
        ("sampler", "dataset_share"),
        ("transfer", "init_from"),
        ("context", "eval_eps"),
        ("flow", "steps"),  # Its own section's.
    }


@pytest.mark.slow
def test_a_second_python_process_traces_and_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = "import os, tensorflow; from tests.agents.test_graph_cache import act; {}"
    script += "; assert 'TF_XLA_FLAGS' not in os.environ"
    first = python("-c", script.format("print(act())"), cwd=ROOT)
    files = sorted(tmp_path.glob("tfwm/*/*"))
    assert sorted(path.suffix for path in files) == [".npz", ".pb"]
    # Whatever else a process has traced, which shifts TensorFlow's numbering.
    other = "tensorflow.function(lambda: 1).get_concrete_function(); print(act())"
    written = [path.stat().st_ino for path in files]
    assert python("-c", script.format(other), cwd=ROOT) == first
    assert [path.stat().st_ino for path in sorted(tmp_path.glob("tfwm/*/*"))] == written
