"""Cameras at their real size. Frame i of the robot's has the brightness 8 i."""

import imageio.v3 as iio
import numpy as np
import pytest

import tfwm
from tests.datasets.test_lerobot import H264, TOP, write, write_video
from tests.helpers import tiny_agent
from tfwm.core.images import resample
from tfwm.datasets.dataset import cache_frames, merge, relabel, split
from tfwm.datasets.readers import parquet, video_files

SHAPE = (90, 120)
WRIST = "observation.images.wrist"


def grey(count):
    return (8 * np.arange(count)[:, None, None] * np.ones(SHAPE)).astype(np.uint8)


def robot(folder, **columns):
    """Three episodes of 8 rows, with one camera as video and one as images in the table."""
    write_video(folder / "top.mp4", frames=grey(24))
    wrist = [{"bytes": iio.imwrite("<bytes>", x, extension=".png"), "path": None} for x in grey(24)]
    columns |= {WRIST: wrist, "task_index": np.repeat([0, 1, 2], 8)}
    return write(folder, columns, (8, 8, 8), starts=[0.0, 0.8, 1.6])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return robot(tmp_path_factory.mktemp("robot"))


@pytest.fixture
def decodings(monkeypatch):
    """The number of frames and the side of each call of the video decoder."""
    calls, decode = [], video_files._decode

    def counted(video, places, pixels, side):
        calls.append((len(places), side))
        return decode(video, places, pixels, side)

    monkeypatch.setattr(video_files, "_decode", counted)
    return calls


def assert_frames_match_rows(dataset, size):
    rows = dataset.sample(4, 9, np.random.default_rng(0))
    for key in ("obs_images_top", "obs_images_wrist"):
        assert (rows[key].shape[2:4], rows[key].dtype) == (size, np.uint8)
        brightness = rows[key].reshape(4, 9, -1).mean(-1)
        np.testing.assert_array_equal(np.rint(brightness / 8), rows["obs_state"])


def test_frames_stay_in_their_files_until_they_are_sampled(folder, decodings, monkeypatch):
    monkeypatch.setattr(parquet, "IMAGE_ROWS", 2)
    dataset = tfwm.load_dataset(folder)
    assert not decodings
    assert_frames_match_rows(dataset, SHAPE)


def test_training_decodes_each_frame_once_at_the_networks_size(folder, decodings):
    dataset = tfwm.load_dataset(folder)
    for part in (dataset, *split(dataset, 0.3, seed=0), merge([dataset, dataset])):
        cached = cache_frames(part, 16)
        assert_frames_match_rows(cached, (16, 16))
        assert cached.spaces.observations["obs_images_top"].shape == (*SHAPE, 3)
    assert decodings == [(8, 16)] * 3
    assert_frames_match_rows(cache_frames(dataset, 128), SHAPE)  # They are never enlarged.


def test_cached_frames_look_as_live_ones_do_to_the_agent(tmp_path):
    blocks = np.random.default_rng(0).integers(40, 216, (4, 9, 12, 3), np.uint8)
    frames = blocks.repeat(10, 1).repeat(10, 2)
    write_video(tmp_path / "top.mp4", codec=(*H264, "-crf", "10"), frames=frames, pixels="rgb24")
    dataset = tfwm.load_dataset(write(tmp_path))
    real, cached = (
        x._table.columns["obs_images_top"][:] for x in (dataset, cache_frames(dataset, 32))
    )
    assert np.abs(resample(real, (32, 32, 3)).astype(int) - cached).mean() < 2


def test_large_depth_video_is_averaged_as_distances(tmp_path):
    codes = np.tile(np.uint16([0, 4095]), (4, 96, 48))
    lossless = ("-c:v", "libx265", "-x265-params", "lossless=1")
    write_video(tmp_path / "top.mp4", codec=lossless, frames=codes, pixels="gray12le")
    info = {"is_depth_map": True, "depth_unit": "m", "video.depth_min": 1, "video.depth_max": 7}
    dataset = tfwm.load_dataset(write(tmp_path, features={TOP: {"dtype": "video", "info": info}}))
    np.testing.assert_allclose(
        cache_frames(dataset, 16)._table.columns["obs_images_top"][:], 4, 1e-5
    )


def test_a_reward_function_sees_the_real_frames(folder, tmp_path):
    (tmp_path / "r.py").write_text("def height(o, a):\n    return len(o['images']['top'])\n")
    assert relabel(tfwm.load_dataset(folder), f"{tmp_path}/r.py:height").mean_return == 8 * 90


def test_a_policy_learns_from_two_cameras_and_follows_the_task_index(tmp_path, decodings):
    for_all = [{"bytes": iio.imwrite("<bytes>", grey(1)[0], extension=".png"), "path": None}] * 24
    write_video(tmp_path / "top.mp4", frames=0 * grey(24))
    columns = {WRIST: for_all, "task_index": np.repeat([0, 1, 2], 8), "observation.state": None}
    columns["action"] = np.repeat([[-1.0], [1.0], [0.0]], 8, axis=0).tolist()
    write(tmp_path, columns, (8, 8, 8), starts=[0.0, 0.8, 1.6])
    settings = {"lr": 1e-2, "units": 32, "predict": "action", "average": 0.9}
    agent = tiny_agent(tmp_path, "diffusion_bc", batch_size=16, diffusion=settings, updates=200)
    agent.fit(verbose=0)
    assert sum(count for count, side in decodings if side) == 24
    images = {"top": np.zeros((3, *SHAPE, 3), np.uint8), "wrist": np.zeros((3, *SHAPE), np.uint8)}
    actions, _ = agent.predict({"images": images, "task_index": [0, 1, 2]})
    np.testing.assert_allclose(actions[:, 0], [-1, 1, 0], atol=0.3)


@pytest.mark.slow
def test_a_world_model_of_large_frames_films_dreams_and_goes_online(tmp_path, caplog):
    path = robot(tmp_path, **{"next.reward": [1.0] * 24})
    agent = tiny_agent(path, video=True)
    agent.fit(updates=4, logdir=tmp_path / "run", verbose=0)
    assert list(tmp_path.glob("run/videos/open_loop*")) and "without videos" not in caplog.text
    dream = agent.as_env()
    assert dream.reset(seed=0)[0] in dream.observation_space
    agent.fit([path, dream], updates=2, steps=80, verbose=0)
    assert agent._trainer.progress.updates > 6
