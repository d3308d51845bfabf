"""Learning on a plant that cannot wait: in real time, or between its episodes."""

import signal
import threading

import keras
import numpy as np
import pytest

import tfwm
from tests.helpers import cli, metrics_of, quick_first, same_weights, tiny_agent, train_words
from tests.toy_envs import Toy
from tests.train.probe import PLAIN, PROBE, Plant, Probe, probe_agent, updates_made
from tfwm.storage.checkpoints import read_agent
from tfwm.train import sources

WAIT = 60  # Seconds, which pass only if a test fails.
HZ = 500
EAGER = (*PROBE, "--prefill", 10, "--train_every", 1)
ONLY_ONE = """
from pathlib import Path
from tests.train.probe import Plant

class Rig(Plant):
    def __init__(self):
        super().__init__()
        self.note("open")

    def close(self):
        self.note("close")

    def note(self, event):
        with Path(__file__).with_suffix(".log").open("a") as file:
            print(event, file=file)
"""


def on_update(function):
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: function(batch))]


def test_the_plant_goes_on_while_the_learner_is_stuck_and_then_gets_its_weights():
    is_stuck, released, updated = (threading.Event() for _ in range(3))

    def during(plant):
        assert threading.current_thread() is threading.main_thread()
        if len(plant.actions) == 11:
            assert is_stuck.wait(WAIT)
        if len(plant.actions) == 30:
            released.set()
            assert updated.wait(WAIT)

    def after_update(index):
        is_stuck.set()
        assert released.wait(WAIT)
        if index == 5:
            updated.set()

    plant = Plant(during)
    agent = probe_agent(plant, control_hz=HZ)
    history = agent.fit(plant, steps=50, verbose=0, callbacks=on_update(after_update)).history
    assert plant.updates_seen[10:30] == [0] * 20 and min(plant.updates_seen[30:]) >= 5
    assert len(plant.actions) == history["frames"][-1] == 50 and not plant.closed
    assert 6 <= updates_made(agent) == history["updates"][-1] <= 2 + 40
    assert 0 < history["update_ratio"][-1] <= updates_made(agent) / 50
    assert history["lateness_max_ms"][-1] > history["lateness_ms"][-1] > 0


@pytest.mark.parametrize(
    ("settings", "is_evaluated"),
    [(["--control_hz", HZ], False), (["--train_at", "episode_end"], True)],
)
def test_the_command_opens_a_plant_once_and_resumes(settings, is_evaluated, tmp_path):
    (tmp_path / "rig.py").write_text(ONLY_ONE)
    words = train_words(tmp_path / "run", *EAGER, *settings, task=f"{tmp_path}/rig.py:Rig")
    assert cli(*words, "--steps", 30) == 0
    assert (tmp_path / "rig.log").read_text().split() == ["open", "close"]
    assert cli(*words, "--steps", 45) == 0
    last = metrics_of(tmp_path / "run")[-1]
    assert last["frames"] == tfwm.load_dataset(tmp_path / "run").steps == 45
    assert ("eval_return" in last) == is_evaluated == ("late_share" not in last)


@pytest.mark.slow
def test_an_evaluation_keeps_the_runs_clock_unless_told_otherwise(tmp_path, monkeypatch):
    rates, make = [], sources.ClockedGroup
    words = train_words(tmp_path, *EAGER, "--control_hz", HZ, "--steps", 0)
    assert cli(*words) == 0
    monkeypatch.setattr(sources, "ClockedGroup", lambda x, hz: rates.append(hz) or make(x, hz))
    for flags in ([], ["--control_hz", 0], ["--control_hz", 300]):
        assert cli("eval", tmp_path, "--episodes", 1, *flags) == 0
    assert rates == [HZ, 300]


