"""Rewards and the horizon, as a learner sees them."""

import numpy as np
import pytest
import tensorflow as tf

import tfwm
from tests.helpers import named_weights, tiny_agent
from tfwm.config.loading import load_config
from tfwm.core.spaces import Leaf, Spaces
from tfwm.nn.scope import Scope
from tfwm.preprocess.rewards import RewardCodec
from tfwm.replay.lengths import Lengths

LEAF = Leaf((), "vector", (1,), "float32", (-1,), (1,))
REWARDS = np.random.default_rng(0).exponential(size=(8, 16)).astype(np.float32)
NEVER = np.zeros(REWARDS.shape, bool)


def codec_after(
    rewards, longest=50, shortest_terminated=np.inf, limit=None, ends=NEVER, **settings
):
    codec = RewardCodec(Scope(), load_config([], settings), Spaces((LEAF,), (LEAF,), limit))
    rows = {"longest": [longest], "shortest_terminated": [shortest_terminated], "reward": rewards}
    rows = {key: tf.constant(value, tf.float32) for key, value in rows.items()}
    codec.update(rows | {"is_first": tf.constant(NEVER), "is_terminal": tf.constant(ends)})
    return codec


@pytest.mark.parametrize(("unit", "offset"), [(1e-4, 0), (1e4, 0), (1, -500), (30, 1000)])
def test_units_and_offset_change_nothing(unit, offset):
    changed = np.float32(unit * REWARDS + offset)
    codec = codec_after(changed)
    encoded = codec.encode(changed, NEVER, NEVER)
    np.testing.assert_allclose(
        encoded, codec_after(REWARDS).encode(REWARDS, NEVER, NEVER), atol=1e-3
    )
    np.testing.assert_allclose(codec.decode(encoded, 1.0), changed, rtol=1e-4, atol=1e-6 * unit)


@pytest.mark.parametrize(
    ("worse", "better", "unit"),
    [(-1, 1, 1), (-1, 99, 50), (-5, 1, 3), (-39, 1, 4), (-319, 1, 10), (-7, 0, 7)],
    ids=["even", "prize", "mishap", "disaster", "floor", "penalty"],
)
def test_disasters_do_not_set_the_unit(worse, better, unit):
    codec = codec_after(np.resize(np.float32([worse, 0, 0, better]), REWARDS.shape))
    np.testing.assert_allclose(codec.encode(np.float32(unit), False, False), 1, rtol=1e-5)


def test_a_stray_reward_does_not_become_the_price_of_ending():
    rewards, ends = REWARDS.copy(), NEVER.copy()
    rewards[:2, 5], ends[:2, 5] = (-20, -1e15), True
    codec = codec_after(rewards, shortest_terminated=4, ends=ends)
    np.testing.assert_allclose(
        codec.usual_last, codec.encode(rewards[0, 5], False, False), rtol=1e-5
    )


@pytest.mark.parametrize("offset", [-3, 0, 3])
def test_ending_early_keeps_its_worth(offset):
    rewards = REWARDS + offset
    codec = codec_after(rewards, shortest_terminated=4, discount=0.9)

    def returns(length):
        """Of an episode that terminates there: the true one and the encoded one."""
        own, powers = rewards[0, :length], 0.9 ** np.arange(length)
        encoded = codec.encode(own, NEVER[0, :length], np.arange(length) == length - 1)
        return own @ powers, encoded.numpy() @ powers

    true, encoded = np.transpose([returns(length) for length in range(1, 16)])
    gain, shift = np.polyfit(true, encoded, 1)
    assert gain > 0
    np.testing.assert_allclose(gain * true + shift, encoded, atol=1e-3)


def test_an_imagined_crash_is_never_free():
    """Not even before the reward head has learned of it, or where the two heads disagree."""
    rng, step = np.random.default_rng(0), np.arange(300) % 30
    crashes = step == 9  # And the next episode runs out of time after 20 steps.
    readings, actions = rng.uniform(-1, 1, (2, 300, 1)).astype(np.float32)
    data = tfwm.Dataset.from_arrays(
        readings, actions, rewards=-1.0 - 50 * crashes, terminals=crashes, timeouts=step == 29
    )
    agent = tiny_agent(data, holdout=0, world_model={"lr": 1e-9})
    agent.fit(data, updates=10, verbose=0)
    weights = named_weights(agent)
    for logit, expected in ((-30, -51), (30, -1)):
        weights["model/continue/out/bias"] = np.float32([logit])
        agent.set_weights(list(weights.values()))
        future = agent.imagine(readings[:2], actions[:1], future_actions=actions[:3])
        np.testing.assert_allclose(future["rewards"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("longest", "limit", "expected"),
    [(5, None, 0.95), (50, None, 0.98), (300, None, 0.99), (5000, None, 0.995), (9, 1000, 0.995)],
)
def test_the_horizon_follows_the_limit_or_else_the_episodes(longest, limit, expected):
    discount = codec_after(REWARDS, longest, limit=limit).discount
    assert float(tf.convert_to_tensor(discount)) == pytest.approx(expected)


def test_lengths_are_counted_across_calls():
    lengths = Lengths(1)
    first, terminal = np.zeros((2, 12, 1), bool)
    first[[0, 4]], terminal[3] = True, True
    for part in (slice(6), slice(6, None)):
        lengths.extend(first[part], terminal[part])
    assert (lengths.longest, lengths.shortest_terminated) == (7, 3)
    lengths.extend(first[:2], ~first[:2], is_cut=first[:2])  # As after an eviction.
    assert lengths.shortest_terminated == 3
