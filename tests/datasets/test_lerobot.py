"""What LeRobot's format allows. In every video here, frame i has the brightness 8 i."""

import dataclasses
import json
import subprocess

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Spaces
from tfwm.datasets.dataset import conform, merge, observe, select
from tfwm.datasets.load import load_dataset
from tfwm.datasets.readers import parquet
from tfwm.envs.gym_spaces import describe_spaces
from tfwm.envs.options import EnvOptions

TOP = "observation.images.top"
H264 = ("-c:v", "libx264", "-pix_fmt", "yuv420p", "-g", "7")


def write_video(path, count=30, codec=H264, frames=None, pixels="gray"):
    if frames is None:
        frames = (8 * np.arange(count)[:, None, None] * np.ones((64, 64))).astype(np.uint8)
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    source = ["-f", "rawvideo", "-pix_fmt", pixels, "-s", size, "-r", "10", "-i", "-"]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", *source, *codec, path]
    subprocess.run(command, input=frames.tobytes(), check=True, capture_output=True)


def write(folder, columns=(), lengths=(4,), starts=None, features=(), tasks=(), **info):
    """All episodes in one table. With `starts`, their offsets in the one video, it is v3."""
    ends, rows = np.cumsum(lengths), np.arange(sum(lengths), dtype=np.float32)
    table = {"observation.state": rows, "action": rows[:, None].tolist()}
    table |= {"episode_index": np.repeat(range(len(lengths)), lengths), **dict(columns)}
    (folder / "meta/episodes/0").mkdir(parents=True)
    table = pa.table({name: values for name, values in table.items() if values is not None})
    pq.write_table(table, folder / "rows.parquet", row_group_size=5)
    features = dict(features)
    if (folder / "top.mp4").exists():
        features.setdefault(TOP, {"dtype": "video"})
    index = {"episode_index": range(len(lengths)), "length": lengths}
    if starts is None:
        lines = map(json.dumps, pa.table(index).to_pylist())
        (folder / "meta/episodes.jsonl").write_text("\n".join(lines))
        lines = (json.dumps({"task_index": i, "task": text}) for i, text in enumerate(tasks))
        (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        index |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
        for prefix in ("data", f"videos/{TOP}"):
            index |= {f"{prefix}/{key}_index": [0] * len(ends) for key in ("chunk", "file")}
        index[f"videos/{TOP}/from_timestamp"] = starts
        pq.write_table(pa.table(index), folder / "meta/episodes/0/0.parquet")
        texts = {"task_index": range(len(tasks)), "__index_level_0__": tasks}
        pq.write_table(pa.table(texts), folder / "meta/tasks.parquet")
    meta = {"codebase_version": "v2.1" if starts is None else "v3.0", "features": features}
    meta |= {"fps": 10, "chunks_size": 1000, "data_path": "rows.parquet", "video_path": "top.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(meta | info))
    return folder


def recorded(dataset, key):
    """A column without the rows that stand in for final observations."""
    return dataset._table.column(key)[~dataset._table.column("is_last")]


def frame_numbers(dataset):
    return np.rint(recorded(dataset, "obs_images_top").mean(axis=(1, 2, 3)) / 8).tolist()


def labels(dataset):
    return [leaf.label for leaf in dataset.spaces.observation]


def fitted(dataset, observation):
    spaces = describe_spaces(observation, Box(-99, 99, (1,)), EnvOptions())
    return conform(dataset, spaces, "demos", "the agent")


@pytest.mark.parametrize(
    "frames", [[9, 10, 11, 12], [0, 1, 17, 29], [0, 3, 6, 9], [5, 5, 6, 6], [20, 21, 2, 3]]
)
def test_frames_are_found_by_timestamp(tmp_path, caplog, frames):
    write_video(tmp_path / "top.mp4")
    times = np.float32(frames) / 10 + [0, 0.02, -0.02, 0]
    assert frame_numbers(load_dataset(write(tmp_path, {"timestamp": times}))) == frames
    assert not caplog.text


@pytest.mark.parametrize("codec", [H264, ("-c:v", "libaom-av1", "-cpu-used", "8", "-g", "2")])
def test_episodes_that_share_a_video_count_from_their_own_offsets(tmp_path, codec):
    write_video(tmp_path / "top.mp4", codec=codec)
    times = {"timestamp": [0.2, 0.3, 0.0, 0.5, 0.1, 0.9]}
    dataset = load_dataset(write(tmp_path, times, (2, 2, 2), starts=[1.3, 0.0, 2.0]))
    assert frame_numbers(dataset) == [15, 16, 0, 5, 21, 29]


@pytest.mark.parametrize("container", ["matroska", "avi", "mpegts"])
def test_frames_are_found_in_other_containers(tmp_path, container):
    write_video(tmp_path / "top.mp4", codec=(*H264, "-f", container))
    dataset = load_dataset(write(tmp_path, {"frame_index": [22, 23, 29, 9]}))
    assert frame_numbers(dataset) == [22, 23, 29, 9]


def test_a_video_with_an_uneven_rate_is_read_by_its_own_times(tmp_path):
    dropping = ("-vf", "select='not(between(n,3,8))'", "-fps_mode", "passthrough")
    write_video(tmp_path / "top.mp4", codec=(*dropping, *H264))
    dataset = load_dataset(write(tmp_path, {"timestamp": [0.2, 0.9, 1.0, 2.0]}))
    assert frame_numbers(dataset) == [2, 9, 10, 20]


def test_without_timestamps_the_frame_index_serves(tmp_path):
    write_video(tmp_path / "top.mp4")
    dataset = load_dataset(write(tmp_path, {"frame_index": [3, 4, 8, 9]}))
    assert frame_numbers(dataset) == [3, 4, 8, 9]


def test_a_row_just_past_its_episode_gets_the_last_frame_not_the_next_episodes(tmp_path, caplog):
    write_video(tmp_path / "top.mp4", 6)
    times = {"timestamp": [0.1, 0.2, 0.3] * 2}
    dataset = load_dataset(write(tmp_path, times, (3, 3), starts=[0.0, 0.3]))
    assert frame_numbers(dataset) == [1, 2, 2, 4, 5, 5]
    assert caplog.text.count("Taking the nearest frame") == 1


def test_timestamps_far_from_the_video_are_refused_unless_the_counts_agree(tmp_path, caplog):
    write_video(tmp_path / "top.mp4", 4)
    write(tmp_path, {"timestamp": 100 + np.arange(4) / 10})
    assert frame_numbers(load_dataset(tmp_path)) == [0, 1, 2, 3]
    assert "pairing them in order" in caplog.text
    write_video(tmp_path / "top.mp4", 5)
    with pytest.raises(UsageError, match=r"top.mp4 has no frame at 100.300 s"):
        load_dataset(tmp_path)


def test_depth_video_becomes_distances_and_still_serves_an_agent_that_saw_a_picture(tmp_path):
    codes = (np.array([0, 1365, 2730, 4095])[:, None, None] * np.ones((64, 64))).astype("<u2")
    lossless = ("-c:v", "libx265", "-x265-params", "lossless=1")
    write_video(tmp_path / "top.mp4", codec=lossless, frames=codes, pixels="gray12le")
    info = {"is_depth_map": True, "depth_unit": "m", "video.pix_fmt": "gray12le"}
    info |= {"video.depth_min": 0.0, "video.depth_max": 7.0, "video.shift": 1.0}
    dataset = load_dataset(write(tmp_path, features={TOP: {"dtype": "video", "info": info}}))
    depth = recorded(dataset, "obs_images_top")
    assert depth.shape == (4, 64, 64, 1)
    np.testing.assert_allclose(depth[:, 0, 0, 0], [0, 1, 3, 7], atol=1e-5)
    older = fitted(dataset, Dict(images=Dict(top=Box(0, 255, (64, 64, 3), np.uint8))))
    np.testing.assert_allclose(
        recorded(older, "obs_images_top")[:, 0, 0, 0], [0, 85, 170, 255], 0.02
    )


def test_features_of_any_name_and_numeric_type_can_be_observed(tmp_path):
    depth = np.full((16, 16), 40_000, np.uint16)
    png = iio.imwrite("<bytes>", depth, extension=".png")
    (tmp_path / "d.png").write_bytes(png)
    columns = {
        "depth": [{"bytes": png, "path": None}, {"bytes": None, "path": "d.png"}] * 2,
        "effort": [[[1, 2], [3, 4]]] * 4,
        "in contact": [True, False] * 2,
        "state": [7.0] * 4,
        "observation.state.grip": [8.0] * 4,
        "observation.左": [1.0] * 4,
        "observation.右": [2.0] * 4,
    }
    dataset = load_dataset(write(tmp_path, columns, features={"depth": {"dtype": "image"}}))
    assert labels(dataset) == ["depth", "state", "state.grip", "右_2", "左"]
    dataset = observe(dataset, ["effort", "in contact", "state_2"])
    seen = dataset.spaces.nest_observation({k: v[2] for k, v in dataset._table.columns.items()})
    np.testing.assert_equal(
        seen,
        {
            **{"depth": depth, "effort": [[1, 2], [3, 4]], "in contact": True, "state": 2},
            **{"state_2": 7, "state.grip": 8, "左": 1, "右_2": 2},
        },
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("observation.instruction", ["go"] * 4),
        ("language", [["a", "b"]] * 4),
        ("annotation.validity", [1] * 4),
        ("next.state", [1.0] * 4),
        ("is_episode_successful", [True] * 4),
        ("intervention", [0.0] * 4),
        ("complementary_info.discrete_penalty", [0.0] * 4),
        ("action.delta", [1.0] * 4),
        ("force", [1.0, 2.0, np.nan, 3.0]),
        ("contacts", [[1], [1, 2], [], None]),
        ("observation.absent", None),
    ],
)
def test_a_feature_that_is_left_out_is_named(tmp_path, caplog, name, values):
    dataset = load_dataset(write(tmp_path, {name: values}, features={name: {"dtype": "any"}}))
    assert labels(dataset) == ["state"]
    assert f"Leaving out '{name}'" in caplog.text


def test_a_label_serves_an_agent_that_learned_from_it_and_may_be_excluded(tmp_path):
    dataset = load_dataset(write(tmp_path, {"intervention": [0.0, 1, 1, 0]}))
    older = fitted(dataset, Dict(state=Box(-9, 9, ()), intervention=Box(0, 1, ())))
    assert recorded(older, "obs_intervention").tolist() == [0, 1, 1, 0]
    assert labels(select(dataset, EnvOptions(exclude=("intervention",)))) == ["state"]


def test_a_plain_state_is_observed_where_nothing_else_is(tmp_path):
    columns = {"observation.state": None, "state": [1.0] * 4, "intervention": [0.0] * 4}
    assert labels(load_dataset(write(tmp_path, columns))) == ["state"]


@pytest.mark.parametrize(
    ("splits", "states"), [({"train": "0:1"}, [0, 1, 2]), ({"train": "0:2", "val": "2:3"}, [0, 1])]
)
def test_only_another_split_is_left_out(tmp_path, splits, states):
    dataset = load_dataset(write(tmp_path, lengths=(1, 1, 1), splits=splits))
    assert recorded(dataset, "obs_state").tolist() == states


def test_split_actions_are_joined_and_other_usual_names_are_understood(tmp_path):
    parts = {"action": None, "action.grip": [1, 0, 0, 1], "action.arm": [[0.5, 2.0]] * 4}
    dataset = load_dataset(write(tmp_path / "split", parts))
    assert list(map(str, dataset.spaces.action)) == ["arm vector [2]", "grip discrete []"]
    assert dataset._table.columns["action"][1].tolist() == [0.5, 2, 1]
    renamed = {"action": None, "actions": [[0.5, 2.0]] * 4, "reward": [2.0] * 4}
    dataset = load_dataset(write(tmp_path / "renamed", renamed))
    assert (str(dataset.spaces.action[0]), dataset.mean_return) == ("vector [2]", 8)


def test_task_index_is_a_choice_that_gives_way_to_agents_and_tasks_without_it(tmp_path):
    dataset = load_dataset(write(tmp_path, {"task_index": [0, 0, 2, 2]}, (2, 2)))
    assert dataset.spaces.observation[1].choices == (3,)
    assert recorded(dataset, "obs_task_index").tolist() == [0, 0, 2, 2]
    older = dataclasses.replace(dataset.spaces, observation=dataset.spaces.observation[:1])
    assert labels(conform(dataset, older, "demos", "the agent")) == ["state"]
    assert recorded(fitted(dataset, Box(-9, 9, (1,))), "obs").ravel().tolist() == [0, 1, 2, 3]


def test_the_index_of_a_single_task_is_there_for_an_agent_that_asks(tmp_path):
    dataset = load_dataset(write(tmp_path, {"task_index": [2] * 4}))
    assert labels(dataset) == ["state"]
    asked = fitted(dataset, Dict(state=Box(-9, 9, ()), task_index=Discrete(3)))
    assert recorded(asked, "obs_task_index").tolist() == [2] * 4


def test_extra_fields_do_not_keep_datasets_from_being_pooled(tmp_path, caplog):
    first = write(tmp_path / "a", {"task_index": [0, 0, 1, 1], "effort": [1.0] * 4}, (2, 2))
    second = write(tmp_path / "b", {"task_index": [1, 1, 4, 4]}, (2, 2))
    merged = merge([load_dataset(first), load_dataset(second)])
    assert labels(merged) == ["state", "task_index"]
    assert merged.spaces.observation[1].choices == (5,)
    assert "effort" in caplog.text


def showing(folder, *tasks, v3=False):
    """One step of each task."""
    columns, count = {"task_index": range(len(tasks))}, len(tasks)
    starts = [0.0] * count if v3 else None
    return load_dataset(write(folder, columns, [1] * count, starts, tasks=tasks))


@pytest.mark.parametrize("seed", range(8))
def test_pooled_tasks_share_a_number_just_where_they_share_a_text(tmp_path, seed):
    rng = np.random.default_rng(seed)
    groups = [rng.choice(list("abcd"), rng.integers(1, 3), False).tolist() for _ in range(3)]
    datasets = [showing(tmp_path / str(i), *x, v3=i == 1) for i, x in enumerate(groups)]
    pooled = merge([select(dataset, EnvOptions()) for dataset in datasets])
    texts = pooled.spaces.observations["obs_task_index"].categories
    numbers = recorded(pooled, "obs_task_index").tolist()
    assert [texts[number] for number in numbers] == [text for group in groups for text in group]
    assert len(set(texts)) == len(texts) and texts[: len(groups[0])] == tuple(groups[0])


def test_single_tasks_are_told_apart_unless_they_are_one_or_the_index_is_excluded(tmp_path):
    lift, again, push = (showing(tmp_path / str(i), x) for i, x in enumerate(["a", "a", "b"]))
    assert recorded(merge([lift, push]), "obs_task_index").tolist() == [0, 1]
    assert labels(merge([lift, again])) == ["state"]
    options = EnvOptions(exclude=("task_index",))
    assert labels(merge([select(x, options) for x in (lift, push)])) == ["state"]
    assert labels(merge([conform(x, lift.spaces, "it", "T") for x in (lift, push)])) == ["state"]


def test_a_dataset_without_tasks_does_not_erase_those_of_the_others(tmp_path):
    plain = load_dataset(write(tmp_path / "plain", lengths=(1,)))
    pooled = merge([showing(tmp_path / "two", "lift", "push"), plain])
    assert recorded(pooled, "obs_task_index").tolist() == [0, 1, 2]
    assert labels(merge([showing(tmp_path / "one", "lift"), plain])) == ["state"]


def test_a_stored_agent_knows_its_tasks_by_their_text(tmp_path):
    stored = json.dumps(showing(tmp_path / "a", "lift", "push").spaces.to_json())
    spaces = Spaces.from_json(json.loads(stored))
    later = conform(showing(tmp_path / "b", "push"), spaces, "demos", "the agent")
    assert recorded(later, "obs_task_index").tolist() == [1]
    with pytest.raises(UsageError, match=r"'pour', but the agent knows only \['lift', 'push'\]"):
        conform(showing(tmp_path / "c", "pour"), spaces, "demos", "the agent")


def test_rows_are_found_across_batches_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    index = {"episode_index": [2, 2, 2, 0, 0, 1, 0, 0, 1, 1, 1]}
    dataset = load_dataset(write(tmp_path, index, (4, 4, 3)))
    assert recorded(dataset, "obs_state").tolist() == [3, 4, 6, 7, 5, 8, 9, 10, 0, 1, 2]


def test_totals_that_disagree_get_a_warning(tmp_path, caplog):
    load_dataset(write(tmp_path / "right", total_episodes=1, total_frames=4))
    assert not caplog.text
    write(tmp_path / "wrong", lengths=(4, 2), total_episodes=2, total_frames=6)
    (tmp_path / "wrong/meta/episodes.jsonl").write_text('{"episode_index": 0, "length": 4}')
    assert load_dataset(tmp_path / "wrong").steps == 4
    assert "total_episodes is 2, not 1; total_frames is 6, not 4" in caplog.text
    assert "such as episode 1" in caplog.text


@pytest.mark.parametrize("starts", [None, [0.0]])
@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("template", ["../other", "meta/../../other", "FOLDER/other"])
def test_a_path_that_leads_out_of_the_folder_is_refused(tmp_path, starts, key, template):
    paths = {key: template.replace("FOLDER", str(tmp_path))}
    write(tmp_path / "set", starts=starts, features={TOP: {"dtype": "video"}}, **paths)
    with pytest.raises(UsageError, match=f"'{key}' in .* outside the dataset's folder"):
        load_dataset(tmp_path / "set")


def test_an_image_outside_the_folder_is_refused(tmp_path):
    iio.imwrite(tmp_path / "other.png", np.zeros((16, 16), np.uint8))
    images = {"observation.image": [{"bytes": b"", "path": "../other.png"}] * 4}
    with pytest.raises(UsageError, match="outside the dataset's folder"):
        load_dataset(write(tmp_path / "set", images))


def test_a_playlist_in_place_of_a_video_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4")
    (tmp_path / "top.mp4").write_text("ffconcat version 1.0\n# é\nfile other.mp4\n", "utf-8")
    with pytest.raises(UsageError, match="not a self-contained video"):
        load_dataset(write(tmp_path))


def test_an_unknown_video_codec_is_not_called_damage(tmp_path):
    write_video(video := tmp_path / "top.mp4")
    video.write_bytes(video.read_bytes().replace(b"avc1", b"zzzz"))
    with pytest.raises(UsageError, match="video codec that PyAV lacks"):
        load_dataset(write(tmp_path))


def test_a_hugging_face_cache_reads_quietly_and_other_links_are_pointed_out(tmp_path, caplog):
    snapshot, blobs = write(tmp_path / "snapshots/abc"), tmp_path / "blobs"
    blobs.mkdir()
    for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))
    assert (load_dataset(snapshot).steps, caplog.text) == (4, "")
    snapshot = snapshot.rename(tmp_path / "copy")
    assert load_dataset(snapshot).steps == 4
    assert "links that lead out of its folder" in caplog.text
    (snapshot / "rows.parquet").resolve().unlink()
    with pytest.raises(UsageError, match=r"rows.parquet is a link to .* which is missing"):
        load_dataset(snapshot)
