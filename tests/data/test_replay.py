import logging
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf, Spaces
from tfwm.data import store as store_module
from tfwm.data.chunks import list_chunks
from tfwm.data.replay import Replay
from tfwm.data.store import ReplayStore

SPACES = Spaces(
    (Leaf(("id",), "vector", (2,), "float32"), Leaf(("camera",), "image", (3, 3), "uint8")),
    (Leaf((), "vector", (1,), "float32", (-1.0,), (1.0,)),),
)


def fill(replay, start, stop):
    """Adds rows that hold their own step and stream, in episodes of five rows."""
    for step in range(start, stop):
        rows = {k: np.zeros((replay.streams, *s), d) for k, (s, d) in SPACES.columns.items()}
        rows["obs_id"][:] = [(step, stream) for stream in range(replay.streams)]
        rows["obs_camera"][:] = step % 256
        rows["is_first"][:] = step % 5 == 0
        replay.add(rows)


def held(replay):
    return replay.read(replay.oldest, replay.added)


def held_steps(replay):
    return held(replay)["obs_id"][:, 0, 0].astype(int).tolist()


def stored(directory, flushes, capacity=1000, streams=2):
    store = ReplayStore(directory, Replay(SPACES, capacity, streams))
    for stop in flushes:
        fill(store.replay, store.replay.added, stop)
        assert store.flush() == stop
    return store


def spans(directory):
    return [(chunk.start, chunk.stop) for chunk in list_chunks(directory)]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 70), st.integers(1, 20))
def test_windows_follow_one_stream_and_mark_every_break(capacity, streams, added, length):
    replay = Replay(SPACES, capacity, streams)
    fill(replay, 0, added)
    steps = min(added, max(capacity // streams, 1))
    assert len(replay) == steps * streams
    batch = replay.sample(16, length, np.random.default_rng(0))
    assert {k: (v.shape[2:], v.dtype.name) for k, v in batch.items()} == SPACES.columns
    step, stream = np.moveaxis(batch["obs_id"].astype(int), -1, 0)
    oldest = added - steps
    assert (stream == stream[:, :1]).all()
    assert (step == oldest + (step[:, :1] - oldest + np.arange(length)) % steps).all()
    assert (batch["obs_camera"][..., 0, 0] == step).all()
    wrapped = (step == oldest) & (np.arange(length) > 0)
    assert (batch["is_first"] == (step % 5 == 0) | wrapped).all()


def test_every_row_is_equally_likely_at_every_place():
    replay = Replay(SPACES, 12, 2)
    fill(replay, 0, 9)
    ids = replay.sample(24_000, 4, np.random.default_rng(0))["obs_id"]
    for place in range(4):
        counts = np.unique(ids[:, place] @ [2, 1], return_counts=True)[1]
        np.testing.assert_allclose(counts, np.full(12, 2000), rtol=0.1)


def test_memory_follows_what_is_held_whatever_the_capacity():
    small = Replay(SPACES, 200, 4)
    fill(small, 0, 50)
    rows = held(small)
    tracemalloc.start()
    replay = Replay(SPACES, 10**15, 4)
    for _ in range(200):
        replay.extend(rows)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1 <= used / (len(replay) * SPACES.row_bytes) < 1.2


def test_an_empty_replay_refuses_to_sample():
    with pytest.raises(UsageError, match="empty"):
        Replay(SPACES, 10, 1).sample(1, 1, np.random.default_rng(0))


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
def test_an_older_checkpoint_forgets_later_steps(tmp_path, position):
    stored(tmp_path, [10, 20, 30])
    store = ReplayStore(tmp_path, Replay(SPACES, 1000, 2))
    assert store.restore(position) == 2 * position
    fill(store.replay, position, 25)
    assert store.flush() == 25
    again = ReplayStore(tmp_path, Replay(SPACES, 1000, 2))
    again.restore(25)
    assert held_steps(again.replay) == list(range(25))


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
