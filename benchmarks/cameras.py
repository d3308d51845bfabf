"""Memory and waiting time when training on a LeRobot dataset with two 480x640 video cameras.

    python benchmarks/cameras.py [--frames 100000] [--updates 10000] [--configs diffusion_bc]

Every episode links to one H.264 video of moving patterns, and is decoded on its own. Times are
wall time, or with --cpu the CPU time of this process and of ffmpeg, for a shared machine.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tfwm
from tfwm.datasets.dataset import Dataset
from tfwm.train import sources

CAMERAS = ("observation.images.top", "observation.images.wrist")
LENGTH, FPS, TASKS = 500, 30, 4


def write_dataset(folder: Path, episodes: int) -> None:
    source = ["-f", "lavfi", "-i", f"testsrc2=size=640x480:rate={FPS}", "-frames:v", str(LENGTH)]
    codec = ["-c:v", "libx264", "-preset", "veryfast", "-g", "2", "-crf", "30"]  # LeRobot's g, crf.
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *source, *codec]
    subprocess.run([*command, "-pix_fmt", "yuv420p", folder / "video.mp4"], check=True)
    rng = np.random.default_rng(0)
    for index in range(episodes):
        columns = {
            name: rng.normal(size=(LENGTH, 6)).tolist() for name in ("observation.state", "action")
        }
        columns |= {"episode_index": [index] * LENGTH, "task_index": [index % TASKS] * LENGTH}
        columns["timestamp"] = np.arange(LENGTH) / FPS
        pq.write_table(pa.table(columns), folder / f"{index}.parquet")
        for camera in CAMERAS:
            os.link(folder / "video.mp4", folder / f"{camera}-{index}.mp4")
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000}
    info |= {
        "data_path": "{episode_index}.parquet",
        "video_path": "{video_key}-{episode_index}.mp4",
    }
    info["features"] = {camera: {"dtype": "video"} for camera in CAMERAS}
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"episode_index": index, "length": LENGTH}) for index in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("\n".join(lines))


def cpu_time() -> float:
    return time.process_time() + sum(os.times()[2:4])


def time_calls(owner: Any, name: str, clock: Callable[[], float]) -> list[float]:
    """A list that gains the duration of each later call of a function."""
    durations, method = [], getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = clock()
        result = method(*arguments)
        durations.append(clock() - start)
        return result

    setattr(owner, name, timed)
    return durations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100_000, help="of each camera")
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--configs", nargs="*", default=["diffusion_bc"])
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    clock = cpu_time if args.cpu else time.perf_counter
    from tfwm.agents.assembly import Assembly

    decoding, sampling = (
        time_calls(sources, "cache_frames", clock),
        time_calls(Dataset, "sample", clock),
    )
    updating = time_calls(Assembly, "start_update", clock)
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder), args.frames // LENGTH)
        start = clock()
        data = tfwm.load_dataset(folder)
        loading = clock() - start
        tfwm.Agent(data, args.configs, holdout=0).fit(data, updates=args.updates, verbose=0)
        total = clock() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    sample, update = np.median(sampling), np.median(updating)
    print(f"{data.steps:,} frames of each camera, {args.updates:,} updates")
    print(f"peak memory  {peak / 1e9:.2f} GB")
    print(f"loading      {loading:.1f} s")
    print(f"decoding     {sum(decoding):.1f} s, {1000 * sum(decoding) / data.steps:.2f} ms a step")
    print(f"a batch      {1000 * sample:.1f} ms to sample, {1000 * update:.1f} ms to learn from")
    print(f"waiting      {sample / (sample + update):.1%} of each update,", end=" ")
    print(f"{(loading + sum(decoding) + sum(sampling)) / total:.1%} of all {total:.0f} s")


if __name__ == "__main__":
    main()
