"""`updates: auto`, and the forecasts that it judges by."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfwm
from tests.helpers import RESIDUAL, named_weights, tiny_agent, toy_dataset
from tests.toy_envs import Toy
from tfwm.agents import forecast
from tfwm.contracts import HeldOutForecast
from tfwm.models.residual.calibration import shortfall
from tfwm.train import stopping


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    for name, value in ("AVERAGE_EVERY", 2), ("CHECK_EVERY", 2), ("_PATIENCE", 6):
        monkeypatch.setattr(stopping, name, value)
    monkeypatch.setattr("tfwm.train.loop.AVERAGE_EVERY", 2)
    monkeypatch.setattr(stopping, "_BEHAVIOR_UPDATES", 4)


@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        ([1.0, 0.5, 0.9, np.nan, 0.8], 1),
        ([1.0, 0.5, 0.9, 0.52, 0.8], 3),  # A tie with the best.
        ([1.0, 1.02, 1.01, 1.03], 0),  # A tie too, but no better than at first.
    ],
)
def test_the_weights_that_are_kept(errors, kept, monkeypatch):
    data, seen, name = toy_dataset(rewards=False), [], "model/residual/0/kernel"
    agent = tiny_agent(data, updates="auto")

    def error(_):
        seen.append(named_weights(agent)[name])
        return errors[len(seen) - 1]

    monkeypatch.setattr(forecast.Forecaster, "error", error)
    monkeypatch.setattr(forecast.Forecaster, "calibrate", lambda _: None)
    assert agent.fit(data, verbose=0).history["updates"][-1] == 2 * len(errors)
    assert [np.array_equal(x, named_weights(agent)[name]) for x in seen].index(True) == kept


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"), [("vector", {}), ("vector", RESIDUAL), ("image", {})]
)
def test_every_model_stops_beside_a_task_too(kind, settings, monkeypatch, tmp_path):
    monkeypatch.setattr(stopping, "_LEAST_GAIN", 0.9)
    env = Toy("image") if kind == "image" else Toy()
    tiny_agent(env).fit(env, steps=200, logdir=tmp_path, verbose=0)
    agent, data = tiny_agent(env, updates="auto", **settings), tfwm.load_dataset(tmp_path)
    history = agent.fit(data, validation_data=env, verbose=0).history
    assert history["updates"][-1] == 2 + 6 + 4
    assert 0 < history["held_out_forecast_error"][-1] < np.inf


@pytest.mark.parametrize("bias", [0.0, 30.0])
def test_a_correction_is_dropped_only_if_it_does_harm(bias):
    rng = np.random.default_rng(0)
    actions = np.float32(rng.uniform(-1, 1, (600, 1)))
    data = tfwm.Dataset.from_arrays(np.roll(actions, 1) + rng.normal(0, 0.1, (600, 1)), actions)
    agent = tiny_agent(data, world_model={"lr": 0})
    agent.fit(data, updates=30, verbose=0)
    predictor = agent._assembly.learner.model.dynamics.predictor
    predictor.linear.mean[-1].assign(-30 * predictor.linear.residual_std[0] * (not bias))
    predictor.output.bias.assign([30.0])  # It either makes up for that shift, or is one itself.
    forecast.Forecaster(agent._assembly, [data]).calibrate()
    assert predictor.output.bias.numpy() == 30 - bias


def test_the_score_is_the_crps_of_a_normal():
    futures = tf.constant(np.random.default_rng(0).normal(0, 2, (1, 20_000, 1, 1)), "float32")
    error, variance, crps = np.ravel(forecast._score(futures, tf.fill([1, 1, 1], 3.0)))
    z, normal = 1.5, stats.norm()
    exact = 2 * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)
    np.testing.assert_allclose([error, variance, crps], [3, 4, exact], rtol=0.03)


def test_a_wrong_spread_is_corrected_and_a_right_one_of_any_shape_is_left():
    rng, count = np.random.default_rng(0), 20_000
    jumps = 5 * (rng.random(count) < 0.04)
    errors = np.c_[rng.normal(0, [3, 1, 0.2], (count, 3)), np.ones(count), jumps][:, None]
    counts = np.ones([count, 1], bool)
    found = HeldOutForecast(np.abs(errors), np.ones_like(errors), None, counts, None, None, None)
    wider, *same, narrower = shortfall(found, slice(1))[[0, 1, 3, 4, 2]]
    assert 2.5 < wider < 3 and same == [1, 1, 1] and 0.2 < narrower < 0.3
