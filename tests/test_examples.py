"""Every example runs as printed, at the `debug` size."""

import math

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def last_number(output):
    return float(output.split()[-1])


@pytest.mark.parametrize("name", ["own_environment", "new_behavior", "explore_then_solve"])
def test_an_example_ends_with_a_score(name, tmp_path):
    assert math.isfinite(last_number(python(EXAMPLES / f"{name}.py", "debug", cwd=tmp_path)))


def test_the_deployment_loop_scores_what_eval_scores(tmp_path):
    (tmp_path / "whole.yaml").write_text("time_limit: 0\nprecision: float32")
    python(EXAMPLES / "keras_fit.py", "debug", "whole.yaml", cwd=tmp_path)
    deployed = python(EXAMPLES / "deployment_loop.py", "pendulum_export", cwd=tmp_path)
    words = ["eval", "pendulum_agent", "--task", "gym_Pendulum-v1"]
    evaluated = python("-m", "tfwm", *words, cwd=tmp_path).split("mean return")[1].split()[0]
    assert last_number(deployed) == pytest.approx(float(evaluated), abs=0.05)
