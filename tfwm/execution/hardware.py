"""Chooses an execution policy for this machine."""

import functools
import logging
import os
import platform
import shutil
from pathlib import Path

import tensorflow as tf

from tfwm.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.execution.graphs import Execution

_DTYPES = {"float32": tf.float32, "mixed_bfloat16": tf.bfloat16, "mixed_float16": tf.float16}
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/dev/dxg")  # The second is WSL2's.

log = logging.getLogger("tfwm")


def choose_execution(config: Config, *, has_images: bool) -> Execution:
    on_gpu = bool(_gpus())
    on_metal = on_gpu and platform.system() == "Darwin"
    if on_metal and config.jit is True:
        raise UsageError("jit is true, but tensorflow-metal has no XLA. Set jit to auto.")
    strategy = _strategy(config.strategy)
    dtype = _native_dtype() if config.precision == "auto" else _DTYPES[config.precision]
    jit = config.jit is not False and not on_metal
    whole = jit and strategy is None and (config.jit is True or on_gpu or not has_images)
    concurrent = whole and not on_gpu and _cores() > 1
    pairs_images = not (jit or on_gpu)
    return Execution(dtype, jit, whole, strategy, concurrent, pairs_images, on_gpu)


def describe(execution: Execution) -> str:
    device = "GPU" if _gpus() else "CPU"
    xla = "XLA" if execution.whole else "XLA in parts" if execution.jit else "no XLA"
    if execution.strategy:
        device = f"{execution.replicas} replicas on {device}"
    elif len(_gpus()) > 1:
        device = f"1 of {len(_gpus())} GPUs (strategy mirrored takes all)"
    return f"{device}, {execution.dtype.name}, {xla}"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _gpus() -> list[tf.config.PhysicalDevice]:
    gpus = tf.config.list_physical_devices("GPU")
    has_driver = any(map(os.path.exists, _DRIVER_FILES)) or shutil.which("nvidia-smi")
    if has_driver and not gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        fix = 'in the tfwm checkout, run: pip install ".[cuda]"'
        if platform.system() == "Windows":
            fix = "install tfwm in WSL2. TensorFlow for Windows itself has no CUDA."
        elif platform.machine() != "x86_64":
            fix = "install NVIDIA's own TensorFlow. The one for Arm on PyPI has no CUDA."
        log.warning(
            "TensorFlow can use no GPU, so this runs on the CPU. For an NVIDIA GPU, %s", fix
        )
    return gpus


def _native_dtype() -> tf.DType:
    if gpus := _gpus():
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return tf.bfloat16 if oldest >= (8, 0) else tf.float16 if oldest >= (7, 0) else tf.float32
    cpu = Path("/proc/cpuinfo")
    return tf.bfloat16 if cpu.exists() and "avx512_bf16" in cpu.read_text() else tf.float32


@functools.cache  # Two strategies in one process would give their collectives the same keys.
def _strategy(name: str) -> tf.distribute.Strategy | None:
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU" if _gpus() else "CPU")
        return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else None
    try:
        return tf.distribute.MultiWorkerMirroredStrategy() if name == "multi_worker" else None
    except RuntimeError as error:
        raise UsageError(
            "strategy is multi_worker, so the agent must be made before this process runs "
            f"anything else in TensorFlow: {error}"
        ) from error
