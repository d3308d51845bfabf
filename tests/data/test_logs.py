"""Logs as CSV and Parquet. In every one here, row i has the readings i + 0.5 and -i."""

import datetime
import json
import re

import numpy as np
import pandas as pd
import pytest

from tests.helpers import cli
from tfwm import UsageError, load_dataset
from tfwm.core.spaces import Spaces
from tfwm.data.readers.logs import tables

COLUMNS = {"observation": ["Temp (°C)", "flow"], "action": "valve"}
HEADER = "t,valve,flow,Temp (°C),note"
CLEAN = "\n".join([HEADER, *(f"{i},{10 * i},{-i},{i}.5,ok" for i in range(6))]) + "\n"


def load(tmp_path, text=CLEAN, name="log.csv", **columns):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return load_dataset(tmp_path / name, **COLUMNS | columns)


def timed(times, labels=None):
    labels = labels or ["a"] * len(times)
    rows = (f'"{t}",{10 * i},{-i},{i}.5,{labels[i]}' for i, t in enumerate(times))
    return "\n".join([HEADER, *rows])


def episodes(dataset):
    """The rows of the file that each episode has."""
    rows = dataset._table.columns
    real = ~rows["is_padding"]
    parts = np.split(-rows["obs"][real, 1], np.flatnonzero(rows["is_first"][real])[1:])
    return [part.astype(int).tolist() for part in parts]


def test_columns_become_vectors_in_the_order_given(tmp_path):
    dataset = load(tmp_path, reward="t")
    rows = dataset._table.columns
    assert (dataset.format, dataset.episodes, dataset.steps) == ("csv", 1, 6)
    assert rows["obs"][:3].tolist() == [[0.5, 0], [1.5, -1], [2.5, -2]]
    assert rows["action"][:, 0].tolist() == [0, 0, 10, 20, 30, 40, 50]
    assert rows["reward"].tolist() == [0, 0, 1, 2, 3, 4, 5]
    spaces = Spaces.from_json(json.loads(json.dumps(dataset.spaces.to_json())))
    assert spaces.observation[0].elements == ("Temp (°C)", "flow")
    assert (spaces.action[0].kind, spaces.action[0].high) == ("vector", (50,))
    assert not load(tmp_path).has_rewards


def test_a_dict_of_columns_gives_a_dict_of_vectors(tmp_path):
    dataset = load(tmp_path, observation={"heat": "Temp (°C)", "rest": ["flow", "t"]})
    assert list(map(str, dataset.spaces.observation)) == ["heat vector [1]", "rest vector [2]"]


SPELLINGS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d)\.5", r'"\1,5"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "title": 'sep=,\nBoiler 2, "valve" test\n\n,,,,\n' + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("ok\n", "ok\n\n  \n,,,,\n"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "closing separators": CLEAN.replace("ok", "ok,"),
    "header as a comment": "# " + CLEAN,
    "capitals": CLEAN.upper(),
    "line breaks in cells": CLEAN.replace("Temp (°C)", '"Temp\n(°C)"').replace("ok", '"o\nk"'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, monkeypatch, spelling):
    expected = load(tmp_path, time="t")._table.columns
    monkeypatch.setattr(tables, "CHUNK_CELLS", 20)
    np.testing.assert_equal(load(tmp_path, SPELLINGS[spelling], time="t")._table.columns, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace(",-2,", ",,"), "row 6, column 'flow': the value is missing"),
        (CLEAN.replace("3.5", "#DIV/0!"), r"row 5, column 'Temp \(°C\)': '#DIV/0!' is not a"),
        (CLEAN.replace("30", "inf"), "row 5, column 'valve': 'inf' is not a finite number"),
        (CLEAN + "6,60", "row 8, column 'Temp .*missing"),
        (CLEAN.replace("note\n", "note\ns,%,l/s,°C,\n"), "row 2, .*rows of units"),
        (CLEAN + "Total,150,-15,18,\n", "row 8: 'Total' sums up"),
        (CLEAN.replace(".", ","), "row 2 has more cells .* decimal commas"),
        (CLEAN.replace("3.5", "3,5,1,2"), "line 5, saw 8"),
        (CLEAN.replace("30", '"1,030"'), "'1,030' could mark decimals or thousands"),
        (CLEAN.replace(".5", "").replace("30", '"1,030"'), "could mark decimals or thousands"),
        (CLEAN.replace("flow", "flw"), "no column 'flow'. Its columns are 't', 'valve', 'flw'"),
        (CLEAN.replace("note", "flow"), "2 columns 'flow'"),
        (HEADER, "0 row"),
        ("", "it is empty"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(16),
)
def test_what_cannot_be_read_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"action": None}, "say which columns .* Its columns are 't', 'valve'"),
        ({"action": ["flow"]}, "as an observation and as an action"),
        ({"observation": ["flow", "flow"]}, "twice"),
        ({"observation": [["flow"]]}, "Give a column's name"),
        ({"episode": "t"}, "Every row .* is an episode of its own"),
        ({"time": "note"}, "row 2, column 'note': 'ok' is not a time"),
    ],
)
def test_columns_that_make_no_sense_are_refused(tmp_path, columns, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, **columns)


