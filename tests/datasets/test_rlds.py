"""RLDS, in files that TensorFlow's own writer makes."""

import json
import zlib

import imageio.v3 as iio
import numpy as np
import pytest
import tensorflow as tf

from tfwm import UsageError, load_dataset
from tfwm.datasets.dataset import cache_frames, merge

SHARD = "arm-train.tfrecord-00000-of-00002"


def tensor(dtype, *shape, kind="tensor", **more):
    return {kind: {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, **more}}


def group(**features):
    return {"featuresDict": {"features": features}}


STEP = group(
    observation=group(
        image=tensor("uint8", 80, 96, 3, kind="image"),
        depth=tensor("float32", 16, 16, 1, kind="image"),
        joints=tensor("float64", 2, encoding="zlib"),
        instruction={"text": {}},
    ),
    action=group(move=tensor("float32", 2), grip=tensor("int32")),
    language_embedding=tensor("float32", 3),
    reward=tensor("float32"),
    is_last=tensor("bool"),
    is_terminal=tensor("bool"),
)


def example(first, is_last, is_terminal, rewards=(1, 2, 10), invalid=0):
    """Three steps, whose every value follows from their numbers."""
    steps, Feature = range(first, first + 3), tf.train.Feature

    def pngs(images):
        return [iio.imwrite("<bytes>", image, extension=".png") for image in images]

    strings = {
        "observation/image": pngs(np.full((80, 96, 3), i, np.uint8) for i in steps),
        "observation/depth": pngs(np.full((16, 16, 1), i / 2, "<f4").view("u1") for i in steps),
        "observation/joints": [zlib.compress(np.float64([i, -i]).tobytes()) for i in steps],
        "observation/instruction": [b"go"] * 3,
    }
    floats = {"action/move": np.repeat(steps, 2), "language_embedding": [0.5] * 9}
    floats["reward"] = rewards
    integers = {"action/grip": [0, 1, 0], "is_last": [0, 0, is_last]}
    integers["is_terminal"] = [0, 0, is_terminal]
    features = {key: Feature(bytes_list={"value": x}) for key, x in strings.items()}
    features |= {key: Feature(float_list={"value": x}) for key, x in floats.items()}
    features |= {key: Feature(int64_list={"value": x}) for key, x in integers.items()}
    features = {f"steps/{key}": feature for key, feature in features.items()}
    features["invalid"] = Feature(int64_list={"value": [invalid]})
    return tf.train.Example(features={"feature": features}).SerializeToString()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "1.0.0").mkdir()
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": STEP}})))
    splits = [{"name": "train", "shardLengths": ["3", "3"]}, {"name": "val"}]
    (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    with tf.io.TFRecordWriter(str(folder / SHARD)) as writer:
        for arguments in ((0, 1, 1), (10, 1, 0), (20, 0, 0)):
            writer.write(example(*arguments))
    with tf.io.TFRecordWriter(str(folder / "arm-val.tfrecord-00000-of-00001")) as writer:
        writer.write(example(50, 1, 0))
    return folder


def test_steps_become_rows_and_the_last_holds_the_final_observation(folder, caplog):
    dataset = load_dataset(folder.parent)
    rows, steps = dataset._table.columns, np.array([0, 1, 2, 10, 11, 12, 20, 21, 22, 22])
    assert (dataset.format, dataset.episodes, dataset.steps) == ("rlds", 3, 7)
    np.testing.assert_array_equal(rows["obs_joints"], np.stack([steps, -steps], 1))
    np.testing.assert_array_equal(rows["obs_depth"][:, 3, 3, 0], steps / 2)
    np.testing.assert_array_equal(rows["obs_image"][:][:, 79, 95, 0], steps)
    small = cache_frames(dataset, 16)._table.columns["obs_image"][:]
    np.testing.assert_array_equal(small[:, 15, 15, 0], steps)
    assert rows["action"][3:6].tolist() == [[0, 0, 0], [0, 10, 10], [1, 11, 11]]
    assert rows["reward"].tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 2, 10]
    assert [np.flatnonzero(rows[x]).tolist() for x in ("is_terminal", "is_padding")] == [[2], [9]]
    assert dataset.mean_return == 3  # The third episode has no last step.
    assert "obs_language_embedding" in dataset.spaces.observations
    assert "'steps/observation/instruction'" in caplog.text and "1 of its 2 shards" in caplog.text


def rewrite(folder, *examples, **step):
    steps = {"sequence": {"feature": group(**STEP["featuresDict"]["features"] | step)}}
    (folder / "features.json").write_text(json.dumps(group(steps=steps)))
    with tf.io.TFRecordWriter(str(folder / SHARD)) as writer:
        for content in examples:
            writer.write(content)
    return load_dataset(folder)


@pytest.mark.parametrize(
    ("description", "stored", "read"),
    [
        ("", [0, 0, 1], [0, 0]),
        ("Reward if provided, 1 on final step for demos.", [0, 0, 1], [0, 1]),
        ("Reward if provided, 1 on final step for demos.", [1, 1, 1], [1, 1]),
    ],
)
def test_the_last_reward_counts_only_where_it_is_declared(folder, description, stored, read):
    reward = tensor("float32") | {"description": description}
    dataset = rewrite(folder, example(0, 1, 1, stored), reward=reward)
    assert dataset._table.columns["reward"][1:].tolist() == read


def test_an_invalid_episode_is_left_out(folder, caplog):
    dataset = rewrite(folder, example(0, 1, 0, invalid=1), example(10, 1, 0))
    assert dataset._table.columns["obs_joints"][:, 0].tolist() == [10, 11, 12]
    assert "record 0" in caplog.text


def test_an_embedding_is_zero_in_a_pooled_dataset_that_lacks_it(folder):
    datasets = [load_dataset(folder), rewrite(folder, example(0, 1, 0), language_embedding={})]
    embeddings = merge(datasets)._table.columns["obs_language_embedding"]
    assert embeddings[:, 0].tolist() == [0.5] * 10 + [0] * 3


def test_a_shard_of_another_split_is_read_by_its_name(folder):
    dataset = load_dataset(folder / "arm-val.tfrecord-00000-of-00001")
    assert dataset._table.columns["obs_joints"][:, 0].tolist() == [50, 51, 52]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "record 2 of .* truncated or damaged"),
        (lambda content: content.replace(b"go", b"no", 1), "record 0 of .* truncated or damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(folder, damage, message):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    with pytest.raises(UsageError, match=message):
        load_dataset(folder)
