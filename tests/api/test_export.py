import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import tfwm
from tests.helpers import python, quick_first, random_replay, tiny_agent
from tests.toy_envs import Toy

CHUNKS = {"offline": {"history": 2, "chunk": 4, "execute": 3}}
CASES = {
    "actor": ([], Toy(), {}),
    "pixels": (["plan2explore"], Toy("image", "discrete"), {}),
    "tdmpc2": (["tdmpc2"], Toy(), {"jit": "auto", "tdmpc2.critics": 5}),
    "diffusion": (["diffusion_bc"], Toy(), CHUNKS),
    "model_loss": (["model_loss"], Toy(), {"jit": "auto"}),
    "random": ([], Toy(), {"behavior": "random"}),
    "rssm_planner": (["mppi"], Toy(), {}),
    "dreamer_v1": (["dreamer_v1"], Toy(), {}),
    "dreamer_v3": (["dreamer_v3"], Toy("image"), {}),
    "prior": (["tdmpc2"], Toy("image"), {"behavior": "actor_critic"}),
    "idql": (["idql"], Toy(), {}),
    "ibc": (["ibc"], Toy(), {"ibc.optimizer": "derivative_free"}),
    "langevin": (["ibc"], Toy(), {"ibc.optimizer": "langevin"}),
    "autoregressive": (["ibc"], Toy(), {"ibc.optimizer": "autoregressive"}),
}
QUICK = list(CASES)[:2]


def build(name, **settings):
    """An agent whose weights are shaken, since heads that start at zero would hide mistakes."""
    presets, env, own = CASES[name]
    agent, rng = tiny_agent(env, *presets, **own, **settings), np.random.default_rng(0)
    for variable in agent._assembly.scope.variables.values():
        if variable.trainable:
            variable.assign_add(rng.normal(0, 0.2, variable.shape).astype(np.float32))
    return agent, env


def record(agent, env):
    """Twenty steps of three rows that reset at different times, and what `predict` did."""
    observations = random_replay(env).sample(3, 20, np.random.default_rng(0))["obs"].swapaxes(0, 1)
    steps = {"obs": observations, "is_first": np.arange(20)[:, None] % [11, 7, 20] == 0}
    for rows in (1, 3):
        state, actions = None, []
        for observation, is_first in zip(observations, steps["is_first"], strict=True):
            action, state = agent.predict(observation[:rows], state, is_first[:rows])
            actions.append(action)
        steps[f"action{rows}"] = np.array(actions)
    assert len(np.unique(steps["action3"])) > 1
    return steps


@pytest.mark.parametrize("names", [QUICK, pytest.param(list(CASES)[2:], marks=pytest.mark.slow)])
def test_tensorflow_alone_reproduces_predict(names, tmp_path):
    for name in names:
        agent, env = build(name)
        agent.export(tmp_path / name / "model")
        np.savez(tmp_path / name / "steps.npz", **record(agent, env))
    errors = json.loads(python(Path(__file__).with_name("serve_exports.py"), *tmp_path.iterdir()))
    assert len(errors) == 2 * len(names)
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", quick_first(1, [n for n in CASES if n != "rssm_planner"]))
def test_litert_reproduces_predict_with_built_in_operators(name, tmp_path):
    agent, env = build(name)
    agent.export(tmp_path / "policy.tflite", "litert")
    steps = record(agent, env)
    run = Interpreter(str(tmp_path / "policy.tflite")).get_signature_runner("serving_default")
    size = json.loads((tmp_path / "policy.tflite.json").read_text())["state_size"]
    outputs = {"state": np.zeros([1, size], np.float32)}
    for t in range(20):
        outputs = run(
            obs=steps["obs"][t, :1], is_first=steps["is_first"][t, :1], state=outputs["state"]
        )
        np.testing.assert_allclose(outputs["action"], steps["action1"][t], atol=2e-3)


def test_an_export_is_float32_small_and_takes_the_executed_action(tmp_path):
    env = Toy(action="mixed")
    agent = tiny_agent(env, "plan2explore", precision="mixed_bfloat16")
    agent.export(tmp_path / "model")
    agent.export(tmp_path / "model")  # It may replace an earlier export.
    model = tf.saved_model.load(tmp_path / "model")
    assert b"BFLOAT16" not in str(model.signatures["serving_default"].graph.as_graph_def()).encode()
    kept = {"/".join(weight.name.split("/")[:2]) for weight in model.weights}
    assert kept == {"inputs/0", "model/encoder", "model/rssm", "task/actor"}

    agent.compile(precision="float32")
    observation = np.zeros((1, 3), np.float32)
    state = agent.predict(observation)[1]
    executed = {"gear": np.int32([2]), "push": np.float32([[1, -1]])}
    expected, after = agent.predict(observation, state, previous_action=executed)
    inputs = {f"previous_action_{name}": value for name, value in executed.items()}
    outputs = model.signatures["with_previous_action"](
        obs=observation, state=state, is_first=np.array([False]), **inputs
    )
    np.testing.assert_allclose(outputs["state"], after, atol=1e-5)
    assert (
        outputs["action_gear"].dtype == tf.int32
        and outputs["action_gear"][0] == expected["gear"][0]
    )


def test_an_export_that_fails_its_check_or_would_overwrite_writes_nothing(tmp_path, monkeypatch):
    agent, _ = build("actor")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(tfwm.UsageError, match="not a tfwm export"):
        agent.export(tmp_path)

    load = tf.saved_model.load

    def corrupted(path):
        model = load(path)
        for weight in model.weights:
            weight.assign(2 * weight)
        return model

    monkeypatch.setattr(tf.saved_model, "load", corrupted)
    with pytest.raises(tfwm.RunError, match="does not reproduce"):
        agent.export(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_litert_refuses_what_it_cannot_run_with_the_reason(tmp_path):
    with pytest.raises(tfwm.UsageError, match="LiteRT lacks: Erf, Erfinv"):
        build("rssm_planner")[0].export(tmp_path / "policy.tflite", "litert")
    assert not list(tmp_path.iterdir())
