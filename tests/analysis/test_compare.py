import dataclasses
import itertools
import json

import numpy as np
import pytest

from tests.helpers import ROOT, cli
from tests.made_up_runs import lines, write_run
from tfwm.analysis.atari_scores import RANDOM_AND_HUMAN, reference_scores
from tfwm.analysis.groups import group_runs
from tfwm.analysis.runs import align, find_runs
from tfwm.storage.checkpoints import checkpoint_path, read_agent
from tfwm.storage.provenance import Provenance


def write_seeds(folder, finals, **settings):
    for seed, final in enumerate(finals):
        write_run(folder / str(seed), lines([final / 2, final], seed=seed), seed=seed, **settings)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*words):
        assert cli("compare", tmp_path, "--json", *words) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_it_tells_a_real_difference_from_noise(tmp_path, compare, capsys):
    scores = np.array([100.0, 110, 120, 130, 190])
    for size, shift in [(8, -90), (16, 0), (32, -10)]:
        write_seeds(tmp_path / str(size), scores + shift, batch_size=size)
    result = compare()
    assert [
        (x["label"], x["seeds"], x["mean"], x["iqm"], x["verdict"]) for x in result["groups"]
    ] == [
        ("batch_size=16", 5, 130, 120, "leads"),
        ("batch_size=32", 5, 120, 110, "undecided"),
        ("batch_size=8", 5, 40, 30, "behind"),
    ]
    low, high = result["groups"][0]["interval"]
    assert 100 <= low < 130 < high <= 190 and not result["notes"]
    assert cli("compare", tmp_path) == 0
    assert "eval_return at 3,000 frames" in capsys.readouterr().out


def test_verdicts_allow_for_the_number_of_groups(tmp_path, compare):
    scores = np.array([-2.0, -1, 0, 1, 2])
    write_seeds(tmp_path / "best", scores + 2.5, batch_size=1)
    write_seeds(tmp_path / "2", scores, batch_size=2)
    assert compare()["groups"][1]["verdict"] == "behind"
    write_seeds(tmp_path / "3", scores, batch_size=3)
    assert [x["verdict"] for x in compare()["groups"]] == ["leads", "undecided", "undecided"]


@pytest.mark.parametrize(
    ("metric", "words", "verdicts"),
    [
        ("late_share", [], {1: "leads", 9: "behind"}),
        ("lateness_max_ms", [], {1: "leads", 9: "behind"}),
        ("eval_info/cost/reward", [], {1: "leads", 9: "behind"}),
        ("eval_info/is_success", [], {1: "behind", 9: "leads"}),
        ("eval_info/log_spills", [], {1: None, 9: None}),
        ("eval_info/log_spills", ["--better", "lower"], {1: "leads", 9: "behind"}),
    ],
)
def test_a_leader_is_named_only_where_the_better_way_is_known(
    metric, words, verdicts, tmp_path, compare
):
    for size, seed in itertools.product((1, 9), range(5)):
        records = [{"step": 9, "frames": 9, metric: size + seed / 9}]
        write_run(tmp_path / f"{size}-{seed}", records, seed=seed, batch_size=size)
    groups = compare("--y", metric, *words)["groups"]
    assert {x["settings"]["batch_size"]: x["verdict"] for x in groups} == verdicts


def test_linked_folders_are_followed_once(tmp_path):
    runs = [write_run(tmp_path / name, []) for name in ("runs/a", "scratch/b")]
    for name, target in (("b", "scratch"), ("again", "runs/a"), ("loop", "runs"), ("dead", "no")):
        (tmp_path / "runs" / name).symlink_to(tmp_path / target)
    assert [run.path.resolve() for run in find_runs([tmp_path / "runs"])] == runs


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({"task": []}, {"environments": ["A (1)"]}, {"environments": ["A (2)"]}),
        ({"task": []}, {"data": ["1"]}, {"data": ["2"]}),
        ({"dataset": ["log.csv"]}, {"data": ["1"]}, {"data": ["2"]}),
        ({"reward": "a:f"}, {"code": {"a:f": ["a.py", "1"]}}, {"code": {"a:f": ["a.py", "2"]}}),
    ],
)
def test_other_environments_data_or_code_are_not_seeds(settings, first, second, tmp_path, compare):
    checkpoint = read_agent(ROOT / "tests/stored/v2/run")
    for seed, facts in enumerate([first, first, second]):
        run = write_run(tmp_path / str(seed), lines([-seed]), seed=seed, **settings)
        changed = dataclasses.replace(checkpoint, provenance=Provenance(**facts))
        changed.write(checkpoint_path(run, checkpoint.progress))
    assert [x["seeds"] for x in compare()["groups"]] == [2, 1]


