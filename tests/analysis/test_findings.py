import numpy as np
import pytest

from tests.made_up_runs import lines, write_run
from tfwm.analysis.report.probes import Actions, Forecast
from tfwm.analysis.report.verdicts import judge_actor, judge_errors, judge_model, judge_rewards
from tfwm.config.loading import defaults, load_config
from tfwm.core.spaces import Leaf, Spaces
from tfwm.train.findings import Alerts, History, diagnose

SETTINGS = defaults() | {"prefill": 1000, "eval_eps": 10}
LEARNS = [-700, -300, -200, -150]
SPACES = Spaces(
    (Leaf((), "vector", (1,), "float32"),), (Leaf((), "vector", (1,), "float32", (-1,), (1,)),)
)


def found(records, **settings):
    history = History(records, SETTINGS | settings)
    return [finding.name for finding in diagnose(history)]


def offline(held_out):
    return [
        {
            "step": 1000 * n,
            "frames": 0,
            "updates": 1000 * n,
            "held_out_error": x,
            "train_error": 1 / n,
        }
        for n, x in enumerate(held_out, start=1)
    ]


@pytest.mark.parametrize(
    ("records", "settings", "expected"),
    [
        (lines([-1300, -1500, -1600]), {}, ["below_random"]),
        (lines([None] * 3, trained=[-1300, -1500, -1600]), {}, ["below_random"]),
        (lines([-1010, -995, -1005]), {}, ["like_random"]),
        (lines([*LEARNS, -800]), {}, ["collapsed"]),
        (lines([*LEARNS, -1500, -1500]), {}, ["collapsed", "below_random"]),
        (lines([None] * 6, trained=[*LEARNS, -800, -800]), {}, ["collapsed"]),
        (lines([-200, -200], random=-200, noise=0), {}, ["no_reward"]),
        (lines(LEARNS, **{"model/skipped": lambda n: n // 20}), {}, ["skipped"]),
        (lines(LEARNS, **{"actor/skipped": lambda n: 3}), {"precision": "float32"}, ["skipped"]),
        (offline([1, 0.6, 0.9, 1.2]), {}, ["overfit"]),
    ],
)
def test_a_broken_run_gets_its_finding(records, settings, expected):
    assert found(records, **settings) == expected


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        ([], {}),
        (lines([]), {}),
        (lines(LEARNS), {}),
        (lines([-1500, -1400, -300]), {}),  # A bad start.
        (lines([-300, -900, -200]), {}),  # A dip that it came out of.
        (lines([*LEARNS, -800]), {"eval_eps": 1}),  # One unlucky episode.
        (lines(LEARNS, trained=[-1500] * 4), {"expl_behavior": "plan2explore"}),
        (lines([-1000] * 3), {"behavior": "random"}),
        (lines([1, 1], random=0, noise=0), {}),  # A sparse reward, found.
        (lines(LEARNS, **{"model/skipped": lambda n: 9}), {"precision": "mixed_float16"}),
        (offline([1, 0.6, 0.5, 0.55]), {}),
    ],
)
def test_a_healthy_run_gets_none(records, settings):
    assert found(records, **settings) == []


def test_noise_alone_rarely_makes_a_finding():
    rng, curve = np.random.default_rng(0), np.array([-900, -600, -300, -200, -200, -200])
    runs = [lines(rng.normal(curve, 80), noise=200, trained=curve, seed=n) for n in range(200)]
    assert sum(bool(found(records)) for records in runs) <= 2


def test_training_says_the_worst_once_even_across_a_resume(tmp_path, caplog):
    records, config = lines([-1300, -1500, -1600]), load_config([], {"prefill": 1000})
    for run in (None, write_run(tmp_path / "run", records)):
        alerts = Alerts(config, run)
        for record in records[-1:] if run else records:
            alerts.add(record)
            alerts.check()
    assert [message.partition(".")[0] for message in caplog.messages] == ["It scores below random"]


@pytest.mark.parametrize(("evaluations", "said"), [([-1500], False), ([-1500, -1500], True)])
def test_training_calls_a_run_worse_than_random_only_at_its_second_evaluation(evaluations, said):
    (finding,) = diagnose(History(lines(evaluations), SETTINGS))
    assert (finding.name, finding.urgent) == ("below_random", said)


@pytest.mark.parametrize("speed", [0.02, 0.5])
def test_a_model_must_beat_the_last_observation(speed):
    rng = np.random.default_rng(0)
    truth = np.sin(rng.uniform(0, 7, (64, 1, 1)) + speed * np.arange(20)[:, None])

    def verdict(predicted):
        columns = {"obs": predicted, "reward": np.zeros((64, 15))}
        return judge_model(Forecast(SPACES, {"obs": truth}, columns, 5))

    assert verdict(rng.normal(truth[:, 5:], 0.06)) is None
    for lazy in (np.zeros((64, 15, 1)), truth[:, [4] * 15]):
        assert verdict(lazy).name == "weak_model"


@pytest.mark.parametrize(
    ("model", "linear", "rival"),
    [
        (0.4, 0.3, None),
        (0.02, 1e-6, None),  # Both are as good as exact.
        (0.4, None, None),  # The linear model overflowed.
        (0.4, 0.2, "the linear model"),
        (2, 3, "repeating the last reading"),
        (None, 0.3, "repeating the last reading"),
    ],
)
def test_a_model_of_a_log_must_keep_up_with_the_plain_predictors(model, linear, rival):
    def column(**errors):
        return errors | {"by_step": {name: [x, x] for name, x in errors.items()}}

    errors = {
        "level": column(model=model, linear=linear, last_reading=1),
        "constant": column(model=0.1, linear=0, last_reading=0),
    }
    finding = judge_errors({"horizon": 2, "prediction_error": errors})
    assert (finding and finding.title.partition("worse than ")[2]) == rival


def test_an_actor_is_judged_by_what_it_does():
    rng = np.random.default_rng(0)
    varied, switching, zeros = (
        rng.random((999, 1)),
        rng.integers(2, size=(999, 1)),
        np.zeros((999, 1)),
    )

    def verdict(chosen, draws=None, *, choices=0, bad=False):
        actions = Actions(SPACES, chosen, draws or (chosen, chosen), np.array([choices]))
        return getattr(judge_actor(actions, scores_badly=bad), "name", None)

    assert verdict(varied, bad=True) is verdict(switching) is verdict(zeros, choices=2) is None
    assert verdict(zeros) == verdict(switching, bad=True) == "saturated"
    assert verdict(zeros, choices=2, bad=True) == "saturated"
    assert verdict(varied, (varied, varied[::-1])) == "uniform"
    assert verdict(switching, (switching, switching[::-1]), choices=2) == "uniform"


def test_an_endless_task_is_judged_by_its_rewards():
    rows = {"is_first": np.arange(9) == 0, "is_terminal": np.zeros(9, bool)}
    assert judge_rewards(rows | {"reward": np.zeros(9)}).name == "no_reward"
    assert judge_rewards(rows | {"reward": np.eye(9)[4]}) is None
