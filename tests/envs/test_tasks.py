import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from tfwm.core.errors import UsageError
from tfwm.envs.environment import Environment
from tfwm.envs.factory import make_task
from tfwm.envs.frames import resize
from tfwm.envs.options import EnvOptions

CONTROL = pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="needs dm_control")


def load(name, **settings):
    options = EnvOptions(**settings)
    return Environment(make_task(name, options), options)


def idle(environment):
    return environment.step(np.zeros(environment.spaces.action_size, np.float32))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Pendulum-v1", {}, "Did you mean 'gym_Pendulum-v1'"),
        ("dcm_walker_walk", {}, "Did you mean 'dmc_walker_walk'"),
        pytest.param("dmc_walker_wlak", {}, "Did you mean 'dmc_walker_walk'", marks=CONTROL),
        pytest.param("dmc_cartpole_balance", {"camera": 9}, "camera 9", marks=CONTROL),
        ("gym_Pendulum-v9", {}, "Did you mean 'Pendulum-v1'"),
        ("gym_Pendulum-v1", {"gg": 1}, "Did you mean 'g'"),
        ("gym_no_such_module:Thing-v0", {}, "No module named 'no_such_module'"),
        ("atari_pongg", {}, "Did you mean 'atari_pong'"),
        ("atari_pong", {"gray": True}, "Did you mean 'grey'"),
        ("crafter_rewards", {}, "Did you mean 'crafter_reward'"),
        ("tests/toy_envs.py:Toyy", {}, "Did you mean 'Toy'"),
        ("tests/toy_envs.py:Toy", {"lenght": 3}, "Did you mean 'length'"),
        ("tests/toy_envs.py:Toy", {"action": "none"}, "Could not create.*'none'"),
        ("tests/toy_envs.py:position_reward", {}, "missing 2 required"),
    ],
)
def test_mistakes_are_refused_with_the_nearest_name(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        load(name, task_args=arguments)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("atari_pong", "ale_py", "atari"),
        ("crafter_reward", "crafter", "crafter"),
        ("gym_gym_pusht/PushT-v0", "gym_pusht", "pusht"),
    ],
)
def test_missing_extra_is_named(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install.*\[{extra}\]"):
        load(name)


def test_registered_task_takes_arguments_a_longer_limit_and_renders():
    assert make_task("gym_Pendulum-v1", EnvOptions(task_args={"g": 2.0})).unwrapped.g == 2.0
    assert load("gym_gymnasium.envs:Pendulum-v1").spaces.episode_length == 200
    environment = load("gym_Pendulum-v1", time_limit=500, inputs="image", image_size=32)
    assert environment.spaces.episode_length == 500
    assert environment.reset(0)["obs_image"].shape == (32, 32, 3)


def test_own_class_is_asked_to_render():
    assert make_task("tests/toy_envs.py:Drawn", EnvOptions()).render_mode == "rgb_array"


@CONTROL
def test_control_is_seeded_and_ends_by_truncation():
    environment = load("dmc_cup_catch", action_repeat=600)
    first, other, again = (environment.reset(seed)["obs_position"] for seed in (1, 2, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    (_, frames), (last, more_frames) = idle(environment), idle(environment)
    assert (frames, more_frames, environment.spaces.episode_length) == (600, 400, 2)
    assert (last["is_last"], last["is_terminal"]) == (True, False)
    assert load("dmc_ball_in_cup_catch", time_limit=2000).spaces.episode_length == 2000


def run_python(code, **variables):
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")
    env = {key: value for key, value in os.environ.items() if key not in unset} | variables
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


OPEN_CARTPOLE = """
import numpy as np
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
def colourful(inputs):
    group = open_group("dmc_cartpole_balance", EnvOptions(inputs=inputs))
    rows, _ = group.step(np.zeros((1, 1), np.float32), {0: 0})
    return "obs_image" in rows and rows["obs_image"].std() > 10
"""


@CONTROL
def test_control_renders_with_nothing_set_and_exits_quietly():
    result = run_python(f"{OPEN_CARTPOLE}print(colourful('image'))")
    assert (result.stdout, result.stderr, result.returncode) == ("True\n", "", 0)


@CONTROL
def test_control_needs_graphics_only_for_pixels():
    result = run_python(
        f"{OPEN_CARTPOLE}print(colourful('auto')); colourful('image')", MUJOCO_GL="off"
    )
    assert result.stdout == "False\n"
    assert "MUJOCO_GL is off" in result.stderr
    assert "apt install" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("before", ["import tensorflow", ""])
@CONTROL
def test_control_renders_beside_tensorflow(before):
    compute = "import tensorflow as tf; print(int(tf.function(tf.abs, jit_compile=True)(-3)))"
    draw = "print(colourful('image'))"
    result = run_python(f"{before}{OPEN_CARTPOLE}{draw}\n{compute}\n{draw}")
    assert (result.stdout, result.returncode) == ("True\n3\nTrue\n", 0)


def test_without_dm_control_only_its_tasks_are_refused():
    result = run_python(
        f"import sys; sys.modules.update(dm_control=None, mujoco=None){OPEN_CARTPOLE}"
        "print(len(open_group('gym_CartPole-v1', EnvOptions()))); colourful('auto')",
        MUJOCO_GL="egl",
    )
    assert result.stdout == "1\n"
    assert "UsageError: The task dmc_cartpole_balance needs dm_control" in result.stderr
    assert "Python 3.11 or 3.12" in result.stderr


def test_atari_observes_the_maximum_of_the_last_two_screens():
    options = EnvOptions(action_repeat=4, task_args={"noops": 0})
    environment = Environment(make_task("atari_pong", options), options)
    emulator = make_task("atari_pong", options).unwrapped
    environment.reset(0)
    emulator.reset(seed=0)
    rows = [idle(environment)[0] for _ in range(20)]
    screens = [emulator.step(0)[0] for _ in range(80)]
    np.testing.assert_array_equal(rows[-1]["obs"], resize(np.maximum(*screens[-2:]), 64))
    assert (screens[-1] != screens[-2]).any()
    assert (environment.spaces.action[0].high, environment.spaces.episode_length) == ((5,), 27_000)


def test_atari_settings():
    settings = {"grey": True, "sticky": True, "full_action_space": True}
    env = make_task("atari_pong", EnvOptions(image_size=84, task_args=settings))
    observation, info = env.reset(seed=0)
    assert (observation.shape, env.action_space.n) == ((84, 84, 1), 18)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    assert 0 < info["episode_frame_number"] <= 30


def test_crafter_reports_its_achievements():
    environment = load("crafter_reward", task_args={"area": (16, 16)})
    environment.reset(3)
    environment._env.unwrapped._game._player.achievements["collect_wood"] = 3
    idle(environment)
    info = environment.info()
    assert (len(info), info["log_collect_wood"], sum(info.values())) == (22, 1, 1)


def test_crafter_is_seeded_and_its_limit_is_not_a_death():
    environment = load("crafter_noreward", time_limit=1, task_args={"area": (16, 16)})
    np.testing.assert_array_equal(environment.reset(3)["obs"], environment.reset(3)["obs"])
    row, _ = idle(environment)
    assert (row["obs"].shape, row["is_last"], row["is_terminal"]) == ((64, 64, 3), True, False)
