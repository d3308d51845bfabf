"""Video files: when each frame is shown, and the frames at chosen places."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.datasets.diagnosis import identify, require_content
from tfwm.datasets.fields import reading
from tfwm.datasets.frames import LazyFrames

# No playlists or scripts, which FFmpeg knows by their contents and follows to other files.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,nut,ivf,gif"
INDEXED = ("mov", "matroska")  # Seeking is exact in these. The others are read from their start.
UNTIMED = ("avi", "asf")  # These do not say when a frame is shown, so frames are counted.
PIXELS = {"rgb24": (3, "u1"), "gray12le": (1, "<u2"), "gray16le": (1, "<u2")}  # Channels, type.
SCALING = "area+accurate_rnd+full_chroma_int"  # As an agent shrinks the frames that it is given.
SEEK_FRAMES = 200  # Further ahead than this, seeking is quicker than decoding on.


@dataclasses.dataclass(frozen=True)
class Video:
    """A video file, with the ascending time of each frame in its own ticks and in seconds."""

    path: Path
    container: str
    height: int
    width: int
    ticks: Array
    times: Array


def probe(path: Path) -> Video:
    """Lists a file's frames without decoding them."""
    with _open(path) as (file, stream):
        container = file.format.name.partition(",")[0]
        packets = (x for x in file.demux(stream) if x.size and not x.is_discard)
        ticks = np.sort([x.dts if container in UNTIMED else x.pts for x in packets])
        times = ticks * float(stream.time_base)
        return Video(
            path.absolute(), container, stream.cctx.height, stream.cctx.width, ticks, times
        )


def video_frames(video: Video, name: str, places: Array, pixels: str = "rgb24") -> LazyFrames:
    """The frames at `places` in `video.times`."""

    def decode(numbers: Array, side: int | None) -> Iterator[Array]:
        steps = np.diff(wanted := places[numbers])
        for segment in np.split(wanted, np.flatnonzero((steps < 0) | (steps > SEEK_FRAMES)) + 1):
            yield from _decode(video, segment, pixels, side)

    channels, dtype = PIXELS[pixels]
    shape = (len(places), video.height, video.width, channels)
    return LazyFrames(f"'{name}' in {video.path}", shape, np.dtype(dtype), decode)


def _decode(video: Video, places: Array, pixels: str, side: int | None) -> Iterator[Array]:
    """The frames at ascending places, [H, W, C] each."""
    import av.filter

    place, graph = -1, av.filter.Graph()
    with _open(video.path) as (file, stream):
        graph.link_nodes(
            graph.add_buffer(template=stream),
            graph.add("scale", f"{side or 'iw'}:{side or 'ih'}:flags={SCALING}"),
            graph.add("format", pixels),
            graph.add("buffersink"),
        ).configure()
        if places[0] and video.container in INDEXED:
            file.seek(int(video.ticks[places[0]]), stream=stream)
        stream.cctx.thread_type = "AUTO"
        frames = file.decode(stream)
        for wanted in places:
            while place < wanted and (frame := next(frames, None)):
                untimed = video.container in UNTIMED
                place = place + 1 if untimed else int(np.searchsorted(video.ticks, frame.pts))
            if place != wanted:
                raise ValueError(f"the frame at {video.times[wanted]:.3f} s is missing")
            graph.push(frame)
            yield np.atleast_3d(graph.pull().to_ndarray())


@contextlib.contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    """A file and its first video stream."""
    av = import_extra("av", "datasets", f"Reading {path}")
    allowed = {"protocol_whitelist": "file", "format_whitelist": CONTAINERS}
    with reading(path):
        if what := identify(require_content(path)):
            raise UsageError(f"{path} is not a video: it is {what}.")
        try:
            file = av.open(f"file:{path}", container_options=allowed)
        except av.ArgumentError as error:  # What FFmpeg says of a format that is not allowed.
            raise UsageError(f"{path} is not a self-contained video. Convert it to MP4.") from error
        with file:
            if not (stream := file.streams.video[0]).codec_context:
                raise UsageError(
                    f"{path} needs a video codec that PyAV lacks. Convert it to H.264."
                )
            yield file, stream