@pytest.mark.parametrize("cause", quick_first(2, ["learner", "interrupt", "plant", "weights"]))
def test_an_early_end_closes_the_plant_first_and_loses_no_step(cause, tmp_path):
    reached, events = threading.Event(), []

    def during(plant):
        if len(plant.actions) == 15:
            assert reached.wait(WAIT)
            if cause == "plant":
                plant.actions.pop()
                raise OSError("The motor overheated.")
            if cause == "interrupt":
                signal.raise_signal(signal.SIGINT)

    def after_update(index):
        reached.set()
        if cause == "weights":
            agent._assembly.scope.variables["count"].assign(np.nan)
        if cause == "learner":
            raise OSError("The learner died.")

    plant = Plant(during)
    plant.close = lambda: events.append(read_agent(tmp_path).progress.frames)
    agent = probe_agent(plant, control_hz=HZ)
    agent.fit(plant, steps=5, verbose=0, logdir=tmp_path)
    expected = {"interrupt": KeyboardInterrupt, "weights": tfwm.RunError}.get(cause, OSError)
    with pytest.raises(expected):
        agent.fit(plant, steps=10**6, verbose=0, logdir=tmp_path, callbacks=on_update(after_update))
    saved = read_agent(tmp_path)
    assert events == [5]
    assert saved.progress.frames == tfwm.load_dataset(tmp_path).steps == len(plant.actions) >= 10
    assert saved.progress.updates == saved.weights["count"]
    assert not [x for x in threading.enumerate() if x.name.startswith("tfwm")]


def test_learning_at_an_episodes_end_is_repeatable_and_unchanged_by_the_clock():
    def trained(**settings):
        plant = Plant()
        agent = probe_agent(plant, train_at="episode_end", **settings)
        agent.fit(plant, steps=35, verbose=0)
        assert plant.updates_seen[10:] == [2] * 10 + [12] * 10 + [22] * 5
        assert updates_made(agent) == 27
        return agent.get_weights()

    assert same_weights(trained(), trained(control_hz=HZ, eval_every=7))


@pytest.mark.parametrize(
    "source", [Plant, pytest.param(lambda: Toy("image"), marks=pytest.mark.slow)]
)
def test_nothing_is_traced_after_the_first_step(source, tmp_path, monkeypatch):
    from tensorflow.python.framework import func_graph

    plant, late, trace = source(), [], func_graph.func_graph_from_py_func
    plant.start = lambda start=plant.start: (late.append("reset"), start())
    monkeypatch.setattr(
        func_graph,
        "func_graph_from_py_func",
        lambda *x, **y: late.append("trace") or trace(*x, **y),
    )
    own = (
        PLAIN | {"method": Probe}
        if source is Plant
        else {"expl_behavior": "random", "expl_until": 70}
    )
    agent = tiny_agent(plant, control_hz=100, eval_eps=1, prefill=20, **own)
    agent.fit(plant, steps=120, validation_data=source(), verbose=0, logdir=tmp_path)
    assert late[0] == "trace" and "trace" not in late[late.index("reset") :]
    assert "eval_return" in agent.history.history and agent.history.history["updates"][-1]


def test_an_overridden_action_is_stored_and_remembered_as_executed():
    class Echoing(Probe):
        def controller(self, mode):
            return tfwm.Controller(
                lambda rows: (), lambda c, _, previous, __: (previous + 0.125, c)
            )

    class Filtered(Plant):
        def step(self, action):
            *outcome, _ = super().step(action)
            return *outcome, {"intervene_action": [-0.5]} if self.time == 2 else {}

    plant = Filtered(length=4)
    agent = probe_agent(plant, method=Echoing, prefill=0, pretrain=0, train_every=100)
    history = agent.fit(plant, steps=4, verbose=0).history
    asked = [0.125, 0.25, -0.375, -0.25]
    assert plant.actions == asked and history["intervention_share"] == [pytest.approx(1 / 3)]
    stored = agent._trainer.replays[0].read(1, 5)["action"]
    assert stored.ravel().tolist() == [0.125, -0.5, -0.375, -0.25]
    agent.evaluate(plant, 1)
    assert plant.actions[4:] == asked


def test_plants_on_a_clock_do_not_wait_for_each_others_updates(tmp_path, capsys):
    words = ("--control_hz", 20, "--train_at", "episode_end", "--envs", 2)
    assert cli(*train_words(tmp_path / "run", *words)) == 2
    assert "train_at to step" in capsys.readouterr().err and not (tmp_path / "run").exists()
