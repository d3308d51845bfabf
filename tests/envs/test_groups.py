import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from tests.toy_envs import Base, Clock, Drawn, Toy
from tfwm.core.errors import RunError, UsageError
from tfwm.core.rows import stack_rows
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions

CLOCK = {"length": 2, "spread": 4}
make_clock = functools.partial(Clock, **CLOCK)


def collect(group, calls=12):
    """Rows [T, N] and the frames used, with seeds counting up from 0."""
    due, resets, history, frames = range(len(group)), 0, [], 0
    for _ in range(calls):
        seeds = {int(index): resets + offset for offset, index in enumerate(due)}
        resets += len(seeds)
        rows, used = group.step(np.ones((len(group), group.spaces.action_size), np.float32), seeds)
        history.append(rows)
        frames += used
        due = np.flatnonzero(rows["is_last"])
    return stack_rows(history), frames


def assert_same_as_local(source, options):
    with open_group(source, options, 3) as group, open_group(make_clock, options, 3) as local:
        np.testing.assert_equal(collect(group), collect(local))


def test_only_the_finished_member_is_reset():
    with open_group(Clock, EnvOptions(action_repeat=2, task_args=CLOCK), 2) as group:
        rows, frames = collect(group, calls=4)
    assert rows["obs"][:, 0].tolist() == [[0, 0], [2, 0], [0, 2], [2, 2]]
    assert rows["obs"][:, 1].tolist() == [[0, 1], [2, 1], [3, 1], [0, 3]]
    assert frames == 7


def test_only_what_the_group_created_is_closed():
    lent, made = Toy(), Toy()
    open_group(lent, EnvOptions()).close()
    open_group(lambda: made, EnvOptions()).close()
    assert (lent.closed, made.closed) == (False, True)


def test_sources_that_cannot_work_are_refused():
    shared = Toy()
    with pytest.raises(UsageError, match="not separate"):
        open_group(lambda: shared, EnvOptions(), 2)
    with pytest.raises(UsageError, match="received NoneType"):
        open_group(lambda: None, EnvOptions())
    with pytest.raises(UsageError, match="received int"):
        open_group(3, EnvOptions())


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize(("repeat", "limit"), [(1, 0), (3, 4)])
def test_vector_environments_give_the_same_rows(kind, mode, repeat, limit):
    env = kind([make_clock] * 3, autoreset_mode=mode)
    try:
        assert_same_as_local(env, EnvOptions(action_repeat=repeat, time_limit=limit))
        assert not env.closed
    finally:
        env.close()


