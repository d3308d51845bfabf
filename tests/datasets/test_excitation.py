"""The verdict on logs of simulated plants, whose controllers and experiments are known."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tfwm
from tfwm.cli.data import info
from tfwm.config.loading import load_config
from tfwm.datasets import excitation
from tfwm.datasets.excitation import unshown_effects
from tfwm.train.sources import open_sources

SHARED = Path(__file__).parents[3] / "shared"
ROWS = 3000
COLUMNS = {"observation": "T (K)", "action": "Power (%)"}


def steps(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, rows).repeat(rng.integers(40, 120, rows))[:rows]


def heater(moves=0.0, *, manual=None, relay=0, limit=100, noise=0.03, dither=0, delay=0, every=1):
    """Two lags under a load that is not logged. `moves` is the set point of its PI controller."""
    rng, rows = np.random.default_rng(0), ROWS * every
    targets, loads = np.broadcast_to(moves, ROWS).repeat(every), 5 * steps(1, rows)
    temperature = wall = integral = power = 0.0
    gain, readings, powers = 0.5 if delay else 2, [], [0.0] * delay
    for t in range(rows):
        readings.append(temperature + noise * rng.normal())
        error = targets[t] - readings[-1]
        integral = np.clip(integral + gain * error / 20, -limit, limit)
        if relay:
            power = relay * np.sign(error) if abs(error) > 0.5 else power
        else:
            power = np.clip(gain * error + integral + dither * rng.normal(), -limit, limit)
        powers.append(power if manual is None else manual[t])
        wall += (powers[-1 - delay] + loads[t] - wall) / 3
        temperature += (wall - temperature) / 20
    return (pd.DataFrame({"T (K)": readings, "Power (%)": powers[delay:]}) + 50)[::every]


def verdict(log, **columns):
    return unshown_effects(tfwm.load_dataset(log, **COLUMNS | columns))


def glitches(log):
    return log.assign(**{"T (K)": log["T (K)"].mask(log.index % 1000 == 500, 0)})


@pytest.mark.parametrize(
    ("plant", "logger"),
    [
        ({}, None),
        ({"noise": 0.5}, None),
        ({"limit": 3.5}, None),
        ({"delay": 15}, None),
        ({"every": 4}, None),
        ({"dither": 0.02}, None),
        ({}, lambda log: log.round(1)),
        ({}, lambda log: (2 * log).round() / 2),
        ({}, lambda log: log + np.random.default_rng(1).normal(0, 0.1, log.shape)),
        ({}, glitches),
    ],
)
def test_a_pi_loop_shows_its_plant_only_if_the_set_point_moves(plant, logger):
    steady, moved = ((logger or pd.DataFrame)(heater(x, **plant)) for x in (0, 4 * steps(2)))
    assert "It moves only together with 'T (K)'" in verdict(steady)["Power (%)"]
    assert verdict(moved) == {}


@pytest.mark.parametrize(
    "plant",
    [
        {"relay": 10},
        {"dither": 3},
        {"moves": np.convolve(4 * steps(2), np.hanning(40) / 20, "same"), "noise": 0.2},
        {"manual": 10 * steps(2)},
        {"manual": 10 * steps(2), "delay": 30},
        {"manual": 10 * np.sign(steps(2)), "noise": 2},
        {"manual": 5 * np.sin(np.outer(range(ROWS), [0.02, 0.07, 0.2])).sum(1), "noise": 0},
    ],
)
def test_experiments_pass(plant):
    assert verdict(heater(**plant)) == {}


@pytest.mark.parametrize(
    ("manual", "cause"),
    [
        (np.zeros(ROWS), "never changes"),
        (np.linspace(0, 10, ROWS), "follows its own past"),
        (10 * np.sin(np.arange(ROWS) / 30), "follows its own past"),
        (0.01 * steps(2), "No reading responds"),
    ],
)
def test_poor_experiments_are_named_with_their_cause(manual, cause):
    assert cause in verdict(heater(manual=manual))["Power (%)"]


@pytest.mark.parametrize("rows", [2, 20, 32])
def test_a_few_rows_show_nothing(rows):
    assert "too short" in verdict(heater(dither=3)[:rows])["Power (%)"]


def test_only_inputs_that_move_together_are_named():
    a, b, c = 10 * steps(2), 10 * steps(3), 10 * steps(4)
    inputs = {"action": ["a", "b", "c"]}
    assert verdict(heater(manual=a + b + c).assign(a=a, b=b, c=c), **inputs) == {}
    tied = heater(manual=a + 0.7 * a + c).assign(a=a, b=np.round(0.7 * a), c=c)
    found = verdict(tied, **inputs)
    assert list(found) == ["a", "b"]
    assert "together with 'b'. Record" in found["a"]
    assert list(verdict(tied, action=["a", "c"], disturbance="b")) == ["a"]


def test_a_set_point_among_the_readings_is_named():
    log = heater(4 * steps(2)).assign(Target=4 * steps(2))
    assert "'Target'" in verdict(log, observation=["T (K)", "Target"])["Power (%)"]


def test_any_part_of_a_long_log_may_show_the_effect(monkeypatch):
    monkeypatch.setattr(excitation, "PART_VALUES", 2 * ROWS)
    assert list(verdict([heater()] * 3)) == ["Power (%)"]
    assert verdict([heater(), heater(), heater(4 * steps(2))]) == {}


def test_images_are_not_judged():
    data = tfwm.Dataset.from_arrays(np.zeros((50, 16, 16, 3), np.uint8), np.zeros((50, 1)))
    assert unshown_effects(data) is None


@pytest.mark.parametrize("moves", [0, 4])
def test_data_info_and_training_give_the_verdict(tmp_path, capsys, caplog, moves):
    heater(moves * steps(2)).to_csv(path := tmp_path / "log.csv", index=False)
    named = [] if moves else ["Power (%)"]
    info(str(path), True, COLUMNS)
    found = json.loads(capsys.readouterr().out)["verdict"]
    assert (found["shows_effects"], list(found["unshown_effects"])) == (bool(moves), named)
    info(str(path), False, COLUMNS)
    start = "The actions vary enough" if moves else "The log cannot show the effect of 'Power (%)'"
    assert f"verdict      {start}" in capsys.readouterr().out
    for presets, expected in ((["ibc"], []), ([], named)):
        config = load_config(presets, {"dataset_args": COLUMNS})
        with open_sources(config, data=[path]) as sources:
            sources.prepare_training(config)
        assert list(sources.verdict) == expected
        assert ("or its set point, up and down" in caplog.text) == bool(expected)


@pytest.mark.skipif(not SHARED.exists(), reason="The reference plants are absent.")
def test_reference_plants(tmp_path):
    reactor, building = (runpy.run_path(f"{SHARED}/plants/{x}.py") for x in ("reactor", "building"))
    path, inputs = tmp_path / "log.csv", reactor["INPUTS"]
    for steady in (True, False):
        reactor["write_log"](path, 3000, steady)
        found = verdict(path, observation=reactor["READINGS"], action=inputs, time="Timestamp")
        assert list(found) == (inputs if steady else [])
    building["write_log"](path)
    assert verdict(path, **building["COLUMNS"]) == {}
    tanks, tclab = SHARED / "data/cascaded_tanks/dataBenchmark.csv", SHARED / "data/tclab/data.csv"
    assert verdict(tanks, observation="yEst", action="uEst") == {}
    assert verdict(tclab, observation=[3, 4], action=[1, 2], header=True) == {}
