"""Video files: when each frame is shown, and the frames at chosen places."""

import contextlib
import dataclasses
import fractions
import re
import subprocess
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.rows import Array
from tfwm.data.diagnosis import identify, require_content
from tfwm.data.fields import reading
from tfwm.data.footage import Footage

# No playlists or scripts, which ffmpeg knows by their contents and follows to other files.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,nut,ivf,gif"
PIXELS = {"rgb24": (3, "u1"), "gray12le": (1, "<u2"), "gray16le": (1, "<u2")}  # Channels, type.
PACKET = re.compile(r"^0, *(-?\d+), *(-?\d+),[^,]*,[^,]*,[^,\n]*(?:, F=0x(\w+))?", re.MULTILINE)
DISCARDED = 4  # The flag of a packet that an edit list hides.
NO_TIME = -(2**63)
SEEK_FRAMES = 200  # Further ahead than this, starting again is quicker than decoding on.
SCALING = "area+accurate_rnd+full_chroma_int"  # As an agent shrinks the frames that it is given.
EARLY = 1e-5  # Seconds, so that rounding a frame's time cannot pass it.


@dataclasses.dataclass(frozen=True)
class Video:
    """A video file, with the ascending time of each frame in seconds."""

    path: Path
    height: int
    width: int
    times: Array


def probe(path: Path) -> Video:
    """Lists a file's frames without decoding them."""
    with reading(path):
        if what := identify(require_content(path)):
            raise UsageError(f"{path} is not a video: it is {what}.")
        command = [*_command(path), "-c", "copy", "-f", "framecrc", "-"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    tick = re.search(r"#tb 0: (\S+)", result.stdout)
    size = re.search(r"#dimensions 0: (\d+)x(\d+)", result.stdout)
    ticks = [
        int(decoded if int(shown) == NO_TIME else shown)
        for decoded, shown, flags in PACKET.findall(result.stdout)
        if not int(flags or "0", 16) & DISCARDED
    ]
    if result.returncode or not (tick and size and ticks):
        raise _failure(path, result.stderr)
    times = np.sort(ticks) * float(fractions.Fraction(tick[1]))
    return Video(path.absolute(), int(size[2]), int(size[1]), times)


def video_footage(video: Video, name: str, places: Array, pixels: str = "rgb24") -> Footage:
    """The frames at `places` in `video.times`."""
    channels, dtype = PIXELS[pixels]

    def decode(numbers: Array, side: int | None) -> Iterator[Array]:
        wanted = places[numbers]
        shape = (side or video.height, side or video.width, channels)
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        steps = np.diff(wanted)
        for stretch in np.split(wanted, np.flatnonzero((steps < 0) | (steps > SEEK_FRAMES)) + 1):
            with contextlib.closing(_decode(video, stretch, pixels, side, size)) as decoder:
                yield from (np.frombuffer(frame, dtype).reshape(shape) for frame in decoder)

    shape = (len(places), video.height, video.width, channels)
    return Footage(f"'{name}' in {video.path}", shape, np.dtype(dtype), decode)


def _decode(
    video: Video, places: Array, pixels: str, side: int | None, size: int
) -> Generator[bytes, None, None]:
    """The frames at ascending places, each of `size` bytes."""
    start, after = video.times[places[0]] - EARLY, places[-1] + 1
    # With both ends fixed by time, a frame that fails to decode shows as a missing one.
    end = f":end={video.times[after] - EARLY:.6f}" if after < len(video.times) else ""
    seek = ["-seek_timestamp", "1", "-noaccurate_seek", "-ss", f"{start + 2 * EARLY:.6f}"]
    scale = f",scale={side}:{side}:flags={SCALING}" if side else ""
    command = [
        *_command(video.path, *(seek if places[0] else [])),
        *("-vf", f"trim=start={start:.6f}{end}{scale}"),
        *("-fps_mode", "passthrough"),  # Otherwise frames are repeated and dropped to keep a rate.
        *("-pix_fmt", pixels, "-f", "rawvideo", "-"),
    ]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        assert process.stdout
        try:
            for step in np.diff(places, prepend=places[0] - 1):
                for _ in range(step):
                    if len(frame := process.stdout.read(size)) < size:
                        process.wait()
                        errors.seek(0)
                        raise _failure(video.path, errors.read().decode(errors="replace"))
                yield frame
        finally:
            process.kill()


def _command(path: Path, *options: str) -> list[str]:
    ffmpeg = import_extra("imageio_ffmpeg", "datasets", f"Reading {path}").get_ffmpeg_exe()
    return [
        *(ffmpeg, "-nostdin", "-v", "warning", "-copyts", "-noautorotate", *options),
        *("-protocol_whitelist", "file", "-format_whitelist", CONTAINERS),
        *("-i", f"file:{path.absolute()}", "-map", "0:v:0"),
    ]


def _failure(path: Path, errors: str) -> UsageError:
    if "not on whitelist" in errors:
        return UsageError(f"{path} is not a self-contained video. Convert it to MP4.")
    if found := re.search(r"(?i)unknown codec|no decoder found.*|decoder .* not found", errors):
        return UsageError(
            f"{path} needs a video codec that this ffmpeg lacks ({found[0]}). Set "
            "IMAGEIO_FFMPEG_EXE to an ffmpeg that has it, or convert the videos to H.264."
        )
    reason = re.sub(r"^\[.*\] ", "", errors.strip().partition("\n")[0]) or "frames are missing"
    return UsageError(
        f"Could not read {path} ({reason}). "
        "It may be truncated or damaged; download or export it again."
    )
