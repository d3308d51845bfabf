"""A replay on disk."""

import logging

import numpy as np
import pytest

from tests.replay.test_replay import SPACES, fill, held, held_steps
from tfwm.core.errors import UsageError
from tfwm.replay import store as store_module
from tfwm.replay.buffer import Replay
from tfwm.replay.chunks import list_chunks
from tfwm.replay.store import ReplayStore, copy_rows


def stored(directory, flushes, capacity=1000, streams=2):
    store = ReplayStore(directory, Replay(SPACES, capacity, streams))
    for stop in flushes:
        fill(store.replay, store.replay.added, stop)
        assert store.flush() == stop
    return store


def spans(directory):
    return [(chunk.start, chunk.stop) for chunk in list_chunks(directory)]


def test_a_restored_replay_samples_as_the_original_does(tmp_path, caplog):
    first = stored(tmp_path, [7, 19, 33, 41], capacity=40)
    second = ReplayStore(tmp_path, Replay(SPACES, 40, 2))
    assert second.restore(41) == 40
    for store in (first, second):
        fill(store.replay, 41, 44)
    np.testing.assert_equal(
        *(store.replay.sample(32, 8, np.random.default_rng(1)) for store in (first, second))
    )
    assert second.flush() == 44
    assert spans(tmp_path) == [(19, 33), (33, 41), (41, 44)]
    assert not caplog.records


def test_chunks_are_bounded_and_hold_only_what_the_replay_does(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "CHUNK_BYTES", SPACES.row_bytes * 2 * 4)
    stored(tmp_path, [3, 50], capacity=20)
    assert spans(tmp_path) == [(40, 44), (44, 48), (48, 50)]


@pytest.mark.parametrize("position", [0, 10, 14])
def test_an_older_checkpoint_keeps_and_counts_later_steps(tmp_path, position):
    stored(tmp_path, [10, 20, 30])
    store = ReplayStore(tmp_path, Replay(SPACES, 1000, 2))
    assert store.restore(position) == 60
    assert store.recovered == 2 * sum(step % 5 > 0 for step in range(position, 30))
    fill(store.replay, 30, 35)
    assert store.flush() == 35
    again = ReplayStore(tmp_path, Replay(SPACES, 1000, 2))
    again.restore(35)
    assert held_steps(again.replay) == list(range(35)) and not again.recovered


@pytest.mark.parametrize("damage", ["delete", "truncate", "empty"])
def test_a_lost_chunk_is_announced_and_skipped(tmp_path, caplog, damage):
    stored(tmp_path, [7, 13, 18])
    path = list_chunks(tmp_path)[1].path
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: 500 * (damage == "truncate")])
    replay = Replay(SPACES, 1000, 2)
    with caplog.at_level(logging.WARNING, "tfwm"):
        assert ReplayStore(tmp_path, replay).restore(18) == 24
    assert "Steps 7 to 13" in caplog.text
    assert held_steps(replay) == [*range(7), *range(13, 18)]
    assert held(replay)["is_first"][7].all()


@pytest.mark.parametrize(("before", "after"), [(4, 1), (1, 4), (2, 3), (3, 16)])
def test_another_number_of_streams_keeps_the_rows(tmp_path, before, after):
    stored(tmp_path, [1, 14, 31, 48], streams=before)
    store = ReplayStore(tmp_path, Replay(SPACES, 1000, after))
    assert store.restore(48) == 48 * before
    rows = held(store.replay)
    assert len(np.unique(rows["obs_id"].reshape(-1, 2), axis=0)) == 48 * before
    follows = (np.diff(rows["obs_id"], axis=0) == [1, 0]).all(-1)
    assert (follows | rows["is_first"][1:]).all()
    fill(store.replay, 50, 55)
    assert store.flush() == 53
    assert ReplayStore(tmp_path, Replay(SPACES, 1000, after)).restore(53) == len(store.replay)


def test_a_smaller_capacity_keeps_the_newest_rows(tmp_path):
    stored(tmp_path, [10, 30])
    replay = Replay(SPACES, 12, 2)
    assert ReplayStore(tmp_path, replay).restore(30) == 12
    assert held_steps(replay) == list(range(24, 30))


def test_a_newer_format_is_refused(tmp_path):
    stored(tmp_path, [5])
    path = list_chunks(tmp_path)[0].path
    with np.load(path) as chunk:
        arrays = {**chunk, "format_version": 99}
    np.savez(path, **arrays)
    with pytest.raises(UsageError, match="format version 99"):
        ReplayStore(tmp_path, Replay(SPACES, 10, 2)).restore(5)


def test_a_resume_prunes_only_what_it_wrote_itself(tmp_path, caplog):
    stored(tmp_path, [10, 20])
    store = ReplayStore(tmp_path, Replay(SPACES, 10, 2))
    store.restore(20)
    for stop in (25, 30, 35):
        fill(store.replay, stop - 5, stop)
        store.flush()
    assert spans(tmp_path) == [(0, 10), (10, 20), (30, 35)]
    again = ReplayStore(tmp_path, Replay(SPACES, 10, 2))
    again.restore(35)
    assert held_steps(again.replay) == list(range(30, 35)) and not caplog.records


@pytest.mark.parametrize("seed", range(5))
def test_a_store_that_keeps_everything_loses_no_step_over_any_resumes(tmp_path, seed):
    rng, step = np.random.default_rng(seed), 0
    for _ in range(4):
        store = ReplayStore(tmp_path, Replay(SPACES, rng.integers(2, 40), 2), prunes=False)
        store.restore(rng.integers(step + 1))
        for _ in range(rng.integers(1, 30)):
            fill(store.replay, step, step := step + 1)
            if store.must_flush:
                store.flush()
        assert store.flush() == step
    on_disk = np.concatenate([chunk.read()[1]["obs_id"] for chunk in list_chunks(tmp_path)])
    assert on_disk[:, 0, 0].tolist() == list(range(step))


def test_rows_are_copied_to_another_number_of_streams():
    source, target = Replay(SPACES, 24, 2), Replay(SPACES, 24, 3)
    fill(source, 0, 20)
    copy_rows(source, target)
    before, after = (np.unique(held(x)["obs_id"].reshape(-1, 2), axis=0) for x in (source, target))
    np.testing.assert_array_equal(before, after)
    follows = (np.diff(held(target)["obs_id"], axis=0) == [1, 0]).all(-1)
    assert (follows | held(target)["is_first"][1:]).all()
