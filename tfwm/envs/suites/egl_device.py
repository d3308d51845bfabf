"""Prints the index of the EGL device that is the first GPU in CUDA_VISIBLE_DEVICES, if any.

Run as `python egl_device.py PACKAGE`, so that the caller's process loads no graphics driver.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

_EGL_CUDA_DEVICE_NV = 0x323A


def first_visible(visible: str, cuda_ids: Sequence[int | None]) -> int | None:
    """Its position in `cuda_ids`, the CUDA number of each EGL device that has one.

    EGL lists devices in an order of its own. A driver may number all GPUs, or the visible ones.
    """
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if not names or names[0].startswith("-"):
        return None
    known = [number for number in cuda_ids if number is not None]
    if all(name.isdecimal() and int(name) in known for name in names):
        return cuda_ids.index(int(names[0]))
    return cuda_ids.index(0) if sorted(known) == list(range(len(names))) else None


def _cuda_ids(egl: Any) -> list[int | None]:
    address = egl.eglGetProcAddress("eglQueryDeviceAttribEXT")
    signature = ctypes.CFUNCTYPE(ctypes.c_uint, egl.EGLDeviceEXT, ctypes.c_int, ctypes.c_void_p)
    query, number = signature(address), ctypes.c_ssize_t()
    return [
        number.value if query(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(number)) else None
        for device in egl.eglQueryDevicesEXT(64)
    ]


def main(package: str) -> None:
    from mujoco.egl import egl_ext

    # A MuJoCo that knows CUDA's numbers finds the device itself, and would misread an index.
    if package != "mujoco" or not hasattr(egl_ext, "EGL_CUDA_DEVICE_NV"):
        index = first_visible(os.environ["CUDA_VISIBLE_DEVICES"], _cuda_ids(egl_ext))
        print("" if index is None else index)


if __name__ == "__main__":
    main(sys.argv[1])
