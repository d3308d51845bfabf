"""Chooses an execution policy for this machine."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import tensorflow as tf

from tfwm.core.config.schema import Config
from tfwm.core.errors import UsageError
from tfwm.nn.execution import Execution

_DTYPES = {"float32": tf.float32, "mixed_bfloat16": tf.bfloat16, "mixed_float16": tf.float16}

log = logging.getLogger("tfwm")


def choose_execution(config: Config, *, has_images: bool) -> Execution:
    on_gpu = bool(_gpus())
    strategy = _strategy(config.strategy)
    dtype = _native_dtype() if config.precision == "auto" else _DTYPES[config.precision]
    jit = config.jit is not False
    whole = jit and strategy is None and (config.jit is True or on_gpu or not has_images)
    concurrent = whole and not on_gpu and _cores() > 1
    pairs_images = not (jit or on_gpu)
    return Execution(dtype, jit, whole, strategy, concurrent, pairs_images, on_gpu)


def describe(execution: Execution) -> str:
    device = "GPU" if _gpus() else "CPU"
    xla = "XLA" if execution.whole else "XLA in parts" if execution.jit else "no XLA"
    count = f"{execution.replicas} replicas on " if execution.strategy else ""
    return f"{count}{device}, {execution.dtype.name}, {xla}"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _gpus() -> list[tf.config.PhysicalDevice]:
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        with contextlib.suppress(RuntimeError, ValueError):  # The user has set the GPU up already.
            tf.config.experimental.set_memory_growth(gpu, True)
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if not gpus and not hidden and Path("/proc/driver/nvidia/version").exists():
        log.warning(
            "An NVIDIA driver is present, but TensorFlow can use no GPU, so this runs on the CPU. "
            'In the tfwm checkout, run: pip install ".[cuda]"'
        )
    return gpus


def _native_dtype() -> tf.DType:
    if gpus := _gpus():
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        oldest = min(detail.get("compute_capability", (0, 0)) for detail in details)
        return tf.bfloat16 if oldest >= (8, 0) else tf.float16 if oldest >= (7, 0) else tf.float32
    cpu = Path("/proc/cpuinfo")
    return tf.bfloat16 if cpu.exists() and "avx512_bf16" in cpu.read_text() else tf.float32


def _strategy(name: str) -> tf.distribute.Strategy | None:
    if name == "multi_worker":
        return _multi_worker()
    if name == "mirrored" or (name == "auto" and len(_gpus()) > 1):
        return _mirrored()
    return None


@functools.cache  # Two strategies in one process would give their collectives the same keys.
def _mirrored() -> tf.distribute.Strategy | None:
    devices = tf.config.list_logical_devices("GPU" if _gpus() else "CPU")
    return tf.distribute.MirroredStrategy(devices) if len(devices) > 1 else None


@functools.cache
def _multi_worker() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise UsageError(
            "strategy is multi_worker, so the agent must be made before this process runs "
            f"anything else in TensorFlow: {error}"
        ) from error
