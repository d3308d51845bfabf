"""Logs. Unless a test says otherwise, row i has the readings i + 0.5 and -i."""

import datetime
import json
import logging
import re

import numpy as np
import pandas as pd
import pytest

from tests.helpers import cli
from tfwm import UsageError, load_dataset
from tfwm.core.spaces import Spaces
from tfwm.datasets.readers.logs import text as text_files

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
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "many symbols": CLEAN.replace("ok", "€±°"),
    "columns between spaces": CLEAN.replace("Temp (°C)", '"Temp (°C)"').replace(",", "   "),
    "quotes after spaces": CLEAN.replace(",ok", ', "o, k"'),
    "inches": CLEAN.replace("ok", '5" pipe'),
    "comments": CLEAN.replace("ok\n", "ok\n# checked\n"),
    "signs": CLEAN.replace("-", "\N{MINUS SIGN}").replace(",10,", ",+10,"),
    "no last line break": CLEAN.strip(),
    "a name like a magic number": CLEAN.replace("t,valve", "CWS,t,valve").replace("\n", "\n7,")[
        :-2
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, monkeypatch, spelling):
    expected = load(tmp_path, time="t")._table.columns
    monkeypatch.setattr(text_files, "HEADER_LINES", 7)
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 20)
    np.testing.assert_equal(load(tmp_path, SPELLINGS[spelling], time="t")._table.columns, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN.replace(",-2,", ",,"), "row 6, column 'flow': the value is missing"),
        (CLEAN.replace("3.5", "#DIV/0!"), r"row 5, column 'Temp \(°C\)': '#DIV/0!' is not a"),
        (CLEAN.replace("30", "inf"), "row 5, column 'valve': 'inf' is not a finite number"),
        (CLEAN + "6,60", "row 8 has fewer cells"),
        (CLEAN.replace("30,", ""), r"row 5 has fewer cells \(4\) than the table has columns \(5"),
        (CLEAN.replace(",ok", "").replace("30", "1,030"), "row 2 has fewer cells"),
        (CLEAN.replace("ok", "ok,").replace("30,-3,3.5,ok,", "1,030,-3,3.5,ok"), "row 5 has more"),
        (re.sub(",(ok|note)", "", CLEAN)[:-3], "row 7, .*'5' looks cut off"),
        (CLEAN.replace("ok", '"'), "row 2: a quotation mark"),
        (CLEAN.replace("3.5,ok", '3.5,"ok'), "row 5: a quotation mark"),
        (CLEAN.replace("3.5", "off"), "row 5, .*'off' is not a finite number"),
        (CLEAN.replace("3.5", "-9999"), "row 5, .*'-9999' looks like the code .*missing="),
        (CLEAN.replace("3.5", "9.9e37"), "row 5, .*looks like the code"),
        (CLEAN + "Total,150,-15,18,\nMax,50,0,5.5,\n", "row 8: 'Total' sums up"),
        (CLEAN + "Summe,150,-15,18,\n", "row 8: 'Summe' sums up"),
        (CLEAN + ",150,-15,18,\n", "row 8: a row without its first cell sums up"),
        (CLEAN + "15,150,-15,18,Total\n", "row 8: 'Total' sums up"),
        (CLEAN.replace("\n3,", "\nSubtotal,30,-3,4.5,\n3,"), "row 5: 'Subtotal' sums up"),
        ("0,0,0,0.5,1\n1,0,0,0.5,1\n" + CLEAN, "row 1: there is data above the header"),
        (CLEAN.partition("\n")[2], "no header, so give its columns by number, 0 to 4"),
        (CLEAN.replace("note\n", "note\ns,%,l/s,°C,\n"), "row 2, .*rows of units"),
        (CLEAN + "Total,150,-15,18,\n", "row 8: 'Total' sums up"),
        (CLEAN.replace(".", ","), "row 2 has more cells .* decimal commas"),
        (CLEAN.replace("3.5", "3,5,1,2"), r"row 5 has more cells \(8\)"),
        (CLEAN.replace("30", '"1,030"'), "'1,030' could mark decimals or thousands"),
        (CLEAN.replace(".5", "").replace("30", '"1,030"'), "could mark decimals or thousands"),
        (CLEAN.replace("flow", "flw"), "no column 'flow'. Its columns are 't', 'valve', 'flw'"),
        (CLEAN.replace("note", "flow"), "2 columns 'flow'"),
        (HEADER, "0 row"),
        ("", "it is empty"),
        ("\n\n", "has no table"),
        (CLEAN.replace("ok", "、").encode("shift_jis"), "Name its encoding"),
    ],
    ids=lambda value: "",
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
        ({"seperator": ";"}, "Did you mean 'separator'"),
        ({"separator": ";;"}, "Give one character"),
        ({"header": 0}, "header is 0. Give true or false"),
        ({"skip_rows": 10**12}, "Give the number of lines"),
        ({"encoding": "runes"}, "encoding is 'runes'"),
        ({"time": "t", "time_format": "%Q"}, "time_format is '%Q'"),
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
        *("%d-%b-%Y %H:%M:%S", "%d-%b-%y %H:%M", "%y/%m/%d %H:%M", "%H:%M", "%I:%M:%S %p"),
        *("%Y%m%d%H%M%S", "%a %b %d %H:%M:%S %Y", "%H:%M %d.%m.%Y", "%Y-%m-%d %I:%M %p"),
        "%Y-%m-%d %H:%M:%S CEST",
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
        ([0, 5, 10, 11, 16, 21], None, [[0, 1, 2], [3, 4, 5]]),
        ([0, 1, 3, 3, 4, 5], None, [[0, 1, 2, 3, 4, 5]]),
        ([f"{t} sec" for t in (0, 1, 2, 4, 5, 6)], None, [[0, 1, 2], [3, 4, 5]]),
        (["59:58.5", "59:59.5", "00:00.5", "00:05.5", "00:06.5"], None, [[0, 1, 2], [3, 4]]),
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


