"""Each selector draws rows with the chances that it promises."""

import types

import numpy as np
import pytest

import tfwm
from tfwm.config.loading import load_config
from tfwm.replay.selectors import Prioritized, Recent, Uniform, make_selector

DRAWS = 20_000


def source(start, stop, capacity):
    return types.SimpleNamespace(held=range(start, stop), capacity=capacity)


def shares(selector, rows):
    rng = np.random.default_rng(0)
    drawn = np.concatenate([selector.sample(rows, DRAWS // 10, rng) for _ in range(10)])
    assert rows.held.start <= drawn.min() and drawn.max() < rows.held.stop
    return np.bincount(drawn - rows.held.start, minlength=len(rows.held)) / DRAWS


def test_uniform_rows_are_equally_likely():
    np.testing.assert_allclose(shares(Uniform(), source(7, 11, 4)), 0.25, atol=0.01)


def test_a_recent_rows_chance_halves_with_each_half_life():
    drawn = shares(Recent(half_life=1, uniform_share=0.25), source(10, 14, 4))
    np.testing.assert_allclose(drawn, 0.25 / 4 + 0.75 * np.array([1, 2, 4, 8]) / 15, atol=0.01)


def test_chances_follow_priorities_and_a_new_row_has_the_highest():
    selector, rows = Prioritized(exponent=0.5, uniform_share=0), source(0, 3, 4)
    np.testing.assert_allclose(shares(selector, rows), 1 / 3, atol=0.01)
    selector.update(rows, np.arange(3), np.array([1, 16, np.nan]))
    np.testing.assert_allclose(shares(selector, rows), np.array([1, 4, 1]) / 6, atol=0.01)
    # Rows 3 and 4 arrive, and row 4 takes the place of row 0.
    np.testing.assert_allclose(
        shares(selector, source(1, 5, 4)), np.array([4, 1, 4, 4]) / 13, atol=0.01
    )


@pytest.mark.parametrize("seed", range(5))
def test_in_a_ring_of_any_size_only_the_rows_with_a_priority_are_drawn(seed):
    rng, selector, stop = np.random.default_rng(seed), Prioritized(2, uniform_share=0), 0
    capacity = int(rng.integers(2, 5000))
    for _ in range(4):
        stop += int(rng.integers(2, 3000))
        rows = source(max(0, stop - capacity), stop, capacity)
        selector.sample(rows, 1, rng)
        held, priority = np.array(rows.held), np.zeros(len(rows.held))
        wanted = rng.choice(len(held), 2, replace=False)
        priority[wanted] = 1
        selector.update(rows, held, priority)
        assert set(selector.sample(rows, 100, rng)) == set(held[wanted])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"selector": "prioritised"}, "Did you mean 'prioritized'"),
        ({"selector": "recent", "selector_args.halflife": 3}, "halflife"),
        ({"selector": "recent", "selector_args.uniform_share": 2}, "from 0 to 1"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(tfwm.UsageError, match=message):
        make_selector(load_config([], settings))