def test_the_text_of_arguments_is_shown_only_if_asked_or_swept(tmp_path, compare):
    write_run(tmp_path / "a", lines([3]), task_args={"login": {"password": "secret"}})
    write_run(tmp_path / "b", lines([2]), task_args={"login": {"password": "secret too"}})
    write_run(tmp_path / "task_args.mode=easy", lines([1]), task_args={"mode": "easy"})
    result = compare()
    assert "secret" not in json.dumps(result) and "mode=easy" in result["groups"][2]["label"]
    assert len({x["label"] for x in result["groups"]}) == 3
    assert "password=secret" in compare("--show_args")["groups"][0]["label"]


def test_too_few_seeds_decide_nothing(tmp_path, compare):
    write_seeds(tmp_path / "a", [900, 901, 902], batch_size=8)
    write_seeds(tmp_path / "b", [0], batch_size=16)
    result = compare()
    assert (
        result["groups"][1]["verdict"] == "too few seeds" and "too few seeds" in result["notes"][0]
    )
    assert result["groups"][1]["interval"] is None


def test_runs_are_scored_at_equal_frames(tmp_path, compare):
    write_run(tmp_path / "long", lines([10, None, 30, 99], trained=[0] * 4), batch_size=8)
    write_run(tmp_path / "short", lines([1, 25]), batch_size=16)
    write_run(tmp_path / "new", lines([]), batch_size=32)
    result = compare()
    assert [(x["mean"], x["at"]) for x in result["groups"]] == [(25, 3000), (20, 3000)]
    assert "short ends at 3,000" in result["notes"][0] and "new is left out" in result["notes"][1]
    assert [x["mean"] for x in compare("--at", "5e3")["groups"]] == [99]
    assert cli("compare", tmp_path, "--at", 9000) == cli("compare", tmp_path, "--y", "nope") == 2


def test_a_copy_of_a_run_is_not_another_seed(tmp_path, compare):
    write_run(tmp_path / "a", lines([1, 2, 3]))
    write_run(tmp_path / "shorter", lines([1, 2]), steps=3000)
    write_run(tmp_path / "on_a_real_plant", lines([5, 6, 7]))
    assert [(x["seeds"], x["mean"]) for x in compare()["groups"]] == [(2, 5)]


def test_atari_is_human_normalised_and_pooled_over_games(tmp_path, compare):
    write_seeds(tmp_path / "pong", [14.6, 14.6], task=["atari_pong"])
    write_seeds(tmp_path / "boxing", [0.1, 12.1], task=["atari_boxing"])
    result = compare()
    assert [x["mean"] for x in result["groups"]] == pytest.approx([0.5, 1])
    (pooled,) = result["over_tasks"]
    assert (pooled["mean"], *pooled["interval"]) == pytest.approx((0.75, 0.5, 1))
    assert [x["mean"] for x in compare("--raw")["groups"]] == pytest.approx([6.1, 14.6])
    assert cli("plot", tmp_path, "--over_tasks", "--out", tmp_path / "a.svg") == 0
    assert "human-normalised score" in (tmp_path / "a.svg").read_text()


def test_every_reference_score_is_a_game_s():
    games = pytest.importorskip("ale_py").roms.get_all_rom_ids()
    assert len(RANDOM_AND_HUMAN) == 57 and set(RANDOM_AND_HUMAN) <= set(games)
    assert reference_scores("gym_ALE/MsPacman-v5") == RANDOM_AND_HUMAN["ms_pacman"]


def test_labels_name_what_differs_and_not_what_a_preset_brings(tmp_path):
    write_run(tmp_path / "a", [], task_args={"g": 9.81})
    write_run(tmp_path / "b", [], task_args={"g": 2.0}, eval_every=7)
    write_run(tmp_path / "c", [], configs=["tdmpc2"], method="tdmpc2", chosen=[])
    assert [group.label for group in group_runs(find_runs([tmp_path]))] == [
        "configs=none task_args.g=9.81",
        "configs=none task_args.g=2",
        "configs=tdmpc2",
    ]


def test_plot_draws_groups_and_keeps_names_as_text(tmp_path):
    write_seeds(tmp_path / "a", [1, 2, 3], task_args={"name": r"$\oops$"})
    write_seeds(tmp_path / "b", [4], task_args={"name": "_plain"})
    words = ["--x", "minutes", "--stat", "iqm", "--out", tmp_path / "a.svg"]
    assert cli("plot", tmp_path, *words) == 0 and "oops" not in (tmp_path / "a.svg").read_text()
    assert cli("plot", tmp_path, *words, "--show_args") == 0
    drawn = (tmp_path / "a.svg").read_text()
    assert r"task_args.name=$\oops$ (3 seeds, too few" in drawn and "_plain (1 seed)" in drawn


def test_curves_are_aligned_where_all_have_values():
    steps, values = align([np.array([[0, 2, 4], [0, 2, 4]]), np.array([[1, 3], [2, 6]])])
    np.testing.assert_array_equal([steps, *values], [[1, 2, 3], [1, 2, 3], [2, 4, 6]])