def test_options_are_flags_too_and_are_remembered(tmp_path, capsys):
    (path := tmp_path / "log.txt").write_text("Run 7\n0\t1\n1,006\t5\n-9999\t6\n999\t7\n")
    given = {"observation": "0", "action": "1", "separator": r"\t", "decimal": "."}
    given |= {"header": "true", "skip_rows": "1", "missing": "-9999"}
    words = [word for key, value in given.items() for word in (f"--dataset_args.{key}", value)]
    assert cli("data", "info", path, *words, "--json") == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    stored = json.loads(json.dumps(load_dataset(path, **given)._file[1]))
    assert readings(load_dataset(path, **stored)) == [1006, 999]


def readings(dataset):
    rows = dataset._table.columns
    return rows["obs"][~rows["is_padding"], 0].astype(float).round(4).tolist()


def column(tmp_path, cells, separator=";", **options):
    text = "y;u\n" + "".join(f"{cell};{i % 2}\n" for i, cell in enumerate(cells))
    text = text.replace(";", separator)
    return load(tmp_path, text, observation="y", action="u", **options)


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
def test_a_mark_that_could_separate_thousands_needs_the_decimal_mark(
    tmp_path, mark, other, separator
):
    cells = ["999", f"1{mark}006"]
    with pytest.raises(UsageError, match=r"row 3, column 'y'.* thousands.*decimal='\.'"):
        column(tmp_path, cells, separator)
    assert readings(column(tmp_path, cells, separator, decimal=other)) == [999, 1006]
    assert readings(column(tmp_path, cells, separator, decimal=mark)) == [999, 1.006]
    assert readings(column(tmp_path, [*cells, f"0{mark}5"], separator)) == [999, 1.006, 0.5]
    assert readings(column(tmp_path, [f"1{mark}006", f"2{mark}000"])) == [1.006, 2]
    grouped = [f"1{other}006", f"1{other}006{mark}5", "2 000"]
    assert readings(column(tmp_path, grouped, separator)) == [1006, 1006.5, 2000]
    with pytest.raises(UsageError, match="is not a finite number"):
        column(tmp_path, ["1", f"0{mark}5"], separator, decimal=other)


