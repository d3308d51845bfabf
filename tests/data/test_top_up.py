import numpy as np
import pytest

from tfwm.core.config.loading import load_config
from tfwm.data.dataset import Dataset
from tfwm.data.top_up import top_up
from tfwm.run.sources import open_sources

NOISE = 0.02


def lag(reading, power):
    return 0.9 * reading + 0.05 * power


def swinging(reading, power):
    return np.sin(3 * reading) + 0.01 * power


def log_of(plant, rows=400, **columns):
    rng = np.random.default_rng(0)
    powers, readings = np.repeat(rng.choice([0.0, 40.0, 100.0], rows // 25), 25), [1.0]
    for power in powers[:-1]:
        readings.append(plant(readings[-1], power) + rng.normal(0, NOISE))
    return Dataset.from_arrays(
        np.float32(readings)[:, None], np.float32(powers)[:, None], **columns
    )


def test_simulated_episodes_obey_the_plant_under_new_actions():
    log = log_of(lag)
    table = top_up(log, 3000, seed=0)._table
    readings, powers = (table.column(key)[:, 0] for key in ("obs", "action"))
    assert 2900 < len(table) <= 3000 and not table.has_rewards
    np.testing.assert_array_equal(readings[: len(log)], log._table.column("obs")[:, 0])

    moves = len(log) + np.flatnonzero(~table.column("is_first")[len(log) :])
    errors = readings[moves] - lag(readings[moves - 1], powers[moves])
    assert np.std(errors) == pytest.approx(NOISE, rel=0.25) and abs(np.mean(errors)) < NOISE / 4
    assert set(powers[moves]) == {0, 40, 100}
    assert 0.01 < np.mean(powers[moves][1:] != powers[moves][:-1]) < 0.1


def test_the_seed_decides_the_episodes():
    first, again, other = (top_up(log_of(lag), 900, s)._table.column("obs") for s in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("log", "rows"),
    [
        (log_of(swinging), 3000),
        (log_of(lag), 400),
        (log_of(lag), 0),
        (log_of(lag, rows=25), 3000),
        (log_of(lag, terminals=np.arange(400) % 100 == 99), 3000),
    ],
    ids=["not linear", "long enough", "off", "too short to judge", "terminates"],
)
def test_other_logs_are_left_alone(log, rows):
    assert top_up(log, rows, seed=0) is log


@pytest.mark.parametrize(("rewards", "grows"), [(None, True), (np.arange(400.0), False)])
def test_only_the_training_part_of_a_log_without_rewards_grows(rewards, grows):
    config = load_config([], {})
    with open_sources(config, data=[log_of(lag, rewards=rewards)]) as sources:
        held_out = len(sources.held_out[0])
        sources.prepare_training(config)
        assert (len(sources.datasets[0]) > 4000) == grows and len(sources.held_out[0]) == held_out
