import base64
import dataclasses
import re
import shutil
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict

import tfwm
from tests.analysis.room import ROOM, write_room
from tests.helpers import ROOT, TOYS, cli, metrics_of, tiny_agent, train_words
from tests.made_up_runs import lines, write_run
from tests.toy_envs import Base, Toy
from tfwm.analysis.report import examination, figures, probes
from tfwm.datasets.table import Period

ODD = r"<b>$\oops$ & 温度"


class Unpaid(Base):
    def __init__(self):
        super().__init__(Dict({ODD: Box(-1, 1, (2,)), "mode": gymnasium.spaces.Discrete(3)}))

    def act(self, action):
        return 0.0


def report(run, *words):
    assert cli("report", run, *words) == 0
    return (run / "report.html").read_text("utf-8")


def findings(page):
    return re.findall(r'data-finding="(\w+)"', page)


def chart_texts(page):
    charts = map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', page))
    return {text for chart in charts for text in ElementTree.fromstring(chart).itertext()}


def test_a_real_run_is_warned_and_reported_with_its_fields_as_text(tmp_path, caplog):
    agent = tiny_agent(Unpaid(), eval_every=50)
    agent.fit(Unpaid(), steps=250, logdir=tmp_path, verbose=0)
    assert caplog.text.count("No reward has been seen") == 1
    page = report(tmp_path)
    assert findings(page)[0] == "no_reward" and "not checked" not in page
    assert {f"{ODD}[1]", "mode", "reward", "imagined", "random actions"} <= chart_texts(page)
    assert ODD not in page and "&lt;b&gt;" in page and "rssm.deter: 16" in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    glossary = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    names = {name for line in metrics_of(tmp_path) for name in line}
    spellings = {name: (f"`{name}`", f"`*/{name.rpartition('/')[2]}`") for name in names}
    assert [name for name in names if not any(x in glossary for x in spellings[name])] == []


def test_without_an_agent_the_log_still_makes_a_report(tmp_path):
    run = write_run(tmp_path / "run", lines([-1500, -1600]), key_of_a_fork="<script>")
    page = report(run)
    assert findings(page) == ["below_random"] and "holds no checkpoint" in page
    assert "<script>" not in page and "key_of_a_fork: &lt;script&gt;" in page
    assert "too young" in report(write_run(tmp_path / "new", []))
    assert cli("report", tmp_path) == cli("report", run, "--out", run / "config.yaml") == 2


def test_a_run_is_not_called_sound_when_its_checks_did_not_run(tmp_path, capsys):
    page = report(write_run(tmp_path / "run", lines([-700, -300, -200])))
    assert not findings(page) and "Not every check" in page and "box clear" not in page
    assert capsys.readouterr().out.startswith("Not every check")


