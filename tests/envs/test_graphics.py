"""Pixels from a user's own MuJoCo environment, with no display."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tfwm.envs.suites import graphics
from tfwm.envs.suites.egl_device import first_visible

MUJOCO = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("mujoco"),
    reason="needs MuJoCo on Linux",
)

BALL = """
import gymnasium, numpy as np

XML = '''<mujoco><worldbody><light pos="0 0 3"/><geom size=".3" rgba="1 0 0 1"/></worldbody>
</mujoco>'''

class Ball(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    render_mode = "rgb_array"

    def __init__(self):
        import mujoco
        model = mujoco.MjModel.from_xml_string(XML)
        self.data, self.renderer = mujoco.MjData(model), mujoco.Renderer(model, 32, 32)
        mujoco.mj_forward(model, self.data)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def render(self):
        self.renderer.update_scene(self.data)
        return self.renderer.render()

    def close(self):
        self.renderer.close()
"""

DRAW = """
from tfwm.envs.group import open_group
from tfwm.envs.options import EnvOptions
with open_group({source}, EnvOptions(inputs="image"), {count}) as group:
    rows, _ = group.step([None] * {count}, dict.fromkeys(range({count}), 0))
print(all(image[..., 0].max() > 50 > image[..., 1].mean() for image in rows["obs_image"]))
"""


@pytest.fixture
def run(tmp_path, pytestconfig):
    (tmp_path / "lazy.py").write_text(BALL)
    (tmp_path / "eager.py").write_text(f"import mujoco{BALL}")
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY")
    env = {key: value for key, value in os.environ.items() if key not in unset}
    env["PYTHONPATH"] = str(pytestconfig.rootpath)

    def run(code, **variables):
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, cwd=tmp_path, env=env | variables, capture_output=True, text=True
        )

    return run


@MUJOCO
@pytest.mark.parametrize(
    ("before", "source", "count", "variables"),
    [
        ("", "'eager.py:Ball'", 1, {}),
        ("", "'lazy:Ball'", 2, {}),
        ("from eager import Ball", "Ball", 1, {"CUDA_VISIBLE_DEVICES": "3"}),
        ("from eager import Ball", "Ball", 1, {"DISPLAY": "nonsense"}),
        (
            "import gymnasium; gymnasium.register('Ball-v0', 'eager:Ball')",
            "'gym_Ball-v0'",
            1,
            {},
        ),
    ],
)
def test_own_environment_renders(run, before, source, count, variables):
    result = run(before + DRAW.format(source=source, count=count), **variables)
    assert (result.stdout, result.returncode) == ("True\n", 0), result.stderr


@MUJOCO
def test_a_chosen_backend_is_kept_and_its_failure_explained(run):
    result = run(DRAW.format(source="'eager.py:Ball'", count=1), MUJOCO_GL="glfw")
    assert "UsageError: MuJoCo has no working OpenGL (MUJOCO_GL is glfw" in result.stderr


def test_other_environments_leave_mujoco_alone(run):
    result = run(
        "import os, sys\n"
        "from tfwm.envs.factory import EnvOptions, make_task\n"
        "make_task('gym_CartPole-v1', EnvOptions())\n"
        "print('mujoco' in sys.modules, 'MUJOCO_GL' in os.environ)"
    )
    assert result.stdout == "False False\n"


@pytest.mark.parametrize(
    ("visible", "cuda_ids", "expected"),
    [
        ("2", [0, 1, 2, 3], 2),
        ("2,3", [3, 2, 1, 0, None], 1),
        ("2", [None, None, 0, None], 2),
        ("5, 7", [1, None, 0], 2),
        ("GPU-8932f937", [None, 0], 1),
        ("GPU-8932f937", [0, 1], None),
        ("1", [None], None),
        ("-1", [0], None),
        ("", [0], None),
    ],
)
def test_the_egl_device_is_the_first_visible_gpu(visible, cuda_ids, expected):
    assert first_visible(visible, cuda_ids) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "5"), ({"MUJOCO_EGL_DEVICE_ID": "1"}, "1"), ({"MUJOCO_GL": "osmesa"}, None)],
)
def test_the_device_is_set_unless_the_user_chose(variables, expected, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {"MUJOCO_GL": "egl", "CUDA_VISIBLE_DEVICES": "2"} | variables
    )
    monkeypatch.setattr(graphics, "_egl_device", lambda package, visible: "5")
    graphics.choose_mujoco_backend("dm_control")
    assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == expected


@MUJOCO
def test_devices_can_be_listed():
    assert graphics._egl_device("dm_control", "-1") == ""
