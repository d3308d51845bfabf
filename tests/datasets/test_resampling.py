"""Logs as they come: at any rate, in several files, with true bounds and chosen episodes."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

import tfwm
from tfwm.cli.data import parse_columns
from tfwm.config.loading import load_config
from tfwm.core.spaces import bounds
from tfwm.datasets.dataset import fingerprint, merge
from tfwm.storage.provenance import Provenance, recorded_data

COLUMNS = {"observation": "y", "action": "u", "time": "t"}
START = pd.Timestamp("2025-03-01 08:00:00")


def load(source, **arguments):
    return tfwm.load_dataset(source, **COLUMNS | arguments)


def episodes(data):
    """Each episode's rows as they stand in a log: the readings, then the inputs."""
    column = data._table.column
    rows = np.hstack([column("obs"), np.roll(column("action"), -1, 0)])
    return [x[:-1].tolist() for x in np.split(rows, np.flatnonzero(column("is_first"))[1:])]


def frame(t, **columns):
    return pd.DataFrame({"t": t, **columns})


def test_readings_are_sampled_and_inputs_averaged_over_the_following_step():
    log = frame(range(7), y=[0, 1, 4, 9, 16, 25, 36], u=[0, 3, 6, 1, 1, 4, 5], d=range(10, 17))
    data = load(log.assign(r=[1, 2, 3, 4, 5, 6, 7]), disturbance="d", reward="r", period=3)
    assert episodes(data) == [[[0, 3, 11], [9, 2, 14], [36, 5, 16]]]
    assert data._table.column("reward").tolist() == [0, 6, 15, 7]


def test_uneven_rows_count_for_as_long_as_they_last():
    log = frame([0, 1, 6, 8], y=[0, 10, 20, 50], u=[8, 4, 0, 1])
    assert episodes(load(log, period=4)) == [[[0, 5], [16, 2], [50, 1]]]


@pytest.mark.parametrize("period", [0.1, 60])
def test_a_logs_own_period_changes_nothing(period):
    rng, kept = np.random.default_rng(0), np.delete(np.arange(200), [50, 120, 121])
    stamps = START + pd.to_timedelta(kept * round(1000 * period), "ms")
    log = frame(stamps, y=rng.normal(size=197), u=rng.normal(size=197))
    plain, resampled = episodes(load(log)), episodes(load(log[::-1], period=period))
    assert list(map(len, resampled)) == [50, 69, 78]
    np.testing.assert_allclose(np.concatenate(resampled), np.concatenate(plain), atol=1e-6)


def test_a_short_gap_is_bridged_and_an_outage_is_not(caplog):
    t = np.delete(np.arange(100), [10, *range(42, 58)])
    found = episodes(load(frame(t, y=t, u=1), period=datetime.timedelta(seconds=10)))
    assert [[y for y, _ in rows] for rows in found] == [[0, 10, 20, 30, 40], [60, 70, 80, 90]]
    assert "1 gap(s)" in caplog.text


def test_a_clock_that_restarts_or_strays_begins_an_episode():
    t = [*range(20), *range(20), 1e12]
    found = episodes(load(frame(t, y=range(41), u=1), period=10))
    assert [[y for y, _ in rows] for rows in found] == [[0, 10], [20, 30], [40]]


def plant():
    """A fast sensor, a valve that is logged when it moves, and a slow weather station."""
    sensor = frame(range(0, 125, 5), y=range(100, 125))
    valve = frame([-7, 10, 15, 70], u=[0, 40, 80, 20])
    return sensor, valve, frame([0, 60, 120], d=[1, 2, 3])


JOINED = [[[100, 140 / 3, 1], [106, 80, 1], [112, 40, 2], [118, 20, 2], [124, 20, 3]]]


