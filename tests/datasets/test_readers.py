"""The same three episodes in every format: two time out after 3 steps, one terminates after 2."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys

import h5py
import imageio.v3 as iio
import imageio_ffmpeg
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tfwm.cli.data import info
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf
from tfwm.datasets.dataset import conform, observe
from tfwm.datasets.load import load_dataset

LENGTHS = np.array([3, 2, 3])
ENDS = np.cumsum(LENGTHS)
SPANS = [slice(end - length, end) for end, length in zip(ENDS, LENGTHS, strict=True)]
OBS = np.array([0, 1, 2, 10, 11, 20, 21, 22], np.float32)[:, None].repeat(2, axis=1)
ALL_OBS = np.insert(OBS, ENDS, OBS[ENDS - 1] + 1, axis=0)
ACTIONS = (OBS[:, :1] + 1) / 32
REWARDS = OBS[:, 0] + 100
IS_END = np.isin(np.arange(8), ENDS - 1)
TERMINALS = np.arange(8) == 4


def frames(obs):
    return (obs[:, 0, None, None, None] * np.full((32, 32, 3), 10)).astype(np.uint8)


def with_final(span):
    return np.concatenate([OBS[span], OBS[span][-1:] + 1])


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update({name: array for name, array in arrays.items() if array is not None})
    return path


def npz(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


def d4rl(folder, **changes):
    arrays = {
        "observations": OBS,
        "next_observations": OBS + 1,
        "actions": ACTIONS,
        "rewards": REWARDS[:, None],
        "terminals": TERMINALS * 1.0,
        "timeouts": IS_END & ~TERMINALS,
        "metadata/algorithm": "sac",
    }
    return hdf5(folder / "data.hdf5", arrays | changes)


def d4rl_flagging_every_end(folder):
    return d4rl(folder, timeouts=None, terminals=IS_END)


def d4rl_not_flagging_timeouts(folder):
    return d4rl(folder, timeouts=None)


def d3rlpy_0(folder):
    arrays = {
        "observations": ALL_OBS,
        "actions": np.insert(ACTIONS, ENDS, 99, axis=0),
        "rewards": np.insert(REWARDS, ENDS - LENGTHS, 0),
        "terminals": np.arange(11) == 6,
        "episode_terminals": np.isin(np.arange(11), [3, 6, 10]),
        "discrete_action": False,
    }
    return hdf5(folder / "data.h5", arrays)


def d3rlpy_1(folder):
    arrays = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS, "version": "1.0"}
    return hdf5(folder / "data.h5", arrays | {"terminals": TERMINALS, "episode_terminals": IS_END})


def d3rlpy_2(folder):
    arrays = {"version": "2.1", "num_episodes": 3}
    for i, span in enumerate(SPANS):
        arrays |= {f"observations_{i}": OBS[span], f"actions_{i}": ACTIONS[span]}
        arrays |= {f"rewards_{i}": REWARDS[span, None], f"terminated_{i}": i == 1}
    return hdf5(folder / "data.h5", arrays)


def minari(folder, **changes):
    def box(dtype, shape, low, high):
        low, high = (np.full(shape, end).tolist() for end in (low, high))
        return {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}

    members = [box("float32", [2], -np.inf, np.inf), {"type": "Discrete", "n": 24, "start": 0}]
    fields = {
        "arm": {"type": "Tuple", "subspaces": members},
        "camera": box("uint8", [32, 32, 3], 0, 255),
        "mission": {"type": "Text"},
    }
    metadata = {
        "observation_space": json.dumps({"type": "Dict", "subspaces": fields}),
        "action_space": json.dumps(box("float32", [1], -2, 2)),
    }
    (folder / "data").mkdir()
    (folder / "data/metadata.json").write_text(json.dumps(metadata | changes))
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        for number, span in zip((0, 9, 10), SPANS, strict=True):
            episode, obs = file.create_group(f"episode_{number}"), with_final(span)
            episode.update(actions=ACTIONS[span], rewards=REWARDS[span])
            episode.update(terminations=TERMINALS[span], truncations=(IS_END & ~TERMINALS)[span])
            seen = episode.create_group("observations")
            seen.update({"arm/_index_0": obs, "arm/_index_1": obs[:, 0].astype(int)})
            seen["mission"] = [b"go"] * len(obs)
            camera = seen.create_dataset("camera", len(obs), h5py.vlen_dtype(np.uint8))
            for row, frame in enumerate(frames(obs)):
                jpeg = iio.imwrite("<bytes>", frame, extension=".jpg")
                camera[row] = np.frombuffer(jpeg, np.uint8)
    return folder


def robomimic(folder, **masks):
    arrays = {f"mask/{name}": names for name, names in masks.items()}
    for number, span in zip((0, 9, 10), SPANS, strict=True):
        demo = {"actions": ACTIONS, "rewards": REWARDS, "dones": OBS[:, 0] > 0, "states": OBS * 7}
        demo |= {"obs/arm": OBS, "obs/camera": frames(OBS)}
        demo |= {"next_obs/arm": OBS + 1, "next_obs/camera": frames(OBS + 1)}
        arrays |= {f"data/demo_{number}/{name}": array[span] for name, array in demo.items()}
    return hdf5(folder / "demos.hdf5", arrays)


def aloha(folder, encode=lambda images: images, **more):
    for number, span in zip((0, 9, 10), SPANS, strict=True):
        arrays = {"observations/qpos": OBS[span], "action": ACTIONS[span]}
        arrays["observations/images/top"] = encode(frames(OBS[span]))
        arrays |= {name: array[span] for name, array in more.items()}
        hdf5(folder / f"episode_{number}.hdf5", arrays)
    return folder


def dreamer(folder, actions=ACTIONS, version=2, **more):
    for i, span in enumerate(SPANS):
        obs, is_terminal = with_final(span), np.insert(TERMINALS[span], 0, False)
        flags = {"is_first": np.arange(len(obs)) == 0, "is_terminal": is_terminal}
        npz(
            folder / f"2024{i}-abc-3.npz",
            arm=obs.astype(np.float16),
            image=frames(obs),
            action=np.insert(actions[span], 0, 0, axis=0),
            reward=np.insert(REWARDS[span], 0, 0).astype(np.float16),
            log_success=obs,
            **{name: obs * scale for name, scale in more.items()},
            **(flags if version == 2 else {"discount": 1.0 - is_terminal}),
        )
    return folder


def dreamer_v1(folder):
    return dreamer(folder, version=1)


def dppo(folder, **changes):
    npz(
        folder / "normalization.npz",
        **{"obs_min": [0, 0], "obs_max": [32, 32], "action_min": [0], "action_max": [2]},
    )
    arrays = {"states": OBS / 16 - 1, "actions": ACTIONS - 1, "images": frames(OBS)}
    arrays |= {"rewards": REWARDS, "terminals": TERMINALS, "traj_lengths": LENGTHS}
    return npz(folder / "train.npz", **arrays | changes)


def stable_baselines(folder, **changes):
    arrays = {"obs": np.asfortranarray(OBS), "actions": ACTIONS, "rewards": REWARDS}
    return npz(folder / "expert.npz", episode_starts=np.roll(IS_END, 1), **arrays | changes)


def imitation(folder, **changes):
    arrays = {"obs": ALL_OBS, "acts": ACTIONS, "rews": REWARDS, "indices": ENDS[:-1]}
    arrays |= {"terminal": [True] * 3, "infos": np.array([Explosive()] * 8)}
    return npz(folder / "final.npz", **arrays | changes)


def diffusion_policy(folder, ends=ENDS, **codecs):
    root = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=2)
    arrays = {"state": OBS, "action": ACTIONS, "reward": REWARDS, "img": frames(OBS + 1) - 0.0}
    for name, array in arrays.items():
        root.create_array(f"data/{name}", data=array, **codecs)
    root.create_array("meta/episode_ends", data=np.array(ends))
    return folder / "replay.zarr"


def lerobot(folder, version):
    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    def video(name, images):
        writer = imageio_ffmpeg.write_frames(place(name), (32, 32), fps=30, quality=10)
        for frame in (None, *images):
            writer.send(frame)
        writer.close()

    stills = [{"bytes": iio.imwrite("<bytes>", frame, extension=".png")} for frame in frames(OBS)]
    table = pa.table(
        {
            "observation.state": OBS.tolist(),
            "observation.images.wrist": stills,
            "action": pa.array(ACTIONS.tolist(), pa.list_(pa.float32(), 1)),
            "episode_index": np.repeat(range(3), LENGTHS),
            "next.reward": REWARDS,
            "next.done": IS_END,
            "next.truncated": IS_END & ~TERMINALS,
        }
    )
    top = "observation.images.top"
    types = {top: "video", "observation.images.lost": "video", "observation.images.wrist": "image"}
    meta = {"codebase_version": version, "fps": 30, "chunks_size": 2}
    meta["features"] = {key: {"dtype": dtype} for key, dtype in types.items()}
    if version < "v3":
        meta["data_path"] = "data/{episode_chunk}/{episode_index}.parquet"
        meta["video_path"] = "videos/{episode_chunk}/{video_key}/{episode_index}.mp4"
        lines = [{"episode_index": i, "length": int(n)} for i, n in enumerate(LENGTHS)]
        place("meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
        for i, span in enumerate(SPANS):
            pq.write_table(table[span], place(f"data/{i // 2}/{i}.parquet"))
            video(f"videos/{i // 2}/{top}/{i}.mp4", frames(OBS[span]))
    else:
        meta["data_path"] = "data/{chunk_index}/{file_index}.parquet"
        meta["video_path"] = "videos/{video_key}/{chunk_index}/{file_index}.mp4"
        index = {"episode_index": range(3), "dataset_from_index": ENDS - LENGTHS}
        index["dataset_to_index"] = ENDS
        for prefix in ("data", f"videos/{top}", "videos/observation.images.lost"):
            index |= {f"{prefix}/chunk_index": [0] * 3, f"{prefix}/file_index": [0] * 3}
            index[f"{prefix}/from_timestamp"] = (ENDS - LENGTHS) / 30
        pq.write_table(pa.table(index), place("meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(table, place("data/0/0.parquet"))
        video(f"videos/{top}/0/0.mp4", frames(OBS))
    place("meta/info.json").write_text(json.dumps(meta))
    return folder


def lerobot_v2(folder):
    return lerobot(folder, "v2.1")


def lerobot_v3(folder):
    return lerobot(folder, "v3.0")


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded.",)


# The writer, the observation's fields, and whether final observations and terminations are kept.
FORMATS = [
    (d4rl, [""], True, True),
    (d4rl_flagging_every_end, [""], True, True),
    (d4rl_not_flagging_timeouts, [""], True, True),
    (d3rlpy_0, [""], True, True),
    (d3rlpy_1, [""], False, True),
    (d3rlpy_2, [""], False, True),
    (minari, ["arm/0", "arm/1", "camera"], True, True),
    (robomimic, ["arm", "camera"], True, False),
    (dreamer, ["arm", "image"], True, True),
    (dreamer_v1, ["arm", "image"], True, True),
    (dppo, ["images", "states"], False, True),
    (stable_baselines, [""], False, True),
    (imitation, [""], True, True),
    (diffusion_policy, ["img", "state"], False, False),
    (lerobot_v2, ["images/top", "images/wrist", "state"], False, True),
    (lerobot_v3, ["images/top", "images/wrist", "state"], False, True),
]


@pytest.mark.parametrize(("write", "fields", "has_final", "terminates"), FORMATS)
def test_every_format_gives_the_same_rows(tmp_path, write, fields, has_final, terminates):
    dataset = load_dataset(write(tmp_path))
    assert write.__name__.startswith(dataset.format)
    assert [leaf.label for leaf in dataset.spaces.observation] == fields
    assert dataset.spaces.episode_length == 3
    rows = dataset._table.columns
    seen = np.insert(OBS[:, 0], ENDS, OBS[ENDS - 1, 0] + has_final)
    for key, leaf in dataset.spaces.observations.items():
        values = rows[key].reshape(11, -1)[:, -1]
        if leaf.kind == "image":
            assert values.dtype == np.uint8
            values = np.rint(values / 10) - (write is diffusion_policy)
        np.testing.assert_allclose(values, seen, atol=1e-5)
    starts = ENDS - LENGTHS
    np.testing.assert_allclose(rows["action"], np.insert(ACTIONS, starts, 0, axis=0), atol=1e-5)
    np.testing.assert_equal(rows["reward"], np.insert(REWARDS, starts, 0))
    flagged = {key: np.flatnonzero(rows[key]).tolist() for key in rows if key.startswith("is_")}
    assert flagged == {
        "is_first": [0, 4, 7],
        "is_last": [3, 6, 10],
        "is_terminal": [6] if terminates else [],
        "is_padding": [] if has_final else [3, 10] if terminates else [3, 6, 10],
    }


def labels(dataset):
    return [leaf.label for leaf in dataset.spaces.observation]


def test_aloha_is_read_as_a_folder_or_an_episode(tmp_path):
    dataset = load_dataset(aloha(tmp_path))
    rows, seen = dataset._table.columns, np.insert(OBS[:, 0], ENDS, OBS[ENDS - 1, 0])
    assert (dataset.format, labels(dataset)) == ("aloha", ["images/top", "qpos"])
    np.testing.assert_equal(rows["obs_qpos"][:, 0], seen)
    np.testing.assert_equal(rows["obs_images_top"][:, 5, 5, 0], seen * 10)
    np.testing.assert_equal(rows["action"], np.insert(ACTIONS, ENDS - LENGTHS, 0, axis=0))
    assert not (dataset.has_rewards or rows["is_terminal"].any())
    assert load_dataset(tmp_path / "episode_9.hdf5").steps == 2


def test_mobile_aloha_has_padded_jpegs_from_opencv_and_a_base_action(tmp_path):
    def encode(images):
        swapped = np.full((72, 96, 3), [0, 100, 200], np.uint8)
        jpeg = iio.imwrite("<bytes>", swapped, extension=".jpg").ljust(4000, b"\0")
        return np.tile(np.frombuffer(jpeg, np.uint8), (len(images), 1))

    table = load_dataset(aloha(tmp_path, encode, base_action=-OBS))._table
    assert list(table.cameras) == ["obs_images_top"]
    np.testing.assert_allclose(table.columns["obs_images_top"][5][9, 9], [200, 100, 0], atol=3)
    assert table.columns["action"][5].tolist() == [11 / 32, -10, -10]


@pytest.mark.parametrize(
    ("masks", "firsts"),
    [
        ({"train": [b"demo_10", b"demo_0"], "valid": [b"demo_9"]}, [0, 20]),
        ({"valid": [b"demo_0"]}, [10, 20]),
        ({"better": [b"demo_0"]}, [0, 10, 20]),
    ],
)
def test_robomimic_is_read_without_its_validation_split(tmp_path, masks, firsts):
    rows = load_dataset(robomimic(tmp_path, **masks))._table.columns
    assert rows["obs_arm"][rows["is_first"], 0].tolist() == firsts


@pytest.mark.parametrize(
    ("more", "observed"),
    [
        ({"physics": 2, "observation": 1, "skill": 1}, ["observation"]),
        ({"semantic": 2, "ainventory_health": 1, "achievement_eat_cow": 1}, ["image"]),
        ({"success": 2, "done": 1, "physics": 1}, ["arm", "image"]),
    ],
    ids=["ExORL", "Crafter", "labels"],
)
def test_dreamer_infos_are_observed_only_on_request(tmp_path, caplog, more, observed):
    dataset, info = load_dataset(dreamer(tmp_path, **more)), next(iter(more))
    assert labels(dataset) == observed and f"'{info}'" in caplog.text
    asked = observe(dataset, [info])
    assert labels(asked) == sorted([info, *observed])
    for widened in (asked, conform(dataset, asked.spaces, "episodes", "the agent")):
        np.testing.assert_equal(widened._table.columns[f"obs_{info}"], ALL_OBS * 2)
    with pytest.raises(UsageError, match=f"Did you mean '{info}'"):
        observe(dataset, [info[:-1]])


def test_labels_in_a_zarr_store_are_not_observations(tmp_path):
    root = zarr.open_group(path := diffusion_policy(tmp_path), mode="a")
    for name in ("success", "dones", "next_state", "timestamp", "robot0_demo_end_pose"):
        root.create_array(f"data/{name}", data=OBS)
    assert labels(load_dataset(path)) == ["img", "state"]


def unflag_last_row(file, name):
    with h5py.File(file, "r+") as opened:
        opened[name][-1] = False


def test_each_format_leaves_an_unfinished_episode_out_of_the_mean_return(tmp_path):
    finished = REWARDS[:5].sum() / 2
    unflag_last_row(minari(tmp_path) / "data/main_data.hdf5", "episode_10/truncations")
    assert load_dataset(tmp_path).mean_return == finished
    assert load_dataset(imitation(tmp_path, terminal=[True, True, False])).mean_return == finished
    unflag_last_row(path := d4rl(tmp_path), "timeouts")
    assert load_dataset(path).mean_return == pytest.approx(887 / 3)  # It reached the time limit.
    # d3rlpy flags a file's last row, here one step into an episode of three.
    ends = np.isin(range(7), [2, 5, 6])
    arrays = {"observations": OBS[:7], "actions": ACTIONS[:7], "rewards": np.ones(7)}
    arrays |= {"terminals": np.zeros(7), "episode_terminals": ends, "version": "1.0"}
    assert load_dataset(hdf5(tmp_path / "cut.h5", arrays)).mean_return == 3


def test_minari_declares_its_spaces(tmp_path):
    spaces = load_dataset(minari(tmp_path) / "data/main_data.hdf5").spaces
    assert (spaces.action[0].low, spaces.action[0].high) == ((-2,), (2,))
    assert spaces.observation[1] == Leaf(("arm", 1), "discrete", (), "int64", (0,), (23,))


def test_dreamer_actions_take_a_tasks_units_once(tmp_path):
    dataset = load_dataset(dreamer(tmp_path))
    leaf = Leaf((), "vector", (1,), "float32", (0.0,), (64.0,))
    spaces = dataclasses.replace(dataset.spaces, action=(leaf,))
    for _ in range(2):
        dataset = conform(dataset, spaces, "episodes", "the task")
        assert dataset._table.columns["action"][:5, 0].tolist() == [0, 33, 34, 35, 0]


def test_dreamer_one_hot_actions_are_choices(tmp_path):
    dataset = load_dataset(dreamer(tmp_path, np.eye(4)[np.arange(8) % 3]))
    assert dataset.spaces.action == (Leaf((), "discrete", (), "int64", (0,), (3,)),)

    def fitted(low, high):
        leaf = Leaf((), "discrete", (), "int64", (low,), (high,))
        return conform(dataset, dataclasses.replace(dataset.spaces, action=(leaf,)), "it", "T")

    assert fitted(5, 8)._table.columns["action"][:5, 0].tolist() == [0, 5, 6, 7, 0]
    with pytest.raises(UsageError, match=r"of 0..3.*of 0..5"):
        fitted(0, 5)


def test_an_absurd_dreamer_action_does_not_change_the_units_of_the_rest(tmp_path):
    dataset = load_dataset(dreamer(tmp_path, np.where(TERMINALS[:, None], 1e30, ACTIONS)))
    assert (dataset.spaces.action[0].low, dataset.spaces.action[0].high) == ((-1,), (1,))
    assert dataset._table.normalized_actions


@pytest.mark.parametrize(("write", "end"), [(d3rlpy_0, 6), (d3rlpy_1, 4)])
def test_only_episode_terminals_ends_a_d3rlpy_episode(tmp_path, caplog, write, end):
    expected = load_dataset(path := write(tmp_path))._table.columns
    for row, warns in [(end - 1, False), (0, True)]:
        with h5py.File(path, "r+") as file:
            file["terminals"][row] = True
        np.testing.assert_equal(load_dataset(path)._table.columns, expected)
        assert ("Ignoring 1 'terminals'" in caplog.text) == warns


def test_repeated_d4rl_terminals_get_a_warning(tmp_path, caplog):
    assert load_dataset(d4rl(tmp_path, terminals=np.isin(range(8), [3, 4]))).episodes == 4
    assert "directly follow another" in caplog.text


def test_a_zipped_zarr_reads_like_its_folder(tmp_path):
    archive = shutil.make_archive(tmp_path / "replay.zarr", "zip", diffusion_policy(tmp_path))
    assert load_dataset(archive).mean_return == pytest.approx(887 / 3)


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (d4rl, {"rewards": REWARDS[1:]}, r"'rewards' in .*data.hdf5 has 7 rows.* 8"),
        (d4rl, {"timeouts": IS_END[1:]}, r"'timeouts' in .*data.hdf5 has 7 rows"),
        (d4rl, {"actions": None}, r"data.hdf5 has no field 'actions'"),
        (d4rl, {"actions": ACTIONS * np.nan}, r"'actions' in .*data.hdf5 holds nan in row 0"),
        (dppo, {"traj_lengths": [3, 3, 3]}, "8 rows, but 'traj_lengths' calls for 9"),
        (dppo, {"traj_lengths": [9, -1]}, r"'traj_lengths' in .*train.npz gives"),
        (dppo, {"actions": OBS}, r"'action_min' .* \[1\].* 'actions' .* \[2\]"),
        (imitation, {"obs": OBS}, r"'obs' in .*final.npz has 8 rows.* 11"),
        (imitation, {"indices": [5, 3]}, r"'indices' in .*final.npz gives"),
        (imitation, {"obs": np.array([Explosive()] * 11)}, "'obs' .* must hold numbers"),
        (stable_baselines, {"obs": ["a.png"] * 8}, "'obs' .* names of image files"),
        (diffusion_policy, {"ends": [3, 5]}, "8 rows, but 'meta/episode_ends' calls for 5"),
        (diffusion_policy, {"compressors": numcodecs.Pickle()}, "replay.zarr .*pickle"),
        (minari, {"data_format": "arrow"}, r"'data_format' in .*metadata.json is 'arrow'"),
        (minari, {"action_space": "{"}, r"the spaces in .*metadata.json"),
    ],
)
def test_bad_fields_are_named(tmp_path, write, changes, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (d4rl, "data.hdf5"),
        (imitation, "final.npz"),
        (dreamer, "20241-abc-3.npz"),
        (minari, "data/metadata.json"),
        (diffusion_policy, "replay.zarr/data/state/0.0"),
        (lerobot_v3, "data/0/0.parquet"),
        (lerobot_v3, "videos/observation.images.top/0/0.mp4"),
    ],
)
def test_a_truncated_file_is_named(tmp_path, write, name):
    path, file = write(tmp_path), tmp_path / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    named = "'data/state' in .*replay.zarr" if write is diffusion_policy else name
    with pytest.raises(UsageError, match=f"{named}.*truncated"):
        load_dataset(path)


def test_episodes_must_be_alike(tmp_path):
    dreamer(tmp_path)
    npz(tmp_path / "20249-abc-1.npz", arm=OBS[:2], action=ACTIONS[:2], reward=REWARDS[:2])
    with pytest.raises(UsageError, match=r"'image' .* no counterpart .*20249-abc-1.npz"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (b"step,reward\n", "neither HDF5 nor .npz"),
        (pickle.dumps(Explosive()), "is a pickle"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "demos.h5").write_bytes(content)
    with pytest.raises(UsageError, match=f"demos.h5.*{message}"):
        load_dataset(tmp_path / "demos.h5")


def test_unknown_fields_and_folders_say_what_is_there(tmp_path):
    with pytest.raises(UsageError, match="holds no dataset"):
        load_dataset(tmp_path)
    with pytest.raises(UsageError, match=r"weights.npz \(kernel, bias\)"):
        load_dataset(npz(tmp_path / "weights.npz", kernel=OBS, bias=OBS))
    with pytest.raises(UsageError, match=r"Name one of them, such as .*weights.npz"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**12, 2), "declares"), ((8, 10**10), "declares"), ((10**7, 10**7), "needs 400,000.0 GB")],
)
def test_an_absurd_declared_size_is_refused_unread(tmp_path, shape, message):
    with h5py.File(tmp_path / "huge.hdf5", "w") as file:
        file.create_dataset("observations", shape, "float32", chunks=(1, 2))
        for name in ("actions", "terminals", "timeouts"):
            file.create_dataset(name, shape[:1], "uint8", chunks=True)
    with pytest.raises(UsageError, match=f"'observations' in .*huge.hdf5 {message}"):
        load_dataset(tmp_path / "huge.hdf5")


def test_info_prints_one_json_object_or_a_table(tmp_path, capsys):
    path = str(dreamer(tmp_path))
    assert info(path, as_json=True) == 0
    assert json.loads(capsys.readouterr().out) == {
        "format": "dreamer",
        "episodes": 3,
        "steps": 8,
        "mean_return": pytest.approx(887 / 3),
        "episode_length": 3,
        "observation": {
            "arm": {"kind": "vector", "shape": [2], "dtype": "float32"},
            "image": {"kind": "image", "shape": [32, 32, 3], "dtype": "uint8"},
        },
        "action": {
            "action": {"kind": "vector", "shape": [1], "dtype": "float32", "low": [-1], "high": [1]}
        },
    }
    info(path, as_json=False)
    assert "mean return  295.667\n" in capsys.readouterr().out


def test_readers_import_no_heavy_library_until_it_is_needed():
    heavy = {"tensorflow", "h5py", "zarr", "pyarrow", "av"}
    code = f"import sys, tfwm.cli.data; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
