"""Step responses, against a plant whose own are known."""

import numpy as np
import pytest

import tfwm
from tests.analysis.room import ROOM, heated, write_room
from tfwm.analysis.report import figures
from tfwm.analysis.report.verdicts import judge_effects
from tfwm.analysis.step_response import step_test
from tfwm.datasets.table import Period

RISE = (1 - 0.8 ** np.arange(1, 33))[:, None] / 0.2  # The room's, under a push of 1 a step.


@pytest.fixture
def room(tmp_path):
    return tfwm.load_dataset(write_room(tmp_path / "room.csv"), **ROOM)


def noisy_model(doubt):
    """The plant under a loud load. Each future has its own gain, within `doubt` of the true one."""

    def imagine(observations, actions, future_actions, disturbances, forecast, seed):
        rng = np.random.default_rng(seed)
        gain = 0.5 + doubt * rng.uniform(-1, 1, (len(forecast), 1, 1))
        load = rng.normal(0, 10, forecast.shape)
        return {"observations": heated(observations[:, -1], future_actions, forecast, gain, load)}

    return imagine


def test_both_models_find_the_true_responses_and_noise_leaves_no_band(room):
    test = step_test(noisy_model(doubt=0), room)
    steps = [(x.name, x.size, x.is_disturbance) for x in test.responses]
    assert steps == [("Power (kW)", 2, False), ("Outside (K)", 5, True)]
    for response, push in zip(test.responses, (2 * 0.5, 5 * 0.2), strict=True):
        for curve in (response.mean, *response.band, response.linear):
            np.testing.assert_allclose(curve, push * RISE, atol=0.01)


@pytest.mark.parametrize(("doubt", "unsure"), [(0.25, False), (1.0, True)])
def test_the_band_holds_nine_in_ten_of_the_gains_and_must_exclude_zero(room, doubt, unsure):
    test = step_test(noisy_model(doubt), room)
    low, high = test.responses[0].band / (2 * RISE)
    np.testing.assert_allclose(high - low, 0.9 * 2 * doubt, rtol=0.1)
    finding = judge_effects(test)
    assert (finding is not None and finding.title.endswith("of 'Power (kW)'")) == unsure


def test_a_switch_is_switched_and_a_slow_plant_gets_time():
    switch, level = np.random.default_rng(0).integers(2, size=800).astype(float), [25.0]
    for on in switch[:-1]:
        level.append(0.98 * level[-1] + on)
    data = tfwm.Dataset.from_arrays(np.c_[level], np.c_[switch, 0 * switch + 3])

    def imagine(observations, actions, future_actions, seed):
        """Its gain is the level, so it differs between operating points, without any doubt."""
        assert set(future_actions[..., 0].flat) == {0, 1}
        return {"observations": observations[:, -1:] * future_actions[..., :1]}

    test = step_test(imagine, data)
    (response,) = test.responses
    assert (response.size, len(response.mean), test.untested) == (1, 128, ["action[1]"])
    np.testing.assert_allclose(response.linear[-1], (1 - 0.98**128) / 0.02, rtol=0.01)
    assert np.ptp(response.futures) > 1 and np.ptp(response.band) < 1e-6


def test_many_columns_leave_each_chart_the_readings_that_move_most():
    rng = np.random.default_rng(0)
    data = tfwm.Dataset.from_arrays(rng.normal(size=(2000, 30)), rng.normal(size=(2000, 30)))

    def imagine(observations, actions, future_actions, seed):
        return {"observations": future_actions[..., ::-1]}

    test = step_test(imagine, data)
    chart = figures.step_responses(test, test.responses[2], Period()).decode()
    assert (len(test.responses), len(test.untested)) == (24, 6)
    assert "observation[27]" in chart and chart.count("observation[") == 4
