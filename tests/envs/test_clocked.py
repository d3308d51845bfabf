"""The clock's schedule, on a made-up time, and actions that someone overrode."""

import gc
import sys

import gymnasium
import numpy as np
import pytest

from tests.toy_envs import Toy
from tfwm.core.errors import UsageError
from tfwm.envs.group import clocked, open_group
from tfwm.envs.options import EnvOptions


class Time:
    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_steps_keep_to_their_ticks_and_never_rush(monkeypatch, request):
    gc.unfreeze()  # As in a user's program; conftest has frozen what collection imported.
    request.addfinalizer(gc.freeze)
    time, starts, lateness = Time(), [], []
    monkeypatch.setattr(clocked, "time", time)
    env, before = Toy(), (sys.getswitchinterval(), gc.get_freeze_count())
    env.act = lambda action: starts.append(time.now) or time.sleep(0.01) or 0.0
    env.start = lambda: time.sleep(3)
    with clocked.ClockedGroup(open_group(env, EnvOptions()), 10) as group:
        action = np.zeros([1, 2], np.float32)
        group.step(action, {0: 0})
        for thinking in (0.02, 0.05, 0.11, 0.0, 0.5, 0.0):
            time.sleep(thinking)
            group.step(action, {})
            lateness.append(group.lateness)
        assert sys.getswitchinterval() < before[0] and gc.get_freeze_count()
    np.testing.assert_allclose(starts, [3.1, 3.2, 3.32, 3.4, 3.91, 4.01])
    np.testing.assert_allclose(lateness, [0, 0, 0.02, 0, 0.41, 0], atol=1e-9)
    assert (sys.getswitchinterval(), gc.get_freeze_count()) == before


class Overriding(Toy):
    def __init__(self, executed):
        super().__init__(action="mixed", length=2)
        self.executed = executed

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"intervene_action": self.executed} if self.executed else {}


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_vector_environment_stores_each_members_executed_action(mode):
    makers = [lambda: Overriding(None), lambda: Overriding({"gear": 2, "push": np.array([3, 0.5])})]
    env = gymnasium.vector.VectorWrapper(
        gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    )
    with open_group(env, EnvOptions()) as group:
        actions = np.zeros([2, 3], np.float32)
        group.step(actions, {0: 0, 1: 1})
        for _ in range(2):
            assert group.step(actions, {})[0]["action"].tolist() == [[0, 0, 0], [2, 3, 0.5]]


@pytest.mark.parametrize(
    "executed",
    [{"gear": 3, "push": [0, 0]}, {"gear": 0, "push": [np.nan, 0]}, {"gear": 0, "push": [0]}, True],
)
def test_an_executed_action_that_does_not_fit_is_refused(executed):
    with open_group(Overriding(executed), EnvOptions()) as group:
        group.step(np.zeros([1, 3], np.float32), {0: 0})
        with pytest.raises(UsageError, match=r"intervene_action.*step 1 of episode 1"):
            group.step(np.zeros([1, 3], np.float32), {})