def test_the_values_of_arguments_are_on_the_page_only_if_asked(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise tfwm.UsageError("It could not log in with secret.")

    monkeypatch.setattr(examination, "open_agent", refuse)
    arguments = {"task_args": {"password": "secret"}, "callback_args": {"a": {"key": ["secret"]}}}
    run = write_run(tmp_path / "run", [], **arguments)
    page = report(run)
    assert "secret" not in page and "task_args.password: hidden" in page
    assert "log in with secret" in capsys.readouterr().err
    assert report(run, "--show_args").count("secret") == 3


def fit_log(path, **columns):
    data, run = tfwm.load_dataset(path, **columns), path.parent / "run"
    tiny_agent(data).fit(data, updates=0, logdir=run, verbose=0)
    return run


def test_a_log_is_reported_in_its_own_words_and_without_a_reward(tmp_path):
    names = {"observation": ODD, "action": '"><i>Power', "disturbance": "<u>Outside"}
    log = write_room(tmp_path / "room.csv", noise=0.05, names=names.values())
    times = pd.date_range("2025-03-01", periods=600, freq="2min")
    pd.read_csv(log).assign(Time=times).to_csv(log, index=False)
    page = report(fit_log(log, **names, time="Time"))
    texts, body = chart_texts(page), page.partition("<h2>Settings")[0]
    assert "vary enough" in page and "unshown_effects" not in findings(page)
    assert "&gt;&lt;i&gt;Power rises by 2" in page and "&lt;u&gt;Outside rises by 5" in page
    assert not re.search("<[biu]>", body) and "Held-out errors" in page
    assert {ODD, "linear model (ARX)", "90% of its futures"} <= texts
    assert {"minutes after the input changed", "minutes ahead", "60"} <= texts
    assert "<td>60</td>" in page and not any(text.startswith("steps a") for text in texts)
    assert not re.search("reward|return|actor", re.sub(r'src="[^"]+', "", body) + " ".join(texts))


def test_the_verdict_on_a_log_comes_first_even_when_the_log_has_moved(tmp_path, capsys):
    log = write_room(tmp_path / "room.csv", noise=0.5, thermostat=True)
    run = fit_log(log, **ROOM)
    moved = log.rename(tmp_path / "moved.csv")
    page = report(run)
    assert findings(page)[0] == "unshown_effects" and "some 20 times" in page
    assert "Step responses" not in page and "vary enough" not in page
    assert capsys.readouterr().out.startswith("The log cannot show the effect of 'Power (kW)'")
    assert report(run, "--dataset", moved).count("trust neither model") == 1
    assert cli("report", run, "--dataset", log) == 2


def test_a_run_from_arrays_is_reported_from_a_file_of_them(tmp_path):
    log, run = write_room(tmp_path / "room.csv", noise=0.05), tmp_path / "run"
    rows = np.loadtxt(log, delimiter=",", skiprows=1)
    data = tfwm.Dataset.from_arrays(rows[:, :1], rows[:, 1:2])
    tiny_agent(data).fit(data, updates=0, logdir=run, verbose=0)
    columns = "--dataset_args.observation", "Room (K)", "--dataset_args.action", "Power (kW)"
    page = report(run, "--dataset", log, *columns)
    assert "vary enough" in page and "steps after the input changed" in chart_texts(page)


@pytest.mark.slow
def test_a_log_with_rewards_keeps_their_charts(tmp_path):
    log = write_room(tmp_path / "room.csv", noise=0.05)
    page = report(fit_log(log, **ROOM, reward="Room (K)"))
    assert {"imagined", "reward", "Room (K)"} <= chart_texts(page)
    assert "Step responses" in page and "not checked" not in page


def test_images_without_rewards_have_no_open_loop_chart():
    data = tfwm.Dataset.from_arrays(np.zeros((50, 16, 16, 3), np.uint8), np.zeros((50, 1)))
    spaces, windows = dataclasses.replace(data.spaces, rewarded=False), probes.sample_windows(data)
    assert figures.open_loop(probes.Forecast(spaces, windows, windows, 0), Period()) is None


def test_predictions_line_up_with_the_recorded_steps():
    class Oracle:
        """In this plant, the observation is the sum of the actions, and so is the reward."""

        def imagine(self, observations, actions, future_actions):
            np.testing.assert_allclose(np.diff(observations, axis=1), actions, atol=1e-4)
            future = observations[:, -1:] + np.cumsum(future_actions, 1)
            return {"observations": future, "rewards": future[..., 0]}

    actions = np.random.default_rng(0).uniform(-1, 1, (300, 1)).astype(np.float32)
    after = np.cumsum(actions, 0)
    ends = np.arange(300) % 30 == 29
    data = tfwm.Dataset.from_arrays(after - actions, actions, after[:, 0], None, ends, after)
    forecast = probes.forecast(Oracle(), data.spaces, probes.sample_windows(data))
    model, last, _ = forecast.relative_errors()
    assert model.max() < 1e-6 < last.min() and forecast.horizon == probes.HORIZON
    np.testing.assert_allclose(
        forecast.predicted["reward"], forecast.truth["reward"][:, 5:], atol=1e-4
    )


@pytest.mark.slow
def test_own_code_runs_only_when_asked_and_trusted(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    task = f"{shutil.copy(TOYS, run)}:Drawn"
    assert cli(*train_words(run, task=task)) == 0
    (run / "videos").mkdir(exist_ok=True)
    (run / "videos" / "open_loop-000000001.gif").write_bytes(b"GIF89a")
    assert "image/gif" not in report(run) and "image/gif" in report(run, "--video")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
        assert "add --trust" in report(run, "--video")
        assert "image/gif" in report(run, "--video", "--trust")


@pytest.mark.slow
def test_pixels_planners_and_datasets_get_what_applies_to_them(tmp_path):
    def make():
        return Toy("both", "mixed")

    tiny_agent(make, eval_eps=1).fit(make, logdir=tmp_path / "pixels", verbose=0)
    page = report(tmp_path / "pixels", "--video")
    assert page.count("image/gif") == 2 and {"vector[2]", "gear"} <= chart_texts(page)
    tiny_agent(Toy, "tdmpc2").fit(Toy, steps=100, logdir=tmp_path / "planner", verbose=0)
    assert "has no decoder" in report(tmp_path / "planner")
    words = ["--configs", "diffusion_bc", "debug", "--dataset", tmp_path / "planner"]
    assert cli("train", *words, "--holdout", 0.3, "--logdir", tmp_path / "clone") == 0
    assert {"held out", "action[1]"} <= chart_texts(report(tmp_path / "clone"))
