"""Finds the frame that belongs to each row, and undoes the coding of depth as video."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError
from tfwm.core.rows import Array
from tfwm.datasets.fields import Field
from tfwm.datasets.frames import LazyFrames
from tfwm.datasets.readers.lerobot.metadata import Clip, Metadata
from tfwm.datasets.readers.video_files import Video, probe, video_frames

# Distances from a row's time to its frame, in frames.
CLOSE, TOLERABLE = 0.55, 1.55
DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
DEPTH_CODES = 2**12 - 1

log = logging.getLogger("tfwm")


class Camera:
    """One feature of type `video`, through all the episodes."""

    def __init__(self, metadata: Metadata, name: str) -> None:
        feature = metadata.info["features"][name]
        self.name = name
        self._fps = metadata.info["fps"]
        self._settings = (feature.get("video_info") or {}) | (feature.get("info") or {})
        self._probe = functools.lru_cache(maxsize=1)(probe)  # In v3, episodes share a file.
        self._warned: set[str] = set()

    def frames(
        self, clip: Clip, steps: Array, timestamps: Array | None
    ) -> tuple[Field, Field | None]:
        """A frame for each row in RGB and, from a depth camera, as distances.

        Args:
            steps: Each row's place in its episode, for tables without timestamps.
            timestamps: Each row's seconds since the clip's start.
        """
        video = self._probe(clip.path)
        places = self._places(video, clip, steps, timestamps)
        colour = Field(clip.path, self.name, video_frames(video, self.name, places))
        if not (pixels := _depth_pixels(self._settings)):
            return colour, None
        codes = video_frames(video, self.name, places, pixels)

        def decode(numbers: Array, _: int | None) -> Iterator[Array]:
            """At full size, since the mean of codes is not the code of the mean distance."""
            frames = codes.frames(numbers)
            return map(self._distances.take, frames) if "12" in pixels else frames

        dtype = np.dtype("float32") if "12" in pixels else codes.dtype
        return colour, colour.found(LazyFrames(codes.name, codes.shape, dtype, decode))

    def _places(self, video: Video, clip: Clip, steps: Array, timestamps: Array | None) -> Array:
        edges = np.array([clip.start, clip.stop]) - 0.5 / self._fps
        first, stop = map(int, np.searchsorted(video.times, edges))
        times = video.times[first:stop]
        if timestamps is None and 0 <= steps.min() <= steps.max() < len(times):
            return first + steps
        if timestamps is None or not len(times):
            raise UsageError(
                f"'{self.name}' in {video.path} has {len(times)} frames for an episode of "
                f"{steps.max() + 1} steps. It may be truncated; download or export it again."
            )

        wanted = clip.start + timestamps.astype(np.float64)
        nearest = np.searchsorted((times[:-1] + times[1:]) / 2, wanted)
        period = max(1 / self._fps, np.median(np.diff(times)) if len(times) > 1 else 0)
        gaps = np.abs(times[nearest] - wanted) / period
        lacks = (
            f"'{self.name}' in {video.path} has no frame at {wanted[gaps.argmax()]:.3f} s, where a "
            f"timestamp points; the episode's frames span {times[0]:.3f} to {times[-1]:.3f} s."
        )
        if gaps.max() <= TOLERABLE:
            if gaps.max() > CLOSE:
                self._warn_once(lacks, "Taking the nearest frame")
            return first + nearest
        if len(times) == len(wanted):
            self._warn_once(lacks, "There are as many frames as rows, so pairing them in order")
            return np.arange(first, stop)
        raise UsageError(f"{lacks} The video is truncated, or the timestamps are wrong.")

    def _warn_once(self, problem: str, remedy: str) -> None:
        if remedy not in self._warned:
            self._warned.add(remedy)
            log.warning("%s %s, here and in other such episodes.", problem, remedy)

    @functools.cached_property
    def _distances(self) -> Array:
        """Each code's depth, in the recording's unit. The codes are even in depth or in its log."""
        near, far, shift, logarithmic = (
            default if (value := self._settings.get(f"video.{key}")) is None else value
            for key, default in DEPTH_DEFAULTS.items()
        )
        if logarithmic:
            metres = np.geomspace(near + shift, far + shift, DEPTH_CODES + 1) - shift
        else:
            metres = np.linspace(near, far, DEPTH_CODES + 1)
        levels = metres * (1 if self._settings.get("depth_unit") == "m" else 1000)
        return levels.astype(np.float32)


def _depth_pixels(settings: dict[str, Any]) -> str | None:
    """The format to decode depth to. Depth that was drawn into 8-bit video is just a picture."""
    if not (settings.get("is_depth_map") or settings.get("video.is_depth_map")):
        return None
    stored = settings.get("video.pix_fmt") or "gray12le"
    if stored.startswith("gray16"):
        return "gray16le"
    return "gray12le" if stored.endswith(("12le", "12be")) else None
