"""Videos of the policy, and of the model's predictions beside the truth. Frames are uint8 RGB."""

from pathlib import Path
from typing import TYPE_CHECKING

import imageio.v3 as imageio
import numpy as np
from PIL import Image

from tfwm.core.errors import UsageError, import_extra
from tfwm.core.files import atomic_write
from tfwm.core.rows import Array, Rows, index_rows
from tfwm.datasets.dataset import Dataset
from tfwm.envs.frames import observed_frame
from tfwm.envs.group import EnvGroup
from tfwm.replay.buffer import Replay

if TYPE_CHECKING:
    from tfwm.agents.imagination import Imagination

FPS = 25
MOST_FRAMES = 1000
LONGEST_SIDE = 256
SEQUENCES, OBSERVED, LENGTH = 6, 5, 25


class Camera:
    """Films the first episode of an evaluation. Pass it as `watch`."""

    def __init__(self, group: EnvGroup, *, on: bool) -> None:
        self.group, self.on = group, on
        self.frames: list[Array] = []

    def __call__(self, episode: int) -> None:
        wanted = self.on and episode == 0 and len(self.frames) < MOST_FRAMES
        if not wanted or (frame := self.group.render()) is None:
            return
        image = Image.fromarray(frame)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        self.frames.append(np.asarray(image))

    def insist(self, episode: int) -> None:
        """As a call, but gives up at once if there is nothing to film."""
        self(episode)
        if self.on and not self.frames:
            raise UsageError(
                "The environment cannot render, so there is no video. Give it a render method, "
                'and make it with render_mode="rgb_array".'
            )


def open_loop_video(
    imagination: "Imagination", data: Dataset | Replay, rng: np.random.Generator
) -> Array:
    """[T, 3 * H, SEQUENCES * W, 3]: the truth above the prediction above their difference.

    The model sees the first `OBSERVED` frames, and after that only the actions.
    """
    rows = data.sample(4 * SEQUENCES, LENGTH, rng)
    fewest_resets = np.argsort(rows["is_first"][:, 1:].sum(1), kind="stable")[:SEQUENCES]
    rows = index_rows(rows, fewest_resets)

    def side_by_side(windows: Rows) -> Array:
        cells = np.ndindex(SEQUENCES, LENGTH)
        frames = np.array([observed_frame(data.spaces, index_rows(windows, at)) for at in cells])
        return np.concatenate(np.split(frames, SEQUENCES), 2)

    truth, model = side_by_side(rows), side_by_side(imagination.open_loop(rows, OBSERVED, rng))
    error = (model.astype(np.int16) - truth + 255) // 2
    return np.concatenate([truth, model, error.astype(np.uint8)], 1)


def encode_gif(frames: Array | list[Array]) -> bytes:
    return imageio.imwrite(
        "<bytes>", np.asarray(frames), extension=".gif", duration=1000 / FPS, loop=0
    )


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"The video {path} must end in .gif or .mp4.")
    if path.suffix.lower() == ".mp4":
        import_extra("imageio_ffmpeg", "video", "Writing MP4")


def write_video(path: Path, frames: list[Array]) -> None:
    if path.suffix.lower() == ".gif":
        content = encode_gif(frames)
    else:
        options = {"extension": ".mp4", "plugin": "FFMPEG", "fps": FPS, "macro_block_size": 2}
        content = imageio.imwrite("<bytes>", np.asarray(frames), **options)  # type: ignore[call-overload]
    with atomic_write(path) as file:
        file.write(content)
