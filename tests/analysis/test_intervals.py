import numpy as np
import pytest
from scipy import stats

from tfwm.analysis.intervals import (
    difference_interval,
    expanded_tail,
    interquartile_mean,
    interval,
    mean,
)

SHAPES = {
    "normal": lambda rng, size: rng.normal(500, 100, size),
    "skewed": lambda rng, size: 1000 * rng.beta(5, 2, size),
    "some seeds fail": lambda rng, size: rng.normal(np.where(rng.random(size) < 0.3, 200, 900), 80),
}


@pytest.mark.parametrize("sizes", [[10], [5, 8, 6]])
def test_they_agree_with_scipy(sizes):
    rng = np.random.default_rng(1)
    strata = [rng.normal(index, 1 + index, size) for index, size in enumerate(sizes)]
    references = {
        mean: lambda *xs, axis: sum(x.mean(axis) for x in xs) / len(xs),
        interquartile_mean: lambda *xs, axis: stats.trim_mean(np.concatenate(xs, axis), 0.25, axis),
    }
    for statistic, reference in references.items():
        level = 1 - 2 * expanded_tail(strata)
        options = {"method": "percentile", "n_resamples": 50_000, "confidence_level": level}
        low, high = stats.bootstrap(strata, reference, **options, rng=rng).confidence_interval
        assert statistic(strata) == pytest.approx(reference(*strata, axis=-1))
        assert interval(strata, statistic) == pytest.approx((low, high), abs=0.03 * (high - low))


def test_on_normal_scores_they_are_students_and_welchs():
    rng = np.random.default_rng(0)
    first, second = rng.normal(5, 1, 10), rng.normal(4, 3, 12)
    student = stats.ttest_1samp(first, 0).confidence_interval()
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert interval([first], mean) == pytest.approx(student, abs=0.05 * np.ptp(student))
    assert difference_interval([first], [second]) == pytest.approx(welch, abs=0.05 * np.ptp(welch))


@pytest.mark.parametrize("statistic", [mean, interquartile_mean])
@pytest.mark.parametrize("shape", SHAPES)
def test_ten_seeds_cover_the_truth_about_95_times_in_100(shape, statistic):
    rng, draw = np.random.default_rng(0), SHAPES[shape]
    truth = statistic([draw(rng, 200_000)])
    intervals = np.array([interval([draw(rng, 10)], statistic, 1000) for _ in range(1000)])
    assert 0.925 < np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) < 0.975


@pytest.mark.parametrize("shape", ["normal", "skewed"])
def test_among_eight_equal_groups_one_is_behind_at_most_1_time_in_20(shape):
    sweeps, wrong = SHAPES[shape](np.random.default_rng(0), (300, 8, 5)), 0
    for groups in sweeps:
        *others, leader = sorted(groups, key=np.mean)
        wrong += any(difference_interval([x], [leader], 28)[1] < 0 for x in others)
    assert 0 < wrong <= 0.06 * len(sweeps)


def test_one_seed_has_none_and_equal_seeds_have_a_point():
    assert interval([np.ones(5), np.ones(1)], mean) is None
    assert interval([np.full(5, 200.0)], mean) == (200, 200)
