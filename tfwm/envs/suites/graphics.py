"""Prepares graphics libraries, which read their settings once, on import."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tfwm.core.errors import UsageError

OPENGL_ADVICE = (
    "Install a headless OpenGL (Debian and Ubuntu: apt install libegl1 libgl1-mesa-dri "
    "libopengl0, or libosmesa6), and set MUJOCO_GL to egl or osmesa before MuJoCo is imported."
)

_HEADLESS = ("egl", "osmesa")
# Without a display, GLFW gives no context and no error; only using the context shows that.
_PROBE = (
    "import mujoco; c = mujoco.GLContext(16, 16); c.make_current(); "
    "mujoco.MjrContext(mujoco.MjModel.from_xml_string('<mujoco/>'), 100).free(); c.free()"
)
_PROBE_SECONDS = 60


def prepare_mujoco(*, expected: bool = False) -> None:
    """Lets MuJoCo render without a display, if it has been imported or is `expected` to be.

    Finding a backend takes a second, which other programs should not pay.
    """
    wanted = sys.modules.get("mujoco") or (expected and importlib.util.find_spec("mujoco"))
    if sys.platform != "linux" or not wanted:
        return
    if not os.environ.get("MUJOCO_GL"):
        if _names_a_display() and _works("glfw"):
            return  # MuJoCo's own default will do.
        if backend := next(filter(_works, _HEADLESS), None):
            os.environ["MUJOCO_GL"] = backend
    _follow_cuda("dm_control" if "dm_control" in sys.modules else "mujoco")
    _rebind_context()


def choose_mujoco_backend(package: str = "mujoco") -> None:
    """Sets MUJOCO_GL, unless the user has, to a backend that works, or to none."""
    # dm_control's rendering thread is gone by the time that it frees its contexts at exit.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        os.environ["MUJOCO_GL"] = next(filter(_works, ("egl", "glfw", "osmesa")), "off")
    _follow_cuda(package)


@contextlib.contextmanager
def explaining_opengl() -> Iterator[None]:
    """Adds the remedy to MuJoCo's complaint that it has no OpenGL. Also a decorator."""
    try:
        yield
    except Exception as error:
        fatal = getattr(sys.modules.get("mujoco"), "FatalError", ())
        if isinstance(error, fatal) and any(x in str(error) for x in ("OpenGL", "gladLoadGL")):
            raise no_opengl("MuJoCo", error) from error
        raise


def no_opengl(library: str, error: Exception) -> UsageError:
    backend = os.environ.get("MUJOCO_GL") or "unset"
    return UsageError(
        f"{library} has no working OpenGL (MUJOCO_GL is {backend}: {error}). {OPENGL_ADVICE}"
    )


def quieten_pygame() -> None:
    """Keeps pygame's greeting off standard output, and its hands off Ctrl-C and SIGTERM."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if sys.platform == "linux" and not _names_a_display():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def _rebind_context() -> None:
    """Moves a MuJoCo that was imported before MUJOCO_GL was set off its default, GLFW."""
    backend = os.environ.get("MUJOCO_GL")
    default = getattr(sys.modules.get("mujoco.glfw"), "GLContext", None)
    bound = getattr(sys.modules.get("mujoco"), "GLContext", None)
    if backend not in _HEADLESS or default is None or bound is not default:
        return
    if _names_a_display() and _works("glfw"):
        return
    # PyOpenGL may be bound to another backend, which matters only to those who render.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        context = importlib.import_module(f"mujoco.{backend}").GLContext
        for name, module in list(sys.modules.items()):
            is_alias = name.partition(".")[0] == "mujoco" and name != "mujoco.glfw"
            if is_alias and getattr(module, "GLContext", None) is default:
                vars(module)["GLContext"] = context


def _follow_cuda(package: str) -> None:
    """Has `package` render on the GPU that the run was given, unless the user chose a device."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    undecided = os.environ.get("MUJOCO_GL") == "egl" and "MUJOCO_EGL_DEVICE_ID" not in os.environ
    if visible and undecided and (index := _egl_device(package, visible)):
        os.environ["MUJOCO_EGL_DEVICE_ID"] = index


def _names_a_display() -> bool:
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


@functools.cache
def _egl_device(package: str, visible: str) -> str | None:
    script = Path(__file__).with_name("egl_device.py")
    return _run_python(str(script), package, CUDA_VISIBLE_DEVICES=visible)


@functools.cache
def _works(backend: str) -> bool:
    # In another process, since PyOpenGL stays bound to the first backend that it is given.
    return _run_python("-c", _PROBE, MUJOCO_GL=backend) is not None


def _run_python(*words: str, **variables: str) -> str | None:
    """What a new interpreter printed, or None if it failed."""
    try:
        return subprocess.check_output(
            [sys.executable, "-P", *words],
            env={**os.environ, **variables},
            stderr=subprocess.DEVNULL,
            timeout=_PROBE_SECONDS,
            text=True,
        ).strip()
    except (subprocess.SubprocessError, OSError):
        return None