def test_words_are_switches_only_among_switches(tmp_path):
    assert readings(column(tmp_path, ["On", "off", "TRUE", "no", "1"])) == [1, 0, 1, 0, 1]


def test_the_user_says_what_marks_a_lost_reading(tmp_path, caplog):
    cells = [1, 2, -9999, 4, "", "NaN", 7]
    dataset = column(tmp_path, cells, missing=[-9999, "", "NaN"])
    assert (readings(dataset), dataset.episodes) == ([1, 2, 4, 7], 3)
    assert "Leaving out 3 row(s)" in caplog.text
    assert readings(column(tmp_path, cells[:4], missing=[])) == cells[:4]
    assert readings(column(tmp_path, [990, 999, 1010])) == [990, 999, 1010]
    assert readings(column(tmp_path, [0, 65535, 0, 65535])) == [0, 65535, 0, 65535]


def test_a_row_of_data_is_never_the_header(tmp_path):
    columns = {"observation": 2, "action": np.int64(1)}
    rows = "1,1,500\n2,1,502\n3,0,504\n"
    for text in (rows, "Rig A\n\nn,u,y\n" + rows, "n,1,2\n" + rows, rows.replace(",", " \t")):
        assert readings(load(tmp_path, text, **columns)) == [500, 502, 504]
    text = "0,1,2\n" + rows
    with pytest.raises(UsageError, match=r"row 1 could be a header or data. Give header=True"):
        load(tmp_path, text, **columns)
    assert readings(load(tmp_path, text, header=True, **columns)) == [500, 502, 504]
    assert readings(load(tmp_path, text, header=False, **columns)) == [2, 500, 502, 504]


def test_a_log_without_names_lists_its_columns(tmp_path):
    for text, listed in [
        ("Rig 1\n" + CLEAN, "Its columns are 't', 'valve'"),
        ("1 2\n3 4", "0 to 1"),
    ]:
        with pytest.raises(UsageError, match=listed):
            load(tmp_path, text, "log.dat", observation=None, action=None)


def test_unusual_encodings_and_times_can_be_named(tmp_path):
    text = timed([f"{m:02}h{s:02}" for m, s in [(1, 58), (1, 59), (2, 0), (2, 5), (2, 6)]])
    options = {"time": "t", "time_format": "%Hh%M", "encoding": "utf-16-be"}
    assert episodes(load(tmp_path, text.encode("utf-16-be"), **options)) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("period", [0.1, 0.94, 1.02, 1.06, 1.4, 1.5, 2.5])
def test_rounded_stamps_are_not_gaps(tmp_path, caplog, period):
    caplog.set_level(logging.INFO, "tfwm")
    times = (period * np.arange(900)).astype(int)
    assert load(tmp_path, timed(times), time="t").episodes == 1
    stated = float(re.search(r"rows are (\S+) apart", caplog.text)[1])
    assert stated == pytest.approx(period, rel=0.02)
    cut = episodes(load(tmp_path, timed(np.delete(times, range(400, 430))), time="t"))
    assert [part[0] for part in cut] == [0, 400]


@pytest.mark.parametrize(("period", "jitter"), [(1, 0.1), (1.06, 0.02), (1.06, 0.1)])
def test_nor_are_rounded_stamps_with_jitter(tmp_path, period, jitter):
    times = period * np.arange(1, 2000) + np.random.default_rng(0).normal(0, jitter, 1999)
    assert load(tmp_path, timed(times.astype(int)), time="t").episodes <= 5


def test_lost_rows_are_not_taken_for_rounding(tmp_path):
    lost = np.sort(np.random.default_rng(0).choice(np.arange(1, 899, 2), 40, replace=False))
    assert load(tmp_path, timed(np.delete(np.arange(900), lost)), time="t").episodes == 41
    every_50th = np.delete(np.arange(0, 4000, 10), range(50, 400, 50))
    assert load(tmp_path, timed(every_50th), time="t").episodes == 8
    rounded = np.delete((1.06 * np.arange(900)).astype(int), 408)
    assert 408 in [part[0] for part in episodes(load(tmp_path, timed(rounded), time="t"))]


