"""A refusal names the true cause, wherever in a dataset the file is."""

import gzip
import io
import json
import lzma
import shutil
import zipfile
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import scipy.io
import zarr

from tests.datasets import test_readers as formats
from tests.datasets.test_hdf5 import read_weights
from tfwm.core.errors import UsageError
from tfwm.datasets.load import load_dataset

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
PAGE = "\n<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>"
CHUNK = "steps-000000000000-000000000006.npz"


def run(folder):
    return shutil.copytree(Path(__file__).with_name("episodes_v1"), folder, dirs_exist_ok=True)


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return content.getvalue()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (formats.d4rl, "data.hdf5"),
        (formats.dppo, "normalization.npz"),
        (formats.dreamer, "20241-abc-3.npz"),
        (formats.minari, "data/main_data.hdf5"),
        (formats.minari, "data/metadata.json"),
        (formats.diffusion_policy, "replay.zarr/data/state/0.0"),
        (formats.diffusion_policy, "replay.zarr/data/state/.zarray"),
        (formats.diffusion_policy, "replay.zarr/.zgroup"),
        (formats.lerobot_v2, "meta/info.json"),
        (formats.lerobot_v2, "meta/episodes.jsonl"),
        (formats.lerobot_v2, "data/1/2.parquet"),
        (formats.lerobot_v3, "meta/episodes/chunk-000/file-000.parquet"),
        (formats.lerobot_v3, "videos/observation.images.top/0/0.mp4"),
        (run, CHUNK),
    ],
)
def test_what_stands_in_for_a_file_is_named(tmp_path, caplog, write, name):
    path, file = write(tmp_path), tmp_path / name
    for content, cause in [(POINTER, "a Git LFS pointer"), (PAGE, "an HTML page")]:
        file.write_text(content)
        with pytest.raises(UsageError, match=f"{name} is {cause}"):
            load_dataset(path)
    file.unlink()
    file.symlink_to("gone")
    if name.endswith(".mp4"):  # The camera's only video, without which it is left out.
        load_dataset(path)
        assert "only links to missing files" in caplog.text
    else:
        with pytest.raises(UsageError, match=f"{name} is a link to gone"):
            load_dataset(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER.encode(), "Git LFS"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code>', "server's error message"),
        (b"Entry not found", "server's error message"),
        (gzip.compress(b"data", mtime=0), "gzip"),
        (lzma.compress(b"data"), "xz. Unpack"),
        (b"BM and CWS are magic numbers too", "text that starts 'BM"),
        (zipped("demos.hdf5"), "zip"),
        (bytes(1000), "unfinished download"),
    ],
)
@pytest.mark.parametrize("read", [load_dataset, read_weights])
def test_a_file_of_another_kind_is_named(tmp_path, read, content, cause):
    (tmp_path / "file.h5").write_bytes(content)
    with pytest.raises(UsageError, match=f"file.h5 .*{cause}"):
        read(tmp_path / "file.h5")


def matlab_7_3(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["data"] = np.zeros((3, 9))
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64")


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.mat", lambda path: scipy.io.savemat(path, {"y": [1.0]}, format="4"), "MATLAB"),
        ("a.mat", lambda path: scipy.io.savemat(path, {"y": [1.0]}), "MATLAB.*writetable"),
        ("a.mat", matlab_7_3, "MATLAB"),
        ("a.mcap", lambda path: path.write_bytes(b"\x89MCAP0\r\n\x01"), "MCAP"),
        ("a.bag", lambda path: path.write_bytes(b"#ROSBAG V2.0\n"), "ROS bag"),
        ("a.ulg", lambda path: path.write_bytes(b"ULog\x01\x12\x35\x01"), "ULog.*ulog2csv"),
    ],
)
def test_a_recording_that_is_not_read_is_named(tmp_path, name, write, cause):
    write(tmp_path / name)
    for path in (tmp_path / name, tmp_path):
        for columns in ({}, {"observation": "y", "action": "u"}):
            with pytest.raises(UsageError, match=f"{name} is .*{cause}"):
                load_dataset(path, **columns)


def test_a_zip_directory_that_hides_arrays_is_damage(tmp_path):
    path = formats.stable_baselines(tmp_path)
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"PK\x01\x02"))
    content[entry + 32] = 200  # Its comment now covers the entry of `rewards`.
    path.write_bytes(content)
    with pytest.raises(UsageError, match="damaged"):
        load_dataset(path)


@pytest.mark.parametrize("zipping", [False, True])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compressor": {"id": "novel"}}, "codec 'novel', which is not installed"),
        ({"filters": [{"id": "novel"}]}, "codec 'novel', which is not installed"),
        ({"filters": [{"id": "pickle"}]}, "Python objects"),
        ({"dtype": "|O", "filters": [{"id": "json2"}]}, "Python objects"),
    ],
)
def test_zarr_codecs_are_judged_before_use(tmp_path, zipping, changes, cause):
    path = formats.diffusion_policy(tmp_path)
    edit(path / "data/state/.zarray", **changes)
    with pytest.raises(UsageError, match=f"'data/state' in .*{cause}"):
        load_dataset(shutil.make_archive(path, "zip", path) if zipping else path)


def test_nothing_is_unpickled_even_where_numcodecs_would(tmp_path, monkeypatch):
    monkeypatch.setattr(numcodecs.pickles, "ALLOW_UNSAFE_PICKLE_DECODE", True, raising=False)
    with pytest.raises(UsageError, match="Python objects"):
        load_dataset(formats.diffusion_policy(tmp_path, compressors=numcodecs.Pickle()))


def test_zarr_3_is_read_and_the_codecs_in_its_shards_are_judged(tmp_path):
    root = zarr.open_group(tmp_path, mode="w", zarr_format=3)
    for name in ("state", "action"):
        options = {"chunks": (2, 2), "shards": (4, 2), "compressors": zarr.codecs.BloscCodec()}
        root.create_array(f"data/{name}", data=formats.OBS, **options)
    root.create_array("data/text", shape=(8,), dtype=str)[:] = np.array(["go"] * 8)
    root.create_array("meta/episode_ends", data=formats.ENDS)
    assert load_dataset(tmp_path).steps == 8
    header = tmp_path / "data/state/zarr.json"
    header.write_text(header.read_text().replace('"blosc"', '"novel"'))
    with pytest.raises(UsageError, match="codec 'novel'"):
        load_dataset(tmp_path)


def test_consolidated_metadata_cannot_add_arrays_from_elsewhere(tmp_path):
    zarr.consolidate_metadata(path := formats.diffusion_policy(tmp_path))
    shutil.copytree(path / "data/state", tmp_path / "other")
    listed = json.loads((path / ".zmetadata").read_text())["metadata"]
    listed[f"data/{tmp_path}/other/.zarray"] = listed["data/state/.zarray"]
    listed["data/../../other/.zarray"] = listed["data/state/.zarray"]
    edit(path / ".zmetadata", metadata=listed)
    assert [leaf.label for leaf in load_dataset(path).spaces.observation] == ["img", "state"]


@pytest.mark.filterwarnings("ignore:Object at img")
def test_lost_hidden_files_are_named(tmp_path, caplog):
    path = formats.diffusion_policy(tmp_path)
    (path / "data/img/.zarray").unlink()
    load_dataset(path)
    assert "Leaving out 'data/img'" in caplog.text
    (path / ".zgroup").unlink()
    with pytest.raises(UsageError, match="hidden files"):
        load_dataset(path)
