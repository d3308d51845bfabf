"""The DeepMind Control Suite (Tassa et al., 2018) as Gymnasium environments."""

import math
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from tfwm.core.errors import UsageError, choose
from tfwm.core.rows import Array
from tfwm.envs.arguments import blaming_arguments, read_arguments
from tfwm.envs.options import EnvOptions
from tfwm.envs.suites.graphics import choose_mujoco_backend, no_opengl

_SHORT_DOMAINS = {"ball_in_cup": "cup", "point_mass": "pointmass"}
_CAMERAS = {"quadruped": 2}  # The views that the Dreamer papers use; 0 for the other domains.
_UNLIMITED = 1e10  # MuJoCo's bound on an actuator that has none.


def make_control(name: str, options: EnvOptions) -> gymnasium.Env:
    """The task `DOMAIN_TASK`. It observes the state; pixels come from `render`."""
    suite = _import_suite(f"dmc_{name}")
    tasks = {
        f"dmc_{spelling}_{task}": (domain, task)
        for domain, task in suite.ALL_TASKS
        for spelling in (_SHORT_DOMAINS.get(domain, domain), domain)
    }
    name = choose(f"dmc_{name}", tasks, "task")
    domain, task = tasks[name]
    constructor = getattr(suite, domain).SUITE[task]
    settings = {"flat_observation": False, "legacy_step": True}
    defaults: dict[str, Any] = {"camera": _CAMERAS.get(domain, 0), "environment_kwargs": settings}
    # Some tasks draw their model as they load, and every copy must have the same one.
    arguments = {"random": 0, **read_arguments(constructor, options.task_args, name, defaults)}
    camera = arguments.pop("camera", defaults["camera"])
    if options.time_limit:
        arguments["time_limit"] = math.inf
    with blaming_arguments(options.task_args, name):
        simulator = suite.load(domain, task, arguments)
        env = ControlEnv(simulator, camera, options.image_size)
    if name == "dmc_quadruped_escape":
        env.render()  # It uploads its terrain to OpenGL on reset, so find out now if there is none.
    limit = options.time_limit or simulator._step_limit
    return gymnasium.wrappers.TimeLimit(env, math.ceil(limit)) if limit < math.inf else env


class ControlEnv(gymnasium.Env):
    """Adapts a `dm_control.rl.control.Environment`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, simulator: Any, camera: int | str, size: int) -> None:
        self._simulator = simulator
        self._size = size
        self._camera: Any = None
        model = simulator.physics.model
        names = [model.id2name(index, "camera") for index in range(model.ncam)]
        if camera not in (*names, *range(-1, model.ncam)):
            raise UsageError(f"task_args has camera {camera!r}; use one of {names}, or its index.")
        self._camera_id = camera
        # At this size the picture looks the same, and software rendering takes under half as long.
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        model.vis.quality.shadowsize = 256
        model.vis.quality.offsamples = 0

        self.observation_space = Dict(
            {
                key: Box(-np.inf, np.inf, spec.shape, np.float64)
                for key, spec in simulator.observation_spec().items()
            }
        )
        spec = simulator.action_spec()
        low = np.where(spec.minimum > -_UNLIMITED, spec.minimum, -1)
        high = np.where(spec.maximum < _UNLIMITED, spec.maximum, 1)
        self.action_space = Box(low.astype(np.float32), high.astype(np.float32), spec.shape)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self._simulator.task.random.seed(
            self.np_random.integers(2**32) if seed is None else seed % 2**32
        )
        return _observation(self._simulator.reset()), {}

    def step(self, action: Array) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        step = self._simulator.step(action)
        terminated = step.last() and step.discount == 0
        return _observation(step), step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        if self._camera is None:
            self._camera = self._open_camera()
        return self._camera.render().copy()

    def close(self) -> None:
        self._camera = None
        if self._simulator is not None:
            self._simulator.physics.free()
            self._simulator = None

    def _open_camera(self) -> Any:
        from dm_control.mujoco import Camera

        try:
            return Camera(self._simulator.physics, self._size, self._size, self._camera_id)
        except Exception as error:  # Each backend fails with a type of its own.
            raise no_opengl("dm_control", error) from error


def _observation(step: Any) -> dict[str, Array]:
    return {key: np.array(value, np.float64) for key, value in step.observation.items()}


def _import_suite(task: str) -> ModuleType:
    choose_mujoco_backend("dm_control")
    try:
        from dm_control import suite
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The task {task} needs dm_control, which cannot be imported ({error}). Use Python "
            "3.11 or 3.12, where it has wheels, and run: pip install dm_control. Or choose a task "
            "that does without it, such as gym_Pendulum-v1."
        ) from error
    except (ImportError, RuntimeError, AttributeError, OSError) as error:
        raise no_opengl("dm_control", error) from error
    return suite