@pytest.mark.parametrize("form", ["folder", "files", "frames", "indexed", "one table"])
def test_columns_of_different_rates_are_joined_by_time(tmp_path, form):
    parts = [x.assign(t=START + pd.to_timedelta(x.t, "s")) for x in plant()]
    parts = [parts[0][10:], *parts[1:], parts[0][:10]]
    files = [tmp_path / f"{i}.csv" for i in range(4)]
    for part, file in zip(parts, files, strict=True):
        part.to_csv(file, index=False)
    source = {"folder": tmp_path, "files": files, "frames": parts}.get(form)
    if form == "one table":
        pd.concat(parts).sort_values("t").to_csv(source := tmp_path / "all.csv", index=False)
    time = None if form == "indexed" else "t"
    data = load(source or [x.set_index("t") for x in parts], disturbance="d", period=30, time=time)
    np.testing.assert_allclose(episodes(data), JOINED, rtol=1e-6)
    if data._file:
        stored = Provenance(files=json.loads(json.dumps([data._file])))
        assert fingerprint(*recorded_data(stored, load_config([], {}))) == fingerprint(data)


def test_an_outage_of_one_file_ends_the_episode():
    t = np.delete(np.arange(0, 300, 10), [10, 11, 12])
    found = episodes(load([frame(range(300), y=range(300)), frame(t, u=t)], period=10))
    assert found == [[[x, x] for x in range(*ends, 10)] for ends in [(0, 100), (130, 300)]]


def test_a_file_without_labels_is_joined_to_every_machine():
    rooms = frame([0, 0, 1, 1], room=list("abab"), y=[1, 2, 3, 4], u=[5, 6, 7, 8])
    weather = pd.DataFrame({"when": [0, 1], "d": [9, 10]})
    data = load([rooms, weather], time=["t", "when"], episode="room", disturbance="d", period=1)
    assert episodes(data) == [[[1, 5, 9], [3, 7, 10]], [[2, 6, 9], [4, 8, 10]]]


@pytest.mark.parametrize(
    ("times", "period", "expected"),
    [
        (range(0, 50, 5), None, (5, "t")),
        (range(0, 50, 5), 10, (10, "t")),
        (pd.date_range(START, periods=10, freq="5s"), None, (5, "seconds")),
        (pd.date_range(START, periods=10, freq="5s"), 15, (0.25, "minutes")),
        (range(2025030108, 2025030118), None, (1, "hours")),
    ],
)
def test_a_log_knows_how_long_a_step_lasts(times, period, expected):
    data = load(frame(times, y=range(10), u=1), period=period)
    assert merge([data, data])._table.period.readable() == expected


def test_logs_of_different_rates_are_not_pooled():
    with pytest.raises(tfwm.UsageError, match="steps of 1, and another of 2"):
        merge([load(frame([0, step, 2 * step], y=range(3), u=1)) for step in (2, 1)])


def test_whole_files_of_different_rates_stay_apart():
    fast, slow = frame(range(5), y=range(5), u=1), frame([0, 2], y=[7, 8], u=2)
    assert episodes(load([fast, slow], period=2)) == [[[0, 1], [2, 1], [4, 1]], [[7, 2], [8, 2]]]


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (None, {"period": "15min"}, "period is '15min'. Give the seconds"),
        (None, {"period": 0}, "period is 0"),
        (None, {"period": 1e-9}, "too short .* steps of 5"),
        (None, {"period": 1e300}, "Give a shorter period"),
        (None, {"time": None}, "Name that column as time"),
        (None, {"period": None}, "DataFrame 0 has no column 'u'.* give a period"),
        (None, {"disturbance": "sun"}, "no column 'sun' with values"),
        (lambda y, u: [y, u.assign(t=u.t + 1e9)], {}, "spans 0 to 120, DataFrame 1 spans 2001-"),
        (lambda y, u: [y, u, y], {}, "'y' is recorded twice .* DataFrame 0 .* DataFrame 2"),
        (lambda y, u: [y, u[["u"]]], {}, "DataFrame 1 has no column 't'"),
        (lambda y, u: [y.sample(frac=1, random_state=0), u], {}, "Sort the log by time"),
    ],
)
def test_what_cannot_be_joined_is_refused(change, arguments, message):
    parts = change(*plant()[:2]) if change else plant()[:2]
    with pytest.raises(tfwm.UsageError, match=message):
        load(parts, **{"period": 30} | arguments)