def test_case_tells_columns_apart_where_it_has_to(tmp_path):
    dataset = load(tmp_path, CLEAN.replace("Temp (°C)", "T"), observation=["T", "t"])
    assert dataset._table.columns["obs"][1].tolist() == [1.5, 1]


@pytest.mark.parametrize(
    "format",
    [
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S,000", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S"),
        *("%d/%m/%Y %H:%M", "%m/%d/%y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M", "%H:%M:%S"),
    ],
)
def test_dates_show_the_gap_and_midnight_is_none(tmp_path, caplog, format):
    start = datetime.datetime(2024, 2, 1, 23, 58)
    times = [(start + datetime.timedelta(minutes=m)).strftime(format) for m in (0, 1, 2, 3, 9, 10)]
    assert episodes(load(tmp_path, timed(times), time="t")) == [[0, 1, 2, 3], [4, 5]]
    assert "1 gap(s) among its steps of 60, first at row 6" in caplog.text


@pytest.mark.parametrize(
    ("times", "labels", "expected"),
    [
        ([0, 1.2, 1.9, 3.1, 4, 5], None, [[0, 1, 2, 3, 4, 5]]),
        ([0, 1, 2, 4, 5, 6], None, [[0, 1, 2], [3, 4, 5]]),
        ([0, 1, 2, 3, 0, 1], None, [[0, 1, 2, 3], [4, 5]]),
        ([9, 8, 7, 3, 2, 1], None, [[5, 4, 3], [2, 1, 0]]),
        ([0, 0, 1, 1, 2, 2], "ababab", [[0, 2, 4], [1, 3, 5]]),
        (None, "aAbbaa", [[0, 1], [2, 3], [4, 5]]),
    ],
)
def test_episodes_follow_the_labels_and_the_time(tmp_path, times, labels, expected):
    columns = {"time": times and "t", "episode": labels and "note"}
    assert episodes(load(tmp_path, timed(times or range(6), labels), **columns)) == expected


def test_a_date_and_a_time_may_be_two_columns(tmp_path):
    text = timed(["2024-03-01"] * 3 + ["2024-03-02"] * 3, [f"10:00:0{i}" for i in range(6)])
    assert episodes(load(tmp_path, text, time=["t", "note"])) == [[0, 1, 2], [3, 4, 5]]


def test_times_without_a_steady_rate_are_pointed_out(tmp_path, caplog):
    assert load(tmp_path, timed([0, 1, 1, 2, 3, 4]), time="t").episodes == 1
    assert "under half its usual 1 at 1 row(s), first at row 4" in caplog.text
    with pytest.raises(UsageError, match="Sort the log by time"):
        load(tmp_path, timed(np.random.default_rng(0).permutation(50)), time="t")


def test_parquet_reads_like_csv_and_may_hold_lists_switches_and_dates(tmp_path):
    expected = load(tmp_path)._table.columns
    frame, path = pd.read_csv(tmp_path / "log.csv"), tmp_path / "log.parquet"
    frame.index = pd.to_datetime([0, 1, 2, 7, 8, 9], unit="s", utc=True).rename("when")
    frame["both"] = frame[COLUMNS["observation"]].to_numpy().tolist()
    frame.assign(pump=frame["t"] > 2).to_parquet(path)
    np.testing.assert_equal(load_dataset(path, **COLUMNS)._table.columns, expected)
    dataset = load_dataset(path, observation="both", action="pump", time="when")
    assert (dataset.format, episodes(dataset)) == ("parquet", [[0, 1, 2], [3, 4, 5]])
    assert dataset.spaces.observation[0].elements == ("both[0]", "both[1]")
    assert dataset._table.columns["action"][-1] == 1
    frame.assign(flow=[0, 1, None, 3, 4, 5]).to_parquet(path)
    with pytest.raises(UsageError, match="row 3, column 'flow': the value is missing"):
        load_dataset(path, **COLUMNS)


def test_each_log_in_a_folder_has_its_own_episodes(tmp_path):
    load(tmp_path, name="monday.csv")
    load(tmp_path, SPELLINGS["tabs"], name="tuesday.tsv")
    assert episodes(load_dataset(tmp_path, **COLUMNS)) == [[0, 1, 2, 3, 4, 5]] * 2


def test_info_takes_the_columns_as_flags_or_from_a_file(tmp_path, capsys):
    load(tmp_path, name="log.txt")
    (tmp_path / "plant.yaml").write_text(json.dumps({"dataset_args": COLUMNS}))
    for words in (
        ["--dataset_args.observation", "Temp (°C)", "flow", "--dataset_args.action", "valve"],
        ["--dataset_args.observation", "[Temp (°C), flow]", "--dataset_args.action=valve"],
        ["--dataset_args", "{observation: [Temp (°C), flow], action: [valve]}"],
        ["--configs", tmp_path / "plant.yaml"],
    ):
        assert cli("data", "info", tmp_path / "log.txt", *words, "--json") == 0
        summary = json.loads(capsys.readouterr().out)
        assert summary["observation"]["obs"]["columns"] == COLUMNS["observation"]
        assert (summary["steps"], summary["mean_return"]) == (6, None)
    assert cli("data", "info", tmp_path / "log.txt", "--observation", "flow") == 2
    assert "Did you mean '--dataset_args.observation'" in capsys.readouterr().err
