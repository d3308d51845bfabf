"""Agents that each release trained answer as they did, and their runs resume.

`tests/stored/record.py` made the samples, and says how a new release adds its own.
"""

import functools
import shutil

import numpy as np
import pytest

import tfwm
from tests.helpers import cli, metrics_of
from tests.stored import record
from tests.stored.record import QUERIES, SAMPLES, STEPS, STORED, UPDATES

RELEASES = sorted(folder.name for folder in STORED.glob("[0-9]*"))
RUNS = [(release, name) for release in RELEASES for name in record.samples_of(release)]
ANSWERS = [(*run, query) for run in RUNS for query in record.queries_of(*run)]
WEIGHT_FILES = [(release, name) for release, name in RUNS if name in record.WITH_WEIGHT_FILE]


def cases(rows, *quick):
    """All but the rows whose id is in `quick` are slow."""
    ids = {"-".join(row): row for row in rows}
    assert ids.keys() >= set(quick)
    return [pytest.param(*ids[x], marks=() if x in quick else pytest.mark.slow) for x in ids]


@pytest.fixture(scope="module")
def shared_agent():
    """Opens each run once, for the tests that leave it as it is."""
    return functools.cache(lambda release, name: record.load(STORED / release / name))


def assert_answers_as_recorded(agent, release, name, query):
    stored = dict(np.load(STORED / release / f"{name}.npz"))
    answers = record.flatten(query, QUERIES[query](agent, STORED / release / name, stored))
    assert answers.keys() == {key for key in stored if key.split("/")[0] == query}
    for key, answer in answers.items():
        expected = stored[key]
        assert (answer.shape, answer.dtype) == (expected.shape, expected.dtype), key
        if answer.dtype == np.uint8:  # Another CPU may round a few pixels the other way.
            np.testing.assert_allclose(np.int16(answer), expected, atol=1, err_msg=key)
            assert np.mean(answer != expected) < 0.01, key
        elif query in ("plan", "aim") or name == "tdmpc2":
            # Rounding can change which plan is drawn, and that row then goes its own way.
            rows = np.isclose(answer, expected, atol=5e-3).reshape(len(answer), -1).all(1)
            assert np.sum(~rows) <= 2, (key, answer - expected)
        else:
            np.testing.assert_allclose(answer, expected, rtol=1e-4, atol=1e-3, err_msg=key)


@pytest.mark.parametrize(
    ("release", "name", "query"),
    cases(
        ANSWERS,
        *("0.1.0-continuous-predict", "0.1.0-continuous-imagine", "0.1.0-continuous-plan"),
        *("0.1.0-frame_stack-predict", "0.2.0-discrete-predict", "0.2.0-discrete-imagine"),
        *("0.2.0-arrays-predict", "0.2.0-arrays-imagine", "0.2.0-options-imagine"),
        *("0.2.0-masks_and_costs-predict", "0.2.0-log-aim", "0.2.0-idql-predict"),
    ),
)
def test_an_agent_answers_as_it_did(release, name, query, shared_agent):
    opens_its_own = query in ("plan", "aim")
    agent = None if opens_its_own else shared_agent(release, name)
    assert_answers_as_recorded(agent, release, name, query)


@pytest.mark.parametrize(
    ("release", "name"), cases(RUNS, "0.1.0-continuous", "0.2.0-discrete", "0.2.0-idql")
)
def test_an_agent_keeps_its_optimizers_moments(release, name, shared_agent):
    stored = np.load(max((STORED / release / name).glob("checkpoints/step-*")))
    # A task without masks never used its mask head.
    keys = [key for key in stored if "mask" not in key or name in ("masks_and_costs", "encoder")]
    moments = [stored[x] for x in keys if x.endswith(("optimizer/mean", "optimizer/square"))]
    assert any(moment.any() for moment in moments)
    held = np.concatenate([x.ravel() for x in shared_agent(release, name).get_weights()])
    assert np.isin(np.concatenate(moments), held).all()


@pytest.mark.parametrize(("release", "name"), cases(WEIGHT_FILES, "0.2.0-discrete"))
def test_a_weight_file_brings_its_agent_back(release, name):
    agent = tfwm.load(STORED / release / name)
    weights = agent.get_weights()
    agent.set_weights([np.zeros_like(weight) for weight in weights])
    agent.load_weights(STORED / release / f"{name}.weights.h5")
    np.testing.assert_equal(agent.get_weights(), weights)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_run_is_saved_again_and_keeps_its_best_checkpoint(release, tmp_path):
    tfwm.load(STORED / release / "continuous", checkpoint="best").save(tmp_path / "saved")
    for query in ("predict", "imagine"):
        assert_answers_as_recorded(tfwm.load(tmp_path / "saved"), release, "continuous", query)


@pytest.mark.parametrize(("release", "name"), cases(RUNS, "0.1.0-idql"))
def test_a_run_resumes(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / release))
    run, sample = tmp_path / release / name, SAMPLES[name]
    before, is_offline = metrics_of(run), "dataset" in sample.settings
    if is_offline:
        assert cli("train", "--logdir", name, "--updates", UPDATES + 3) == 0
    elif isinstance(sample.task, str):
        assert cli("train", "--logdir", name, "--steps", STEPS + 12) == 0
    else:
        shutil.copy(STORED / "encoder.py", tmp_path)
        code = {"network": {"encoder": record.ENCODER}} if name == "encoder" else {}
        tfwm.load(run, **code).fit(sample.task(), steps=12, logdir=name, verbose=0)

    *kept, last = metrics_of(run)
    agent = record.load(run)
    # Without its replay, a run would collect a new prefill and make no update.
    updates = before[-1]["updates"] + (3 if is_offline else 12 // int(agent.config.train_every))
    assert kept == before
    assert last["updates"] == int(agent.optimizer.iterations) == updates
    if not is_offline:
        assert last["frames"] == tfwm.load_dataset(run).steps == STEPS + 12
    losses = [value for key, value in last.items() if key.endswith("loss")]
    assert losses
    assert np.isfinite(np.float64(losses)).all()
    assert all(np.isfinite(weight).all() for weight in agent.get_weights())
