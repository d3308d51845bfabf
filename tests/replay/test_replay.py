import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfwm.core.errors import UsageError
from tfwm.core.spaces import Leaf, Spaces
from tfwm.replay.buffer import Replay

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