def test_machines_that_take_turns_are_not_one_fast_machine(tmp_path):
    text = "t,y,u,id\n" + "".join(f"{i // 2},{i + 100 * (i % 2)},{i},{i % 2}\n" for i in range(20))
    columns = {"observation": "y", "action": "u", "time": "t"}
    with pytest.raises(UsageError, match=r"2 rows for each time.* as episode"):
        load(tmp_path, text, **columns)
    assert load(tmp_path, text, episode="id", **columns).episodes == 2


def test_a_first_column_that_is_not_named_may_hold_anything(tmp_path):
    for cells in (["1a", "b2", "3c", "4d", "5e", "f6"], ["max", "min"] * 3, [*"12345", "NaN"]):
        assert load(tmp_path, timed(cells)).steps == 6
    assert load(tmp_path, timed([*"12345", ""], list("012345")), time="note").steps == 6


def test_a_dataset_has_one_rate(tmp_path):
    with pytest.raises(UsageError, match="steps of 2 near row 3, but of 1 near row 239"):
        load(tmp_path, timed([*range(0, 400, 2), *range(400, 500)]), time="t")
    load(tmp_path, timed(range(6)))
    load(tmp_path, timed(range(0, 360, 60)), name="slow.csv")
    with pytest.raises(UsageError, match=r"log.csv has steps of 1, but .*slow.csv of 60"):
        load_dataset(tmp_path, time="t", **COLUMNS)


def test_subfolders_are_read_and_other_files_are_named(tmp_path, caplog):
    (tmp_path / "february").mkdir()
    for name in ("log.csv", "february/log.csv", "february/notes.txt", "_old.csv", ".hidden.csv"):
        load(tmp_path, name=name)
    assert load_dataset(tmp_path, **COLUMNS).steps == 12
    assert re.search(r"Leaving out 2 other file.*: _old.csv, february.notes.txt\.", caplog.text)


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    frame = pd.DataFrame({"y": [999, 1.006], "u": [True, False]})
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        pd.DataFrame({"About": ["a test"]}).to_excel(book, sheet_name="cover")
        frame.to_excel(book, sheet_name="first", startrow=3, startcol=2, index=False)
        frame.assign(v=[1, "n/a"]).rename(columns={"y": "z"}).to_excel(book, sheet_name="second")
    dataset = load_dataset(path, observation="y", action="u")
    assert (dataset.format, readings(dataset)) == ("xlsx", [999, 1.006])
    with pytest.raises(UsageError, match=r"\(sheet 'second'\), row 3, column 'v': 'n/a'"):
        load_dataset(path, observation="z", action="v")
    with pytest.raises(UsageError, match=r"which sheet .*'cover', 'first', 'second'"):
        load_dataset(path, observation="y", action="v")
    assert load_dataset(path, observation="z", action="u", sheet="second").steps == 2


def test_a_dataframe_reads_like_its_file_and_is_left_as_it_was(tmp_path):
    expected = load(tmp_path)._table.columns
    frame = pd.read_csv(tmp_path / "log.csv")
    frame.index = pd.Index([0, 1, 2, 7, 8, 9])
    before = frame.copy()
    for kind in (
        frame,
        frame.convert_dtypes(),
        frame.astype(str),
        frame.set_index("t", drop=False),
    ):
        np.testing.assert_equal(load_dataset(kind, **COLUMNS)._table.columns, expected)
    assert episodes(load_dataset(frame, time="index", **COLUMNS)) == [[0, 1, 2], [3, 4, 5]]
    pd.testing.assert_frame_equal(frame, before)
    with pytest.raises(UsageError, match="DataFrame, row 2, column 'flow': the value is missing"):
        load_dataset(frame.assign(flow=pd.array([0, 1, None, 3, 4, 5])), **COLUMNS)
    frame = frame.reset_index(drop=True)
    frame.loc["Total"] = frame.sum()
    with pytest.raises(UsageError, match="row 6: 'Total' sums up"):
        load_dataset(frame, **COLUMNS)
    with pytest.raises(UsageError, match="path or a pandas DataFrame, not a ndarray"):
        load_dataset(frame.to_numpy(), **COLUMNS)
