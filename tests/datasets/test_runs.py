"""A run's replay, read back as a dataset."""

import json
from pathlib import Path

import numpy as np
import pytest

from tfwm.cli.data import info
from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf, Spaces
from tfwm.datasets.load import load_dataset, load_tasks
from tfwm.replay.buffer import Replay
from tfwm.replay.store import ReplayStore

SPACES = Spaces(
    (Leaf((), "vector", (), "float32"),),
    (Leaf((), "vector", (1,), "float32", (-2.0,), (2.0,)),),
    episode_length=3,
)


def collect(directory, flushes, streams=2, capacity=100, base=0, position=0):
    """Episodes of 3 steps that pay 1 each. Observations count up from `base` + 100 x stream."""
    store = ReplayStore(directory, Replay(SPACES, capacity, streams))
    store.restore(position)
    for step in range(flushes[-1]):
        first, last = step % 4 == 0, step % 4 == 3
        row = {"action": [not first], "reward": not first, "is_first": first, "is_last": last}
        row |= {"is_terminal": last, "is_padding": False}
        rows = {key: np.array([value] * streams) for key, value in row.items()}
        store.replay.add({"obs": base + step + 100 * np.arange(streams), **rows})
        if step + 1 in flushes:
            store.flush()


def episodes_of(dataset):
    table = dataset._table
    is_first = table.column("is_first")
    assert (table.column("is_last") == np.roll(is_first, -1)).all()
    assert not table.column("action")[is_first].any()
    return [part.tolist() for part in np.split(table.column("obs"), np.flatnonzero(is_first)[1:])]


def test_streams_are_joined_across_chunks(tmp_path):
    collect(tmp_path / "episodes", [3, 6])
    for path in (tmp_path, tmp_path / "episodes"):
        dataset = load_dataset(path)
        assert episodes_of(dataset) == [[0, 1, 2, 3], [4, 5], [100, 101, 102, 103], [104, 105]]
        assert (dataset.format, dataset.spaces) == ("tfwm", SPACES)
        assert (dataset.episodes, dataset.steps, dataset.mean_return) == (4, 8, 3)
        assert dataset._table.column("is_terminal").sum() == 2


def test_an_evicted_start_begins_an_episode_and_a_bare_reset_is_dropped(tmp_path):
    collect(tmp_path, [2, 9], streams=1, capacity=7)
    dataset = load_dataset(tmp_path)
    assert episodes_of(dataset) == [[2, 3], [4, 5, 6, 7]]
    assert dataset.mean_return == 3


def test_a_resumed_run_may_have_changed_its_streams(tmp_path):
    collect(tmp_path, [3], streams=1)
    collect(tmp_path, [2], streams=2, base=10, position=3)
    assert episodes_of(load_dataset(tmp_path)) == [[0, 1, 2], [10, 11], [110, 111]]


def test_every_task_and_worker_is_read(tmp_path, capsys):
    for task, worker in [(2, 0), (2, 1), (10, 0)]:
        folder = tmp_path / f"episodes/task-{task}/worker-{worker}"
        collect(folder, [2], streams=1, base=100 * task + 10 * worker)
    assert [*map(episodes_of, load_tasks(tmp_path))] == [[[200, 201], [210, 211]], [[1000, 1001]]]
    assert load_dataset(tmp_path / "episodes/task-2").episodes == 2
    with pytest.raises(UsageError, match="holds 2 tasks"):
        load_dataset(tmp_path)
    info(str(tmp_path), as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["steps"], summary["mean_return"], len(summary["tasks"])) == (3, 1, 2)


def test_a_damaged_chunk_or_an_empty_run_is_refused(tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UsageError, match="has stored no episodes"):
        load_dataset(tmp_path)
    collect(tmp_path / "episodes", [3])
    (chunk,) = tmp_path.glob("episodes/*.npz")
    chunk.write_bytes(chunk.read_bytes()[:-100])
    with pytest.raises(UsageError, match=f"{chunk.name} is damaged"):
        load_dataset(tmp_path)


def test_episodes_stored_in_format_1_still_open():
    dataset = load_dataset(Path(__file__).parent / "episodes_v1")
    assert episodes_of(dataset) == [[0, 1, 2, 3], [4, 5], [100, 101, 102, 103], [104, 105]]
    assert (dataset.spaces, dataset.mean_return) == (SPACES, 3)
