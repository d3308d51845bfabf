"""Findings that the log cannot give, because they need the agent or its data."""

from typing import Any

import numpy as np

from tfwm.analysis.report.probes import Actions, Forecast
from tfwm.analysis.step_response import StepTest
from tfwm.core.rows import Rows
from tfwm.train.findings import Finding, figure, reward_never_seen

_EDGE = 0.025  # The share of an action's range that counts as its bound.
_LEAST_AGREEMENT = 0.25
_MOST_ERROR = 1.5  # Times a plain predictor's.
_NEGLIGIBLE = 0.05  # As a share of the last reading's error.


def judge_log(unshown_effects: dict[str, str]) -> Finding | None:
    if not unshown_effects:
        return None
    title = f"The log cannot show the effect of {_listed(list(unshown_effects))}"
    evidence = (
        "A model of it may predict well and still have such an effect wrong, even in sign, so do "
        "not control with it. The remedy is an experiment: more training does not help."
    )
    return Finding("unshown_effects", title, evidence, tuple(unshown_effects.values()), urgent=True)


def judge_effects(test: StepTest) -> Finding | None:
    unsure = [x for x in test.responses if not x.is_disturbance and x.agreement < _LEAST_AGREEMENT]
    if not unsure:
        return None
    title = f"The model's futures disagree on the effect of {_listed([x.name for x in unsure])}"
    evidence = (
        "For every reading, the band of the step response excludes zero in at most "
        f"{max(x.agreement for x in unsure):.0%} of the steps."
    )
    advice = (
        "If the run stopped before its held-out error had levelled off, let it finish.",
        "Otherwise record the plant while you step each such action on its own.",
        "If an action does nothing to these readings, leave its column out.",
    )
    return Finding("unsure_effects", title, evidence, advice)


def judge_errors(result: dict[str, Any]) -> Finding | None:
    """Of what `prediction_error` returned."""
    columns = [x["by_step"] for x in result["prediction_error"].values() if x["last_reading"]]

    def size(by_step: dict[str, Any], predictor: str) -> float:
        error, last = (np.array(by_step[x], float).mean() for x in (predictor, "last_reading"))
        return max(np.inf if np.isnan(error) else error, _NEGLIGIBLE * last)

    for rival, words in (
        ("last_reading", "repeating the last reading"),
        ("linear", "the linear model"),
    ):
        ratios = [size(x, "model") / size(x, rival) for x in columns if rival in x]
        if ratios and (ratio := np.prod(np.power(ratios, 1 / len(ratios)))) > _MOST_ERROR:
            evidence = (
                f"Over {result['horizon']} steps, its held-out error is about {ratio:.1f} times "
                "as large, in the geometric mean over the columns."
            )
            advice = (
                "If the held-out error was still falling, train for longer.",
                "See in the table which columns it predicts badly. Name as disturbance any that "
                "act on the plant and do not answer to it.",
                "If the held-out part lies outside the rest of the log, record more of that range.",
            )
            return Finding("weak_model", f"The model predicts worse than {words}", evidence, advice)
    return None


def judge_model(forecast: Forecast) -> Finding | None:
    if (errors := forecast.relative_errors()) is None:
        return None
    model, last, average = errors
    # The first few steps, for as long as the last observation is a better guess than the mean.
    near = slice(max(1, np.cumprod(last < average)[: forecast.horizon // 3].sum()))
    # A slow plant barely moves in a few steps, so there the model may win only further ahead.
    # But it must then beat the mean too, which a fast plant makes better than its last state.
    if model[near].sum() < last[near].sum() or model.sum() < 0.8 * np.minimum(last, average).sum():
        return None
    evidence = (
        f"Up to {near.stop} step(s) ahead, its squared error is {model[near].mean():.0%} of the "
        f"observation's variance. Repeating the last observation gives {last[near].mean():.0%}."
    )
    advice = (
        "Give it more updates: lower train_every, or train for longer.",
        "If model/loss is flat or jumps about, world_model.lr is too low or too high.",
        "If model/kl is near zero, the latent ignores the observation. Lower "
        "world_model.representation_scale, or raise vector_scale or image_scale.",
        "If one step changes little, raise action_repeat.",
    )
    title = "The model is no better than repeating the last observation"
    return Finding("weak_model", title, evidence, advice)


def judge_actor(actions: Actions, *, scores_badly: bool) -> Finding | None:
    if (randomness := actions.randomness()) > 0.9:
        evidence = (
            f"Two actions drawn in the same state differ {randomness:.0%} as much as two "
            "uniformly random ones."
        )
        advice = (
            "Lower actor_critic.entropy, or discrete_entropy for choices.",
            "If actor/grad_norm is near zero, the model sees no effect of actions on the reward. "
            "Raise action_repeat or actor_critic.horizon.",
            "Otherwise raise actor_critic.actor_lr.",
        )
        return Finding("uniform", "The actor is still uniform", evidence, advice)
    return _saturation(actions, scores_badly)


def judge_rewards(rows: Rows) -> Finding | None:
    """For runs whose episodes never end, and so log no return."""
    rewards = rows["reward"][~rows["is_first"]]
    if not rewards.size or np.ptp(rewards) or rows["is_terminal"].any():
        return None
    evidence = f"Every step in a sample of the replay paid {figure(rewards[0])}."
    return reward_never_seen(evidence, urgent=False)


def _listed(names: list[str]) -> str:
    *others, last = (f"'{name}'" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _saturation(actions: Actions, scores_badly: bool) -> Finding | None:
    """Switching between bounds is often optimal, so that counts only against a bad score."""
    ranges, picks = (actions.chosen[:, (actions.choices > 0) == x] for x in (False, True))
    lowest, highest = (ranges < _EDGE).mean(0), (ranges > 1 - _EDGE).mean(0)
    if ranges.size and np.maximum(lowest, highest).min() > 0.95:
        evidence = "It holds every continuous action at one bound, whatever it observes."
    elif ranges.size and scores_badly and (share := np.mean(lowest + highest)) > 0.8:
        evidence = f"{share:.0%} of its continuous actions are at a bound."
    elif not ranges.size and scores_badly and (picks == np.median(picks, 0)).mean() > 0.99:
        evidence = "It makes the same choice, whatever it observes."
    else:
        return None
    advice = (
        "Lower actor_critic.actor_lr.",
        "Raise actor_critic.saturation_scale and entropy, or discrete_entropy for choices.",
        "Check that the action's bounds are wide enough for the task.",
    )
    return Finding("saturated", "The actor is saturated", evidence, advice)