def test_a_datetime_index_is_the_time(tmp_path):
    log = frame(START + pd.to_timedelta([0, 1, 2, 9, 10], "min"), y=range(5), u=range(5, 10))
    log.to_csv(tmp_path / "log.csv", index=False)
    expected = [[[0, 5], [1, 6], [2, 7]], [[3, 8], [4, 9]]]
    assert episodes(load(tmp_path / "log.csv")) == expected
    indexed = log.set_index("t").rename_axis(None)
    for source in (indexed, indexed.tz_localize("CET"), indexed.to_period("min")):
        assert episodes(tfwm.load_dataset(source, observation=0, action=1)) == expected


RUNS = frame(range(6), run=list("AABBCC"), y=range(6), u=[1, 2, 900, 901, 3, 4])


def test_episodes_are_chosen_by_label_or_number_and_the_rest_sets_no_bounds():
    by_label = load(RUNS.assign(y=[0, 1, "Bad", "", 4, 5]), episode="run", episodes=["a", "C"])
    by_float = load(RUNS.assign(run=[7.0, 7, 8, 8, 9, 9]), episode="run", episodes=[7, 9])
    by_number = load(RUNS.assign(t=[0, 1, 5, 6, 10, 11]), episodes=[0, -1])
    for data in (by_label, by_float, by_number):
        assert episodes(data) == [[[0, 1], [1, 2]], [[4, 3], [5, 4]]]
        assert data.spaces.action[0].high == (4,)


def test_episodes_of_other_formats_are_chosen_by_number(tmp_path):
    rows = np.arange(5.0)[:, None]
    np.savez(tmp_path / "a.npz", states=rows, actions=rows + 5, traj_lengths=[2, 3])
    assert episodes(tfwm.load_dataset(tmp_path / "a.npz", episodes=[1])) == [
        [[2, 7], [3, 8], [4, 9]]
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": ["D"], "episode": "run"}, "'d', which is not a label .* are a, b, c"),
        ({"episodes": ["A"]}, "numbered from 0 to 0.* name its column as episode"),
        ({"episodes": []}, "episodes to keep"),
        ({"episodes": range(10**12)}, "episodes to keep"),
        ({"action_bounds": {"y": [0, 1]}}, "'y', which is not one of the actions"),
        ({"action_bounds": {"u": [1, 0]}}, "the lower first"),
        ({"action_bounds": {"u": [0, np.inf]}}, "two finite numbers"),
        ({"action_bounds": {"u": 100}}, r"Give \[low, high\]"),
        ({"action_bounds": {"u": [0, 1]}}, "from 1 to 901.* the column's own units"),
    ],
)
def test_wrong_choices_and_bounds_are_refused(arguments, message):
    with pytest.raises(tfwm.UsageError, match=message):
        load(RUNS, **arguments)


def test_true_bounds_replace_the_logs_extremes(caplog):
    log = frame(range(4), y=0, u=[90, 150, 40, 60], v=[1, 3, 5, 7])
    some = load(log, action=["u", "v"], action_bounds={"U": [0, 100]}, period=2)
    assert episodes(some) == [[[0, 95, 2], [0, 50, 6]]]
    assert "1 of the values of 'u'" in caplog.text
    assert np.array(bounds(some.spaces.action)).tolist() == [[0, 2], [100, 6]]
    assert some.spaces.bounds_from_data
    every = load(log, action=["u", "v"], action_bounds=[0, 200])
    assert np.array(bounds(every.spaces.action)).tolist() == [[0, 0], [200, 200]]
    assert not every.spaces.bounds_from_data


def test_flags_give_the_same_arguments():
    words = ["--dataset_args.action", "FIC.OP", "--dataset_args.action_bounds", "{FIC.OP: [0, 9]}"]
    words += ["--dataset_args.period", "1", "--dataset_args.episodes", "A", "C"]
    data = load(RUNS.rename(columns={"u": "FIC.OP"}), episode="run", **parse_columns(words))
    assert (data.steps, data.spaces.action[0].high) == (4, (9,))
