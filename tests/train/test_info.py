"""What an environment reports in `info` reaches the logs and the evaluation."""

import functools
import json

import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from benchmarks.crafter_score import score, success_rates
from tests.helpers import TOYS, cli, metrics_of, train_words
from tests.toy_envs import Clock, Reporting
from tests.train.probe import PROBE, probe_agent

CLOCK = {"length": 2, "spread": 4}
make = functools.partial(Reporting, **CLOCK)
# Seeds 0 to 4 last 2, 3, 4, 5 and 2 steps, and the even ones succeed.
EXPECTED = {"is_success": 0.6, "log_time": 3.2}


@pytest.fixture(scope="module")
def agent():
    return probe_agent(make)


def test_only_marked_numbers_are_kept(agent):
    assert agent.evaluate(make, 5)["info"] == EXPECTED
    assert "info" not in agent.evaluate(Clock(**CLOCK), 1)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_member_of_a_vector_environment_reports_its_own_episode(agent, mode):
    env = AsyncVectorEnv([make] * 3, autoreset_mode=mode)
    try:
        assert agent.evaluate(env, 5)["info"] == EXPECTED
    finally:
        env.close()


@pytest.mark.parametrize("wrapper", [VectorWrapper, DictInfoToList])
def test_wrapped_vector_environments_report_too(agent, wrapper):
    env = wrapper(SyncVectorEnv([make] * 3, autoreset_mode=AutoresetMode.DISABLED))
    assert agent.evaluate(env, 5)["info"] == EXPECTED


def test_a_run_with_workers_logs_and_prints_it(tmp_path, capsys):
    flags = ("--envs", 2, "--task_args", json.dumps(CLOCK), *PROBE)
    assert cli(*train_words(tmp_path / "run", *flags, task=f"{TOYS}:Reporting")) == 0
    lines = metrics_of(tmp_path / "run")
    assert all(x["train_info/log_time"] == pytest.approx(x["train_length"]) for x in lines)
    assert lines[-1]["eval_info/log_time"] == lines[-1]["eval_return"]
    finished = sum(x["train_episodes"] * x["train_length"] for x in lines)
    assert 0 <= lines[-1]["frames"] - round(finished) < 10

    capsys.readouterr()
    assert cli("eval", tmp_path / "run", "--episodes", 5) == 0
    assert "  is_success: 0.6\n  log_time: 3.2\n" in capsys.readouterr().out
    assert cli("eval", tmp_path / "run", "--episodes", 5, "--json") == 0
    assert json.loads(capsys.readouterr().out)["info"] == EXPECTED


def test_crafters_score_weighs_every_episode_alike():
    lines = [
        {"train_episodes": 3, "train_info/log_wood": 1.0, "train_info/log_iron": 0.0},
        {"step": 400},
        {"train_episodes": 1, "train_info/log_wood": 0.2, "train_info/log_iron": 0.0},
    ]
    assert success_rates(lines) == {"wood": 80, "iron": 0}
    assert score(success_rates(lines)) == pytest.approx(8)  # The root of 81 * 1, less 1.