def test_wrapped_vector_environment_keeps_its_wrapper():
    env = gymnasium.wrappers.vector.TransformReward(SyncVectorEnv([Clock] * 2), lambda r: 2 * r)
    rows, frames = collect(open_group(env, EnvOptions()), calls=8)
    assert rows["obs"][:, 1, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert rows["reward"][:, 1].tolist() == [0, 2, 2, 2, 2, 2, 0, 2]
    assert frames == 12


def test_vector_environment_renders_observations():
    env = VectorWrapper(SyncVectorEnv([lambda: Drawn("rgb_array")] * 2))
    options = EnvOptions(inputs="image", image_size=16)
    np.testing.assert_equal(*(collect(open_group(x, options, 2), 4) for x in (env, Drawn)))


def test_native_vector_environment_works_unless_it_must_wait():
    env = gymnasium.make_vec("CartPole-v1", 3)
    rows, _ = collect(open_group(env, EnvOptions()), calls=30)
    np.testing.assert_array_equal(rows["is_first"][1:], rows["is_last"][:-1])
    assert np.abs(rows["obs"][rows["is_terminal"]][:, 2]).min() > 0.2  # The pole has fallen.
    assert np.abs(rows["obs"][rows["is_first"]]).max() <= 0.05
    with pytest.raises(UsageError, match="cannot reset one member"):
        open_group(env, EnvOptions(action_repeat=2))


class Forgetful(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class Strict(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        if options:
            raise ValueError("no options")
        return self.env.reset(seed=seed)


def frozen_normalizer(env):
    env = wrappers.NormalizeObservation(env, epsilon=1e-30)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("kind", "mode", "wrapper"),
    [
        (SyncVectorEnv, AutoresetMode.NEXT_STEP, frozen_normalizer),
        (AsyncVectorEnv, AutoresetMode.NEXT_STEP, frozen_normalizer),
        (SyncVectorEnv, AutoresetMode.NEXT_STEP, wrappers.RecordEpisodeStatistics),
        (SyncVectorEnv, AutoresetMode.DISABLED, wrappers.FlattenObservation),
        (SyncVectorEnv, AutoresetMode.SAME_STEP, wrappers.DictInfoToList),
    ],
)
@pytest.mark.parametrize("options", [{"action_repeat": 2}, {"time_limit": 3}])
def test_wrapped_members_are_reset_alone(kind, mode, wrapper, options):
    with contextlib.closing(wrapper(kind([make_clock] * 3, autoreset_mode=mode))) as env:
        assert_same_as_local(env, EnvOptions(**options))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("wrapper", [Strict, Forgetful])
def test_a_wrapper_that_cannot_reset_members_alone_is_named(wrapper, mode):
    env = wrapper(SyncVectorEnv([make_clock] * 3, autoreset_mode=mode))
    with pytest.raises(UsageError, match=f"{wrapper.__name__}.*must pass on `options`"):
        collect(open_group(env, EnvOptions(action_repeat=2)))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_autoreset_mode_is_not_taken_from_shared_metadata(mode):
    env = SyncVectorEnv([make_clock] * 3, autoreset_mode=mode)
    # As Gymnasium 1.2 and 1.3 leave it once another vector environment has been made.
    other = AutoresetMode.NEXT_STEP if mode is AutoresetMode.SAME_STEP else AutoresetMode.SAME_STEP
    env.metadata = {"autoreset_mode": other}
    assert_same_as_local(VectorWrapper(env), EnvOptions(time_limit=4))


def test_a_wrapped_member_can_be_cut_off():
    group = open_group(VectorWrapper(SyncVectorEnv([Clock] * 2)), EnvOptions())
    collect(group, calls=2)
    rows, _ = group.step(np.zeros((2, 1), np.float32), {0: 7})
    assert rows["obs"].tolist() == [[0, 7], [2, 1]]


def test_the_old_gym_package_is_named():
    old = type("TimeLimit", (), {"__module__": "gym.wrappers.time_limit"})
    derived = type("Derived", (old,), {})
    for source in (old(), derived(), derived):
        with pytest.raises(UsageError, match=r"gym\.wrappers.*old gym package.*shimmy"):
            open_group(source, EnvOptions())
    with pytest.raises(UsageError, match=r"old gym package. Use gymnasium\.spaces"):
        open_group(Base(action_space=old()), EnvOptions())


WITHOUT_POSIX = """
import os, signal, subprocess, sys
import gymnasium, psutil
del os.register_at_fork, os.fork, os.killpg, signal.SIGKILL, signal.SIGQUIT
sys.platform, subprocess.Popen = "win32", None
import tfwm.envs.worker
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
with open_group("tests.toy_envs:Clock", EnvOptions(), 2) as group:
    print(group.step([None, None], {0: 3, 1: 4})[0]["obs"].tolist())
"""


def test_without_posix_the_copies_take_turns(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_POSIX]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.stdout == "[[0.0, 3.0], [0.0, 4.0]]\n", result.stderr
    assert "the 2 environments take turns" in result.stderr


def test_workers_give_the_same_rows_and_leave_nothing_behind():
    before = set(psutil.Process().children())
    assert_same_as_local("tests.toy_envs:Clock", EnvOptions(action_repeat=2, task_args=CLOCK))
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fault": "raise", "at": 2}, RunError, r"(?s)Environment 0.*The motor overheated"),
        ({"fault": "exit", "at": 2}, RunError, "exited with status 3"),
        ({"falt": "exit"}, UsageError, "Did you mean 'fault'"),
        ({"fault": object()}, UsageError, "cannot be sent"),
    ],
)
def test_trouble_in_a_worker_surfaces(arguments, error, message):
    options = EnvOptions(task_args=arguments)
    with pytest.raises(error, match=message), open_group("tests.toy_envs:Faulty", options, 2) as g:
        collect(g)


UNGUARDED_SCRIPT = """
import os, signal
import numpy as np
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions

group = open_group("tests.toy_envs:Faulty", EnvOptions(task_args={"fault": "hang", "at": 1}), 2)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
    os.killpg(0, number)
group.step(np.zeros((2, 1), np.float32), {0: 0, 1: 1})
group.step(np.zeros((2, 1), np.float32), {0: 0})
"""


def test_workers_outlive_a_signal_to_the_job_but_not_their_parent(tmp_path, pytestconfig):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, script],
        env={**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        assert parent.stdout.readline() == b"hanging\n"
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.send_signal(signal.SIGKILL)
        start = time.monotonic()
        assert parent.stdout.read() == b""  # The pipe closes when the last worker exits.
        assert time.monotonic() - start < 20
