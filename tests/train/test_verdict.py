"""The verdict on a log stays with a model until it has learned from data that shows more."""

import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Box

import tfwm
from tests.helpers import random_replay, tiny_agent
from tests.toy_envs import Base
from tfwm.config.loading import load_config
from tfwm.datasets.dataset import fingerprint
from tfwm.datasets.excitation import shows_effects
from tfwm.storage.checkpoints import read_agent
from tfwm.train.sources import Sources

SETTINGS = {"behavior": "random", "jit": False, "prefill": 10, "train_every": 10}


class Tank(Base):
    def __init__(self, gain=1.0):
        super().__init__(Box(-9, 9, (1,)), Box(-1, 1, (2,)), length=100)
        self.gain, self.level = gain, 0.0

    def act(self, action):
        self.level = 0.5 * self.level + action[0] + self.gain * action[1]
        self.level += self.np_random.normal(0, 0.1)
        return 0.0

    def observe(self):
        return np.float32([self.level])


def log(*moved, format="arrays"):
    """Only the `moved` actions vary."""
    tank, actions = Tank(), np.zeros((300, 2), np.float32)
    actions[:, moved] = np.random.default_rng(0).uniform(-1, 1, (300, len(moved)))
    levels = [tank.reset(seed=0)[0], *(tank.step(action)[0] for action in actions[:-1])]
    data = tfwm.Dataset.from_arrays(
        np.array(levels), actions, np.zeros(300), action_space=tank.action_space
    )
    return tfwm.Dataset(dataclasses.replace(data._table, format=format))


def named(agent):
    return list(agent._trainer.provenance.unshown_effects)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("verdict")
    tiny_agent(log(0), **SETTINGS).fit(log(0), updates=1, logdir=path, verbose=0)
    return path


def test_only_learning_from_a_log_that_shows_the_effect_lifts_it(run):
    agent = tfwm.load(run)
    for data, updates, expected in (
        (log(0, 1, format="d4rl"), 1, ["action[1]"]),
        (log(0, 1), 0, ["action[1]"]),
        (log(1), 1, ["action[0]"]),
        (log(0, 1), 1, []),
        (log(0), 1, ["action[1]"]),
    ):
        agent.fit(data, updates=updates, verbose=0)
        assert named(agent) == expected
        assert agent._trainer.provenance.data == [fingerprint(data)]


def test_a_few_steps_in_a_task_do_not_lift_it_and_many_do(run, tmp_path):
    agent = tfwm.load(run)
    agent.fit(Tank(), steps=25, logdir=tmp_path / "run", verbose=0)
    assert agent._trainer.progress.updates > 1
    with pytest.raises(tfwm.UsageError, match=r"not exported.*action\[1\]"):
        agent.export(tmp_path / "refused")
    agent.fit(Tank(), steps=150, logdir=tmp_path / "run", verbose=0)
    assert read_agent(tmp_path / "run").provenance.unshown_effects == {}


def test_a_task_in_which_an_action_does_nothing_shows_no_effect():
    assert [shows_effects(random_replay(Tank(gain))) for gain in (0, 1)] == [False, True]


def test_it_goes_wherever_the_weights_go(run, tmp_path):
    loaded, fresh = tfwm.load(run), tiny_agent(log(0), **SETTINGS)
    loaded.save_weights(tmp_path / "model.weights.h5")
    fresh.load_weights(tmp_path / "model.weights.h5")
    started, resumed = tiny_agent(Tank(), init_from=str(run)), tiny_agent(log(0), **SETTINGS)
    started.fit(log(0, 1), updates=0, verbose=0)
    resumed.fit(log(0), updates=0, logdir=run, verbose=0)
    assert named(fresh) == named(started) == named(resumed) == ["action[1]"]


def test_every_dataset_counts_also_beside_a_task():
    sources = Sources(datasets=[log(0), log(0, 1), log(1, format="d4rl")])
    with sources:
        sources.collection = sources.open(load_config(), [Tank()])
        sources.prepare_training(load_config())
    assert (list(sources.verdict), sources.is_judged) == (["action[1]"], False)
