"""Prepares graphics libraries, which read their settings once, on import."""

import os
import subprocess
import sys

OPENGL_ADVICE = (
    "Install a headless OpenGL (Debian and Ubuntu: apt install libegl1 libgl1-mesa-dri "
    "libopengl0, or libosmesa6), and leave MUJOCO_GL unset or set it to egl or osmesa before "
    "MuJoCo is imported."
)

_PROBE = "import mujoco; c = mujoco.GLContext(16, 16); c.make_current(); c.free()"


def choose_mujoco_backend() -> None:
    """Sets MUJOCO_GL, unless the user has, to a backend that works, or to none."""
    # dm_control's rendering thread is gone by the time that it frees its contexts at exit.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = next(filter(_works, ("egl", "glfw", "osmesa")), "off")


def quieten_pygame() -> None:
    """Keeps pygame's greeting off standard output, and its hands off Ctrl-C and SIGTERM."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if sys.platform == "linux" and os.environ.keys().isdisjoint({"DISPLAY", "WAYLAND_DISPLAY"}):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def _works(backend: str) -> bool:
    # In another process, since PyOpenGL stays bound to the first backend that it is given.
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE],
        env={**os.environ, "MUJOCO_GL": backend},
        capture_output=True,
    )
    return probe.returncode == 0
