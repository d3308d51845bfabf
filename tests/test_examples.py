"""Every example runs as printed, at the `debug` size."""

import math
import runpy

import gymnasium
import pytest

import tfwm
from tests.helpers import ROOT, python, tiny_agent

EXAMPLES = ROOT / "examples"


def last_number(output):
    return float(output.split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["own_environment", "new_behavior", "explore_then_solve", "optuna_search"]
)
def test_an_example_ends_with_a_score(name, tmp_path):
    assert math.isfinite(last_number(python(EXAMPLES / f"{name}.py", "debug", cwd=tmp_path)))


@pytest.mark.slow
def test_aims_are_given_to_a_saved_agent(tmp_path):
    tiny_agent("gym_Pendulum-v1").save(tmp_path)
    assert python(EXAMPLES / "aims.py", tmp_path).count("reached") == 2


@pytest.mark.slow
def test_the_deployment_loop_scores_what_predict_scores(tmp_path, monkeypatch):
    (tmp_path / "whole.yaml").write_text("time_limit: 0\nprecision: float32")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["keras_fit.py", "debug", "whole.yaml"])
    runpy.run_path(str(EXAMPLES / "keras_fit.py"), run_name="__main__")
    deployed = python(EXAMPLES / "deployment_loop.py", "pendulum_export", cwd=tmp_path)
    agent, env = tfwm.load(tmp_path / "pendulum_agent"), gymnasium.make("Pendulum-v1")
    total = 0.0
    for seed in range(10):
        (observation, _), state, done = env.reset(seed=seed), None, False
        while not done:
            action, state = agent.predict(observation, state)
            observation, reward, _, done, _ = env.step(action)
            total += reward
    assert last_number(deployed) == pytest.approx(total / 10, abs=0.05)
