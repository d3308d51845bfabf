"""A table that is written in an ordinary way reads back equal or is refused, but never differs."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from tfwm import UsageError, load_dataset

SEEDS = range(30)
NAMES = [("level", "flow", "valve"), ("T (°C)", "Débit m³/h", "P; set, %"), ("y1", "y2", "u")]
COLUMNS = {"observation": ["y", "z"], "action": "u"}
TIMES = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%f+01:00", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p"),
    *("%d.%m.%y %H:%M:%S", "%d-%b-%Y %H:%M:%S", "%b %d, %Y %H:%M", "%y/%m/%d %H:%M", "%H:%M"),
    *("%I:%M:%S %p", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%S", "%A, %d %B %Y %H:%M", "%m-%d-%y %H:%M"),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def make_table(rng):
    """Three columns of numbers with times beside them, and the row that follows a gap."""
    rows = int(rng.integers(8, 60))
    start = pd.Timestamp("2023-01-01 23:40") + pd.Timedelta(days=int(rng.integers(730)))
    gap, minutes = int(rng.integers(3, rows - 3)), pick(rng, [1, 5, 60])
    steps = np.arange(rows) + 4 * (np.arange(rows) >= gap)
    table = {"t": start + pd.to_timedelta(steps * minutes, "min")}
    for name in "yzu":
        middle, spread = pick(rng, [(0, 1), (20, 5), (1000, 20), (-300, 200), (50_000, 9000)])
        table[name] = rng.normal(middle, spread, rows).round(pick(rng, [0, 1, 3, 5]))
    return pd.DataFrame(table), gap


def assert_same(dataset, table, starts=(0,)):
    rows = dataset._table.columns
    is_real = ~rows["is_padding"]
    np.testing.assert_allclose(rows["obs"][is_real], table[["y", "z"]], rtol=1e-6)
    np.testing.assert_allclose(rows["action"][~rows["is_first"], 0], table["u"], rtol=1e-6)
    assert np.flatnonzero(rows["is_first"][is_real]).tolist() == list(starts)


def write_text(rng, table):
    """The file's bytes, its columns as a user would name them, and what the user knows of it."""
    separator, decimal = pick(rng, ",;\t| "), pick(rng, "..,")
    grouping, has_header = pick(rng, ["", "", "", ","]), rng.random() < 0.7
    marks = str.maketrans(".,", ",.") if decimal == "," else {}
    names = dict(zip("tyzu", ("Time", *pick(rng, NAMES)), strict=True))
    cells = {"t": table["t"].dt.strftime(pick(rng, TIMES))}
    for name in "yzu":
        style = pick(rng, [".12g", ".12g", ".5f", ".12e"])
        cells[name] = [format(x, grouping + style).translate(marks) for x in table[name]]
    if rng.random() < 0.5:
        names["note"] = "Note"
        cells["note"] = rng.choice(["ok", "a, b; c", 'the "old" one', "é 1.5"], len(table))
    order = [str(key) for key in rng.permutation(list(cells))]
    rows = pd.DataFrame(cells)[order].to_numpy().tolist()
    if has_header:
        rows.insert(0, [names[key] for key in order])
    if separator != " " and rng.random() < 0.2:
        rows = [[*row, ""] for row in rows]
    rows.insert(int(rng.integers(len(rows))), [])
    rows[:0] = pick(rng, [[], [], [["Boiler test"], []], [["Site", "North"], ["By", "Jo"]]])
    settings = {"delimiter": separator, "lineterminator": pick(rng, ["\n", "\r\n"])}
    quoting = pick(rng, [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text := io.StringIO(), quoting=quoting, **settings).writerows(rows)
    content = text.getvalue().encode(pick(rng, ["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    y, z, u, t = (names[key] if has_header else order.index(key) for key in "yzut")
    known = {"decimal": decimal} | ({} if has_header else {"separator": separator})
    return content, {"observation": [y, z], "action": u, "time": t}, known


@pytest.mark.parametrize("seed", SEEDS)
def test_text_reads_back_equal_or_asks_for_an_argument(tmp_path, seed):
    table, gap = make_table(rng := np.random.default_rng(seed))
    content, columns, known = write_text(rng, table)
    (path := tmp_path / "log.csv").write_bytes(content)
    try:
        dataset = load_dataset(path, **columns)
    except UsageError as error:
        assert "decimal=" in str(error) or "separator" in known
        dataset = load_dataset(path, **columns, **known)
    assert_same(dataset, table, [0, gap])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_row_is_refused(tmp_path, seed):
    table, _ = make_table(rng := np.random.default_rng(seed))
    rows = [list("tyzu"), *table.astype(str).to_numpy().tolist()]
    place, cell = int(rng.integers(1, len(rows))), int(rng.integers(1, 4))
    damage = pick(rng, [[], ["1", "006"], ["off"], [""], ["NaN"], ["-9.9e37"], ["12 V"]])
    rows[place][cell : cell + 1] = damage
    separator = pick(rng, ",;\t")
    (path := tmp_path / "log.csv").write_text("".join(separator.join(x) + "\n" for x in rows))
    with pytest.raises(UsageError, match=rf"row {place + 1}\b"):
        load_dataset(path, **COLUMNS)


def like_r(separator, corner, decimal="."):
    def write(table, path):
        settings = {"sep": separator, "decimal": decimal, "float_format": "%.15g", "header": False}
        lines = table[list("yzu")].to_csv(index=False, **settings).splitlines()
        rows = [f'"{i}"{separator}{line}\n' for i, line in enumerate(lines, 1)]
        path.write_text(separator.join([*corner, '"y"', '"z"', '"u"\n']) + "".join(rows))

    return write


def r_dates(table, path):
    rows = (f'"row {i}" {t} {y} {z} {u}\n' for i, t, y, z, u in table.itertuples())
    path.write_text('"t" "y" "z" "u"\n' + "".join(rows))


def savetxt(**settings):
    return lambda table, path: np.savetxt(path, table[list("yzu")], **settings)


BY_NUMBER = {"observation": [0, 1], "action": 2}
TIMED = COLUMNS | {"time": "t"}
MATLAB_DATES = {"index": False, "date_format": "%d-%b-%Y %H:%M:%S", "float_format": "%.15g"}
WRITERS = {
    "pandas.csv": (pd.DataFrame.to_csv, TIMED),
    "pandas.parquet": (pd.DataFrame.to_parquet, TIMED),
    "pandas.xlsx": (pd.DataFrame.to_excel, TIMED),
    "pandas-durations.csv": (lambda x, path: x.assign(t=x["t"] - x["t"][0]).to_csv(path), TIMED),
    "pandas-array.csv": (lambda x, path: pd.DataFrame(x[[*"yzu"]].values).to_csv(path), BY_NUMBER),
    "r-write.csv": (like_r(",", ['""']), COLUMNS),
    "r-write-csv2.csv": (like_r(";", ['""'], ","), COLUMNS),
    "r-write-table.txt": (like_r(" ", []), COLUMNS),
    "r-write-table-dates.txt": (r_dates, TIMED),
    "numpy.txt": (savetxt(), BY_NUMBER),
    "numpy-header.txt": (savetxt(header="y z u", footer="the end"), COLUMNS),
    "numpy-header-with-commas.txt": (savetxt(header="y, z, u"), COLUMNS),
    "matlab-ascii.dat": (savetxt(fmt="%16.7e", delimiter=""), BY_NUMBER),
    "matlab-matrix.txt": (savetxt(fmt="%.15g", delimiter=","), BY_NUMBER),
    "matlab-table.txt": (lambda table, path: table.to_csv(path, **MATLAB_DATES), TIMED),
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_other_programs_write_by_default_reads_back_equal(tmp_path, name):
    write, columns = WRITERS[name]
    for seed in range(3):
        table, gap = make_table(np.random.default_rng(seed))
        write(table, tmp_path / name)
        starts = [0, gap] if "time" in columns else [0]
        assert_same(load_dataset(tmp_path / name, **columns), table, starts)
